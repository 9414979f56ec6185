#include "server/contexts/contexts.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/status/status_macros.h"
#include "absl/strings/escaping.h"
#include "absl/time/clock.h"
#include "server/base/errors.h"
#include "server/contexts/parallel.h"
#include "server/contexts/repeat.h"
#include "server/contexts/snapshot_writer.h"
#include "server/contexts/sweep.h"

namespace attnd::contexts {
namespace {

constexpr size_t kMaxListed = 1000;
constexpr size_t kListedAtOnce = 64;
constexpr int64_t kMaxListedBytes = 2 << 20;
constexpr absl::Duration kMaxCatalogWait = absl::Seconds(1);
constexpr absl::Duration kMaxPopulateTime = absl::Seconds(5);

Key KeyOf(const User& user, std::string_view name) { return {IdOf(user.owner), IdOf(name)}; }

std::string Quoted(std::string_view name) {
  return absl::StrCat("\"", absl::Utf8SafeCEscape(name), "\"");
}

// An error of the store's, as the caller who named that context should hear it.
absl::Status About(std::string_view name, const absl::Status& status) {
  if (absl::IsNotFound(status)) {
    return absl::NotFoundError(absl::StrCat("there is no saved context named ", Quoted(name)));
  }
  if (absl::IsAlreadyExists(status)) {
    return absl::AlreadyExistsError(absl::StrCat("a saved context is named ", Quoted(name),
                                                 " already; choose another name, or set replace"));
  }
  return {status.code(), absl::StrCat("context ", Quoted(name), ": ", status.message())};
}

// From the stored tokens themselves, so that no stale index or colliding checksum can mislead.
int32_t MatchOf(const StoredManifest& manifest, std::string_view model,
                std::span<const int32_t> tokens) {
  const auto shared =
      static_cast<int32_t>(std::ranges::mismatch(tokens, manifest.tokens).in1 - tokens.begin());
  const bool usable = !manifest.head.whole_only || shared == manifest.head.token_count;
  return manifest.head.model == model && usable ? shared : 0;
}

}  // namespace

Contexts::Contexts(std::shared_ptr<ObjectStore> store, store::CacheStore& caches,
                   const Quota& quota, const std::string& address)
    : store_(std::move(store)),
      caches_(&caches),
      quota_(quota),
      holds_(store_),
      catalog_(*store_),
      holders_(*store_, address),
      hand_over_(*store_, holds_, catalog_, caches, address) {}

absl::StatusOr<Summary> Contexts::Save(const User& user, const SaveRequest& request,
                                       absl::FunctionRef<bool()> abandoned) {
  ABSL_RETURN_IF_ERROR(CheckRequest(request));
  const Key key = KeyOf(user, request.name);
  // So a retry waits for the attempt that is still writing, and does not write it all again.
  const KeyLocks::Lock lock = saving_.Take(key, abandoned);
  // Else it could undo what its caller did after giving up on it.
  if (lock == nullptr || abandoned()) return absl::CancelledError();
  return SaveAlone(key, user.caller, request);
}

absl::StatusOr<Summary> Contexts::SaveAlone(const Key& key, const Caller& caller,
                                            const SaveRequest& request) {
  const absl::StatusOr<store::Snapshot> snapshot = caches_->TakeSnapshot(request.cache, caller);
  absl::Status fits = snapshot.ok() ? CheckFits(request, *snapshot) : snapshot.status();
  if (!fits.ok() && !request.change) return fits;
  Manifest manifest = ManifestOf(request, request.change ? *request.change : snapshot->change);

  const absl::StatusOr<StoredManifest> existing = ReadManifest(*store_, key, ManifestPart::kHead);
  if (absl::IsUnavailable(existing.status())) return About(request.name, existing.status());
  // A replacement is written again while it can be, since that is how damage is mended.
  if (existing.ok() && existing->head.request == manifest.request &&
      !(request.replace && fits.ok())) {
    // The first attempt may have failed just before this.
    ABSL_RETURN_IF_ERROR(store_->Sync(kManifestFolder));
    return SummaryOf(existing->head);
  }
  ABSL_RETURN_IF_ERROR(fits);
  if (existing.ok() && !request.replace) return About(request.name, absl::AlreadyExistsError(""));

  ABSL_RETURN_IF_ERROR(catalog_.Load());
  manifest.options = snapshot->options;
  for (const auto& [number, layer] : snapshot->layers) {
    manifest.whole_only |= !CanBeCut(store::InfoOf(layer));
  }
  absl::Status status;
  // The room may be there after a sweep, if contexts have just been deleted.
  for (int attempt = 0; attempt < 2; ++attempt) {
    bool reached_store = false;
    status = Commit(key, request, *snapshot, manifest, reached_store);
    if (!reached_store || !absl::IsResourceExhausted(status) || !Tidy().ok()) break;
  }
  if (absl::IsAlreadyExists(status)) {
    // The manifest of an attempt that was given up may have arrived since.
    const absl::StatusOr<StoredManifest> winner = ReadManifest(*store_, key, ManifestPart::kHead);
    if (absl::IsUnavailable(winner.status())) status = winner.status();
    if (winner.ok() && winner->head.request == manifest.request) {
      ABSL_RETURN_IF_ERROR(store_->Sync(kManifestFolder));
      return SummaryOf(winner->head);
    }
  }
  if (!status.ok()) return About(request.name, status);
  return SummaryOf(manifest);
}

absl::Status Contexts::Commit(const Key& key, const SaveRequest& request,
                              const store::Snapshot& snapshot, Manifest& manifest,
                              bool& reached_store) {
  OwnerIndex& index = catalog_.Of(key.owner);
  SnapshotWriter writer(
      *store_, snapshot, key, [&](const Id& blob) { return index.IsNamed(blob, key.id); },
      manifest);
  manifest.saved_at_micros = absl::ToUnixMicros(absl::Now());
  ABSL_ASSIGN_OR_RETURN(const std::vector<std::byte> head, EncodeReadableHead(manifest));
  const int64_t bytes = std::ssize(head) + manifest.tail_bytes();
  ABSL_RETURN_IF_ERROR(CheckLingering(key, manifest));
  ABSL_ASSIGN_OR_RETURN(const OwnerIndex::Reservation room,
                        index.Reserve(key.id, bytes, manifest.blobs, quota_));

  reached_store = true;
  const Pieces pieces({head, std::as_bytes(request.tokens), BytesOf(request.client_state)});
  const absl::Status status = writer.Write(holds_, pieces, request.replace);
  index.Reload(key.id);
  ABSL_RETURN_IF_ERROR(status);
  writer.Adopt();
  holders_.BecomeHolderOf(key);
  counters_.written_bytes += writer.written_bytes() + bytes;
  return absl::OkStatus();
}

// Else an owner could fill the disk with contexts that it deletes but keeps open.
absl::Status Contexts::CheckLingering(const Key& key, const Manifest& manifest) {
  absl::flat_hash_set<Id> named;
  for (const BlobInfo& blob : manifest.blobs) named.insert(blob.id);
  const OwnerIndex& index = catalog_.Of(key.owner);
  int64_t bytes = 0;
  for (const BlobInfo& blob : holds_.InUse(key.owner)) {
    if (!named.contains(blob.id) && !index.IsNamed(blob.id)) bytes += blob.bytes();
  }
  if (bytes <= quota_.bytes) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrCat(
      "this owner's open caches keep ", bytes, " bytes of deleted contexts on the disk, past its ",
      "limit of ", quota_.bytes, " (--max-saved-bytes-per-caller); close some"));
}

