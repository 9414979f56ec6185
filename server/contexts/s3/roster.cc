#include "server/contexts/s3/roster.h"

#include <algorithm>
#include <set>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "server/contexts/keys.h"
#include "server/contexts/object_store.h"
#include "server/contexts/parallel.h"

namespace attnd::contexts::s3 {

absl::StatusOr<Roster::Leases> Roster::ReadAll() {
  constexpr size_t kReadsAtOnce = 16;
  ABSL_ASSIGN_OR_RETURN(const std::vector<Bucket::Listed> listed, bucket_->List(kRunFolder));
  Leases leases;
  std::vector<Leases::value_type*> changed;
  std::unique_lock lock(mutex_);
  for (const Bucket::Listed& object : listed) {
    if (!ParseId(object.name)) continue;
    const Seen seen = {object.etag, object.age.value_or(absl::ZeroDuration())};
    auto& lease = *leases.emplace(absl::StrCat(kRunFolder, "/", object.name), seen).first;
    const auto known = last_.find(lease.first);
    if (known != last_.end() && known->second.etag == object.etag) {
      lease.second.record = known->second.record;
    } else {
      changed.push_back(&lease);
    }
  }
  lock.unlock();
  ABSL_RETURN_IF_ERROR(InParallel(changed.size(), kReadsAtOnce, [&](size_t i) {
    auto& [key, seen] = *changed[i];
    const absl::StatusOr<Bucket::Contents> read = bucket_->Read(key);
    if (!read.ok()) return absl::IsNotFound(read.status()) ? absl::OkStatus() : read.status();
    seen = {read->etag, read->etag == seen.etag ? seen.age : absl::ZeroDuration(),
            std::make_shared<LeaseRecord>(LeaseRecord::Parse(read->bytes))};
    return absl::OkStatus();
  }));
  std::erase_if(leases, [](const auto& lease) { return lease.second.record == nullptr; });
  lock.lock();
  return last_ = std::move(leases);
}

absl::StatusOr<bool> Roster::Fence(const std::string& key, const Seen& seen) {
  absl::Status status;
  if (seen.record->number) {
    const std::string revoked = LeaseRecord{.marks = seen.record->marks}.Encode();
    status = bucket_->Put(key, revoked, IfMatch(seen.etag)).status();
  }
  for (const std::string& mark : seen.record->marks) {
    const std::optional<Upload> upload = ParseUploadMark(mark);
    if (upload && status.ok()) status = bucket_->Abort(*upload);
  }
  // Besides a write in between, it may be that this server can only read.
  if (absl::IsUnavailable(status)) return status;
  return status.ok();
}

absl::StatusOr<std::vector<std::string>> Roster::ListMarks(absl::Duration lifetime) {
  ABSL_ASSIGN_OR_RETURN(Leases leases, ReadAll());
  std::set<std::string> gone;
  for (const auto& [key, seen] : leases) {
    if (seen.record->number && seen.age <= lifetime) continue;
    ABSL_ASSIGN_OR_RETURN(const bool is_fenced, Fence(key, seen));
    if (is_fenced) gone.insert(key);
  }
  // A sweep that begins after this listing sees every manifest that those servers wrote.
  if (!gone.empty()) {
    ABSL_ASSIGN_OR_RETURN(leases, ReadAll());
  }
  const bool is_sweeping = std::ranges::any_of(leases, [](const auto& lease) {
    const LeaseRecord& record = *lease.second.record;
    return record.number && std::ranges::count(record.marks, kSweepMark) > 0;
  });
  std::vector<std::string> marks;
  for (const auto& [key, seen] : leases) {
    if (!is_sweeping && gone.contains(key) && bucket_->Delete(key).ok()) continue;
    for (const std::string& mark : seen.record->marks) {
      if (seen.record->number || mark != kSweepMark) marks.push_back(mark);
    }
  }
  return marks;
}

}  // namespace attnd::contexts::s3
