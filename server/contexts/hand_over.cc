// A stopping server shows the mark leaving-RUN, and then does this for each family:
//
// 1. It refuses calls on the family, and waits for the changes that are under way.
// 2. It takes the family's claim, by a put-if-absent of its run and address.
// 3. It saves all the caches' layers as one manifest, named by the byte 255 and the family's id.
// 4. It deletes the claim.
//
// A server that is asked to resume a cache takes the claim, opens the manifest and deletes it. It
// keeps the claim while it has any of the family, so that others send callers to it. With neither a
// claim nor a manifest, a cache is moving if its server shows that mark, and is otherwise lost.
// Sweeps delete expired manifests, and the claims of servers that no longer show server-RUN.
#include "server/contexts/hand_over.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/log/absl_log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "server/contexts/family_record.h"
#include "server/contexts/parallel.h"
#include "server/contexts/small_objects.h"
#include "server/contexts/snapshot_reader.h"
#include "server/contexts/snapshot_writer.h"

namespace attnd::contexts {
namespace {

// Enough to hide a bucket's round trips, and few enough that no conversation pauses for long.
constexpr size_t kFamiliesAtOnce = 8;

std::string NameOfFamily(std::string_view family) {
  return kHandOverMark + absl::BytesToHexString(family);
}

Key KeyOfFamily(std::string_view owner, std::string_view family) {
  return {IdOf(owner), IdOf(NameOfFamily(family))};
}

// For a store that may come back in time.
absl::Status RetryUntil(absl::Time deadline, absl::FunctionRef<absl::Status()> attempt) {
  for (absl::Duration pause = absl::Milliseconds(4);;
       pause = std::min(2 * pause, absl::Seconds(1))) {
    absl::Status status = attempt();
    if (!absl::IsUnavailable(status) || absl::Now() + pause >= deadline) return status;
    absl::SleepFor(pause);
  }
}

absl::Status Lost(std::string_view why) {
  return absl::NotFoundError(absl::StrCat("the cache is lost: ", why));
}

}  // namespace

HandOver::HandOver(ObjectStore& store, Holds& holds, Catalog& catalog, store::CacheStore& caches,
                   std::string address)
    : store_(&store),
      holds_(&holds),
      catalog_(&catalog),
      caches_(&caches),
      claims_(store, {caches.instance(), std::move(address)}) {}

int64_t HandOver::Leave(OwnerName owner_name, absl::Time deadline, absl::Duration patience) {
  const std::vector<store::Family> families = caches_->Families();
  if (families.empty() || absl::Now() >= deadline) return 0;
  const auto report = [](const absl::Status& status) {
    ABSL_LOG_EVERY_N_SEC(ERROR, 1) << "cannot hand a cache over: " << status.message();
  };
  left_ = true;
  if (const absl::Status shown = RetryUntil(deadline, [&] { return claims_.SetLeaving(true); });
      !shown.ok()) {
    report(shown);
    return 0;
  }
  std::atomic<int64_t> sent = 0;
  InParallel(families.size(), kFamiliesAtOnce, [&](size_t i) {
    if (absl::Now() >= deadline) return absl::DeadlineExceededError("");
    const auto count = Send(families[i], owner_name(families[i].token), deadline, patience);
    if (!count.ok()) report(count.status());
    sent += count.value_or(0);
    return absl::OkStatus();
  }).IgnoreError();
  return sent;
}

void HandOver::FinishLeaving() {
  if (left_) claims_.SetLeaving(false).IgnoreError();
  std::unique_lock lock(served_mutex_);
  if (served_.empty()) return;
  lock.unlock();
  ClearClaims().IgnoreError();
}

absl::StatusOr<int64_t> HandOver::Send(const store::Family& family, std::string_view owner,
                                       absl::Time deadline, absl::Duration patience) {
  const Key key = KeyOfFamily(owner, family.name);
  const KeyLocks::Lock lock = locks_.Take(key);
  const absl::Time end = std::min(deadline, absl::Now() + patience);
  std::optional<std::vector<store::WholeCache>> caches;
  while (!(caches = caches_->Freeze(family.name)) && absl::Now() < end) {
    absl::SleepFor(absl::Milliseconds(1));
  }
  if (!caches || caches->empty()) return 0;
  SetServedFamily(key, family.name);
  bool is_retry = false;
  ABSL_RETURN_IF_ERROR(RetryUntil(deadline, [&] {
    // ListMarks aborts a failed attempt's upload, which could else land after the family is
    // resumed.
    const absl::Status settled =
        std::exchange(is_retry, true) ? store_->ListMarks().status() : absl::OkStatus();
    return settled.ok() ? Write(key, family.name, *caches) : settled;
  }));
  // From here on another server may have it, so it must never be written again.
  caches_->CloseFamily(family.name);
  SetServedFamily(key, std::nullopt);
  ABSL_RETURN_IF_ERROR(
      RetryUntil(deadline, [&] { return claims_.Release(key, caches_->instance()); }));
  return std::ssize(*caches);
}

absl::Status HandOver::Write(const Key& key, std::string_view family,
                             std::span<const store::WholeCache> caches) {
  ABSL_ASSIGN_OR_RETURN(const ServerName holder, claims_.Take(key));
  if (!claims_.IsSelf(holder)) return absl::UnavailableError("another server has its claim");
  const FamilyRecord record = EncodeFamily(caches);
  const absl::Time last_used =
      std::ranges::max_element(caches, {}, &store::WholeCache::last_used)->last_used;
  Manifest manifest = ManifestOf({.name = NameOfFamily(family), .whole_only = true}, 0);
  manifest.request = RandomId();
  manifest.saved_at_micros = absl::ToUnixMicros(last_used);
  const OwnerIndex& index = catalog_->Of(key.owner);
  SnapshotWriter writer(
      *store_, record.layers, key, [&](const Id& blob) { return index.IsNamed(blob); }, manifest);
  writer.AddBlobOf(record.bytes, manifest);
  ABSL_ASSIGN_OR_RETURN(const std::vector<std::byte> head, EncodeReadableHead(manifest));
  return writer.Write(*holds_, Pieces({head}), /*replace=*/true);
}

std::optional<absl::StatusOr<Whereabouts>> HandOver::FindHere(const Caller& caller,
                                                              std::string_view id,
                                                              uint64_t change) {
  // First, since a family that is not here may be by the time the cache is looked for.
  const bool is_known =
      id.starts_with(caches_->instance()) || caches_->HasFamily(store::FamilyOf(id));
  const absl::StatusOr<store::CacheInfo> info = caches_->Describe(id, caller);
  if (absl::IsUnavailable(info.status())) return Whereabouts{.moving = true};
  if (absl::IsNotFound(info.status()) && !is_known) return std::nullopt;
  if (!info.ok()) return info.status();
  if (info->change >= change) return Whereabouts{claims_.self()};
  // Else the caller's next step would be computed without the earlier ones.
  caches_->Close(id, caller).IgnoreError();
  return Lost(absl::StrCat("what is left of it ends at change ", info->change, ", not ", change));
}

absl::StatusOr<Whereabouts> HandOver::Resume(const User& user, std::string_view id,
                                             uint64_t change) {
  const Key key = KeyOfFamily(user.owner, store::FamilyOf(id));
  const KeyLocks::Lock lock = locks_.Take(key);
  if (auto here = FindHere(user.caller, id, change)) return *std::move(here);
  ABSL_ASSIGN_OR_RETURN(std::optional<Whereabouts> found, Look(key, user, id));
  if (!found || !claims_.IsSelf(found->server)) {
    // Its server may be about to write it, or may have finished since that look.
    const std::string last(found ? found->server.instance : id.substr(0, store::kInstanceBytes));
    ABSL_ASSIGN_OR_RETURN(const bool is_leaving, claims_.IsLeaving(last));
    if (is_leaving) return Whereabouts{.moving = true};
    ABSL_ASSIGN_OR_RETURN(found, Look(key, user, id));
  }
  if (auto here = FindHere(user.caller, id, change)) return *std::move(here);
  if (!found || claims_.IsSelf(found->server)) {
    return absl::NotFoundError(
        "the cache is not here, and no server has handed it over: it was closed, it expired "
        "(--cache-idle-seconds), its server was killed, or the call must go to that server's "
        "advertised address");
  }
  if (found->server.address.empty() || found->server.address == claims_.self().address) {
    return Lost("the server that took it up was killed, or has no --advertise address");
  }
  return *std::move(found);
}

absl::StatusOr<std::optional<Whereabouts>> HandOver::Look(const Key& key, const User& user,
                                                          std::string_view id) {
  ABSL_ASSIGN_OR_RETURN(std::optional<ServerName> holder, claims_.HolderOf(key));
  if (!holder) {
    // Else any id would have the server write to the store.
    ABSL_ASSIGN_OR_RETURN(const auto manifest, GetSmall(*store_, key.In(kManifestFolder)));
    if (!manifest) return std::nullopt;
    ABSL_ASSIGN_OR_RETURN(holder, claims_.Take(key));
  }
  if (!claims_.IsSelf(*holder)) return Whereabouts{*std::move(holder)};
  if (ServedFamily(key)) return Whereabouts{*std::move(holder)};
  absl::Status taken = TakeUp(key, user.caller, id);
  // What fails here is left to Tidy.
  if (taken.ok() || absl::IsDataLoss(taken)) DeleteManifest(key).IgnoreError();
  if (taken.ok()) return Whereabouts{*std::move(holder)};
  claims_.Release(key, caches_->instance()).IgnoreError();
  if (absl::IsNotFound(taken)) return std::nullopt;
  return taken;
}

absl::Status HandOver::TakeUp(const Key& key, const Caller& caller, std::string_view wanted) {
  // Else a power cut could free the claim, and bring back the cache without its later steps.
  ABSL_RETURN_IF_ERROR(store_->Sync(kClaimFolder));
  ABSL_ASSIGN_OR_RETURN(const HeldContext held, HoldContext(*store_, *holds_, key));
  if (held.blobs.empty()) return absl::DataLossError("a handed-over cache has no record");
  FamilyRecord record;
  record.bytes.resize(held.blobs.back()->info().data_bytes());
  ABSL_RETURN_IF_ERROR(held.blobs.back()->Read(0, record.bytes));
  ABSL_ASSIGN_OR_RETURN(record.layers, SnapshotOf(held, std::nullopt, *caches_));
  ABSL_ASSIGN_OR_RETURN(std::vector<store::WholeCache> caches,
                        DecodeFamily(record, caches_->budget()));
  const auto named = std::ranges::find(caches, wanted, &store::WholeCache::id);
  if (named != caches.end() && store_->IsRemote()) FetchAhead(named->snapshot);
  ABSL_RETURN_IF_ERROR(caches_->Restore(std::move(caches), caller));
  SetServedFamily(key, store::FamilyOf(wanted));
  return absl::OkStatus();
}

std::optional<std::string> HandOver::ServedFamily(const Key& key) {
  const std::scoped_lock lock(served_mutex_);
  const auto found = served_.find(key);
  return found == served_.end() ? std::nullopt : std::optional(found->second);
}

void HandOver::SetServedFamily(const Key& key, std::optional<std::string_view> family) {
  const std::scoped_lock lock(served_mutex_);
  if (family) {
    served_[key] = *family;
  } else {
    served_.erase(key);
  }
}

absl::Status HandOver::DeleteManifest(const Key& key) {
  ABSL_RETURN_IF_ERROR(DeleteIfThere(*store_, key.In(kManifestFolder)));
  catalog_->Of(key.owner).Reload(key.id);
  return store_->Sync(kManifestFolder);
}

absl::Status HandOver::Tidy() {
  const absl::Time oldest = absl::Now() - absl::Seconds(caches_->limits().cache_idle_seconds);
  absl::Status status;
  for (const Key& key : catalog_->HandedOverBefore(oldest)) {
    if (!absl::IsUnavailable(status)) status.Update(Expire(key, oldest));
  }
  status.Update(ClearClaims());
  return status;
}

absl::Status HandOver::Expire(const Key& key, absl::Time oldest) {
  const KeyLocks::Lock lock = locks_.Take(key);
  ABSL_ASSIGN_OR_RETURN(const ServerName holder, claims_.Take(key));
  if (!claims_.IsSelf(holder) || ServedFamily(key)) return absl::OkStatus();
  // It may have been taken up and handed over again since it was listed.
  const absl::StatusOr<StoredManifest> stored = ReadManifest(*store_, key, ManifestPart::kHead);
  if (stored.ok() && absl::FromUnixMicros(stored->head.saved_at_micros) < oldest) {
    ABSL_RETURN_IF_ERROR(DeleteManifest(key));
  }
  return claims_.Release(key, holder.instance);
}

absl::Status HandOver::ClearClaims() {
  const std::scoped_lock clearing(clearing_mutex_);
  ABSL_ASSIGN_OR_RETURN(const std::vector<Claims::Claim> claims, claims_.ListOwnAndAbandoned());
  for (const auto& [key, holder] : claims) {
    const KeyLocks::Lock lock = locks_.Take(key);
    const std::optional<std::string> served = ServedFamily(key);
    if (served && caches_->HasFamily(*served)) continue;
    // A server that has ended may first have let go of it.
    ABSL_ASSIGN_OR_RETURN(const std::optional<ServerName> now, claims_.HolderOf(key));
    if (!now || now->instance != holder) continue;
    // The manifest lacks the steps that the claim's holder has made since.
    if (served || !claims_.IsSelf(*now)) {
      ABSL_RETURN_IF_ERROR(DeleteManifest(key));
    }
    ABSL_RETURN_IF_ERROR(claims_.Release(key, holder));
    SetServedFamily(key, std::nullopt);
  }
  return absl::OkStatus();
}

}  // namespace attnd::contexts