absl::StatusOr<Opened> Contexts::OpenHeld(const Key& key, HeldContext context,
                                          std::optional<int32_t> length, const Caller& caller,
                                          Routing routing) {
  const int32_t whole = SummaryOf(context.manifest.head).length;
  if (holders_.takes_part() && !IsResident(context, length.value_or(whole), *caches_)) {
    std::string holder = routing == Routing::kPreferHolder ? holders_.OtherHolderOf(key) : "";
    if (!holder.empty()) return Opened{.holder = std::move(holder)};
    if (length.value_or(whole) > whole / 2) holders_.BecomeHolderOf(key);
  }
  ABSL_ASSIGN_OR_RETURN(const store::Snapshot snapshot, SnapshotOf(context, length, *caches_));
  Opened opened;
  opened.context = SummaryOf(context.manifest.head);
  opened.client_state = std::move(context.manifest.client_state);
  opened.length = length.value_or(whole);
  ABSL_ASSIGN_OR_RETURN(opened.cache, caches_->OpenSnapshot(snapshot, caller));
  if (store_->IsRemote()) FetchAhead(snapshot);
  return opened;
}

absl::StatusOr<Opened> Contexts::Open(const User& user, std::string_view name, Routing routing) {
  ABSL_RETURN_IF_ERROR(CheckName(name));
  const Key key = KeyOf(user, name);
  absl::StatusOr<HeldContext> context = HoldContext(*store_, holds_, key);
  if (absl::IsNotFound(context.status())) ++counters_.name_misses;
  if (absl::IsDataLoss(context.status())) catalog_.Of(key.owner).NoteDamage(key.id);
  if (!context.ok()) return About(name, context.status());
  auto opened = OpenHeld(key, *std::move(context), std::nullopt, user.caller, routing);
  if (opened.ok() && opened->context) ++counters_.name_hits;
  return opened;
}

