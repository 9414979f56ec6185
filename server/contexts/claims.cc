#include "server/contexts/claims.h"

#include <algorithm>

#include "absl/status/status_macros.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "server/contexts/small_objects.h"
#include "server/store/cache.h"

namespace attnd::contexts {
namespace {

// All of a stopping server's callers ask at once, and again and again.
constexpr absl::Duration kLeavingTrustedFor = absl::Milliseconds(500);

std::string RunningMark(std::string_view instance) {
  return absl::StrCat("server-", absl::BytesToHexString(instance));
}

std::string LeavingMark(std::string_view instance) {
  return absl::StrCat("leaving-", absl::BytesToHexString(instance));
}

}  // namespace

absl::StatusOr<std::optional<ServerName>> Claims::HolderOf(const Key& key) {
  ABSL_ASSIGN_OR_RETURN(const std::optional<std::string> bytes,
                        GetSmall(*store_, key.In(kClaimFolder)));
  if (!bytes) return std::nullopt;
  const size_t split = std::min(bytes->size(), store::kInstanceBytes);
  return ServerName{bytes->substr(0, split), bytes->substr(split)};
}

absl::StatusOr<ServerName> Claims::Take(const Key& key) {
  if (!marked_) {
    ABSL_RETURN_IF_ERROR(store_->Mark(RunningMark(self_.instance)));
    marked_ = true;
  }
  const std::string bytes = self_.instance + self_.address;
  absl::Status put = store_->PutIfAbsent(key.In(kClaimFolder), Pieces({BytesOf(bytes)}));
  if (put.ok()) return self_;
  if (!absl::IsAlreadyExists(put)) return put;
  ABSL_ASSIGN_OR_RETURN(const std::optional<ServerName> holder, HolderOf(key));
  if (holder) return *holder;
  return absl::UnavailableError("another server has just let go of the cache");
}

absl::Status Claims::Release(const Key& key, std::string_view holder) {
  ABSL_ASSIGN_OR_RETURN(const std::optional<ServerName> found, HolderOf(key));
  if (!found || found->instance != holder) return absl::OkStatus();
  return DeleteIfThere(*store_, key.In(kClaimFolder));
}

absl::Status Claims::SetLeaving(bool leaving) {
  const std::string mark = LeavingMark(self_.instance);
  return leaving ? store_->Mark(mark) : store_->Unmark(mark);
}

absl::StatusOr<bool> Claims::IsLeaving(std::string_view instance) {
  const std::string mark = LeavingMark(instance);
  std::unique_lock lock(leaving_mutex_);
  if (mark == last_leaving_ && absl::Now() < last_leaving_seen_ + kLeavingTrustedFor) return true;
  lock.unlock();
  ABSL_ASSIGN_OR_RETURN(const std::vector<std::string> marks, store_->ListMarks());
  if (std::ranges::count(marks, mark) == 0) return false;
  lock.lock();
  last_leaving_ = mark;
  last_leaving_seen_ = absl::Now();
  return true;
}

// The marks are read last, since a server shows its own before it takes any claim.
absl::StatusOr<std::vector<Claims::Claim>> Claims::ListOwnAndAbandoned() {
  ABSL_ASSIGN_OR_RETURN(const std::vector<ObjectStore::Object> objects, store_->List(kClaimFolder));
  absl::flat_hash_map<Key, Listed> listed;
  for (const auto& object : objects) {
    const std::optional<Key> key = Key::Parse(object.name);
    if (!key) continue;
    const auto known = listed_.find(*key);
    if (known != listed_.end() && !object.version.empty() &&
        known->second.version == object.version) {
      listed.insert(*known);
      continue;
    }
    ABSL_ASSIGN_OR_RETURN(const std::optional<ServerName> holder, HolderOf(*key));
    if (holder) listed[*key] = {object.version, holder->instance};
  }
  listed_ = std::move(listed);
  std::vector<Claim> claims;
  if (listed_.empty()) return claims;
  ABSL_ASSIGN_OR_RETURN(std::vector<std::string> marks, store_->ListMarks());
  std::ranges::sort(marks);
  for (const auto& [key, claim] : listed_) {
    if (claim.holder == self_.instance ||
        !std::ranges::binary_search(marks, RunningMark(claim.holder))) {
      claims.push_back({key, claim.holder});
    }
  }
  return claims;
}

}  // namespace attnd::contexts