absl::StatusOr<Opened> Contexts::OpenPrefix(const User& user, const PrefixRequest& request,
                                            Routing routing) {
  ABSL_RETURN_IF_ERROR(CheckRequest(request));
  ABSL_RETURN_IF_ERROR(catalog_.Load());
  const size_t count = request.tokens.size();
  const auto tokens = request.tokens.first(count - std::min<size_t>(count, request.leave_tokens));
  const Id owner = IdOf(user.owner);
  OwnerIndex& index = catalog_.Of(owner);
  // Each turn mends the index or ends.
  while (true) {
    ABSL_ASSIGN_OR_RETURN(const auto match, index.FindPrefix(request.model, tokens));
    if (!match) break;
    absl::StatusOr<HeldContext> context = HoldContext(*store_, holds_, {owner, match->id});
    const bool is_gone = absl::IsNotFound(context.status());
    if (!context.ok() && !is_gone && !absl::IsDataLoss(context.status())) return context.status();
    const int32_t length = context.ok() ? MatchOf(context->manifest, request.model, tokens) : 0;
    if (length >= match->length) {
      auto opened = OpenHeld({owner, match->id}, *std::move(context), length, user.caller, routing);
      if (!opened.ok() || !opened->context) return opened;
      ++counters_.prefix_hits;
      counters_.hit_tokens += length;
      counters_.missed_tokens += static_cast<int64_t>(count) - length;
      return opened;
    }
    if (is_gone || (context.ok() && context->manifest.head_checksum != match->head_checksum)) {
      index.Reload(match->id);
    } else {
      index.NoteDamage(match->id);
    }
  }
  ++counters_.prefix_misses;
  counters_.missed_tokens += static_cast<int64_t>(count);
  Opened opened;
  ABSL_ASSIGN_OR_RETURN(opened.cache,
                        caches_->Open(request.keep_layers, request.keep_tokens, user.caller,
                                      request.key_bits, request.value_bits));
  return opened;
}

absl::StatusOr<Listing> Contexts::List(const User& user, std::string_view after) {
  ABSL_RETURN_IF_ERROR(after.empty() ? catalog_.Refresh() : catalog_.Load());
  const Id owner = IdOf(user.owner);
  OwnerIndex& index = catalog_.Of(owner);
  ABSL_RETURN_IF_ERROR(index.CheckComplete());
  const Usage usage = index.usage();
  Listing listing = {.count = usage.contexts, .saved_bytes = usage.bytes};
  // Metadata is too much to keep in memory.
  int64_t bytes = 0;
  for (auto next = index.NextAfter(after); next;) {
    std::vector<Id> ids;
    for (; next && ids.size() < kListedAtOnce; next = index.NextAfter(next->first)) {
      ids.push_back(next->second);
    }
    std::vector<std::optional<Summary>> summaries(ids.size());
    ABSL_RETURN_IF_ERROR(InParallel(*store_, ids.size(), [&](size_t i) {
      const auto stored = ReadManifest(*store_, {owner, ids[i]}, ManifestPart::kHead);
      if (stored.ok()) summaries[i] = SummaryOf(stored->head);
      return absl::IsUnavailable(stored.status()) ? stored.status() : absl::OkStatus();
    }));
    for (std::optional<Summary>& summary : summaries) {
      listing.more = listing.contexts.size() == kMaxListed || bytes > kMaxListedBytes;
      if (listing.more) return listing;
      if (!summary) continue;
      bytes += std::ssize(summary->metadata);
      listing.contexts.push_back(*std::move(summary));
    }
  }
  return listing;
}

absl::Status Contexts::Delete(const User& user, std::string_view name) {
  ABSL_RETURN_IF_ERROR(CheckName(name));
  const Key key = KeyOf(user, name);
  absl::Status status = store_->Delete(key.In(kManifestFolder));
  if (status.ok()) {
    status = store_->Sync(kManifestFolder);
    catalog_.pending().sweep = true;
  }
  catalog_.Of(key.owner).Reload(key.id);
  return status.ok() ? status : About(name, status);
}

absl::Status Contexts::ReleaseHolds() {
  ABSL_ASSIGN_OR_RETURN(const std::vector<Key> released, holds_.Release());
  for (const Key& blob : released) {
    if (!catalog_.Of(blob.owner).IsNamed(blob.id)) catalog_.pending().sweep = true;
  }
  return absl::OkStatus();
}

absl::Status Contexts::Tidy(bool always_sweep) {
  const std::scoped_lock lock(sweep_mutex_);
  // In case the last sweep could not take it back.
  if (always_sweep) store_->Unmark(kSweepMark).IgnoreError();
  ABSL_RETURN_IF_ERROR(catalog_.Refresh());
  absl::Status status = always_sweep ? hand_over_.Tidy() : absl::OkStatus();
  ABSL_RETURN_IF_ERROR(ReleaseHolds());
  if (catalog_.pending().sweep.exchange(false) || always_sweep) {
    status.Update(Sweep(*store_, catalog_));
    status.Update(holders_.DeleteStale(catalog_));
  }
  return status;
}

void Contexts::StartTending() {
  // A sweep lists every blob and reads every server's marks, which in a bucket is paid for.
  const auto follow = [this] {
    return store_->IsRemote() ? catalog_.Refresh() : Tidy(/*always_sweep=*/false);
  };
  following_ =
      Repeat("following saved contexts", follow, absl::Milliseconds(250), absl::Seconds(4));
  const absl::Duration period = store_->SweepPeriod();
  sweeping_ = Repeat("sweeping saved contexts", [this] { return Tidy(); }, period, period);
  if (store_->IsRemote()) PopulatePool();
}

// The first touch of memory can cost more than its download, above all where a hypervisor must
// supply it. A new replica pays that before it takes calls, while the others still serve them.
void Contexts::PopulatePool() {
  store::PagePool& pool = caches_->ChoosePool();
  if (!pool.device().uses_host_memory()) return;
  // What a slow or a large store has shown by then must do.
  const absl::Time start = absl::Now();
  while (!catalog_.is_loaded() && absl::Now() < start + kMaxCatalogWait) {
    absl::SleepFor(absl::Milliseconds(2));
  }
  pool.Populate(catalog_.usage().bytes, start + kMaxPopulateTime);
}

}  // namespace attnd::contexts
