// A bucket has no locks, so a server keeps its marks in a lease. It rewrites that whenever they
// change and six times in --s3-lease-seconds, always with If-Match. A server that finds another's
// lease older than that, by the store's own clock, does this:
//
// 1. It writes "revoked" in place of the number, with If-Match, so the owner's next write fails.
// 2. It aborts the uploads that the lease names. Every manifest is a multipart upload that is named
//    there before it is completed, so the owner can commit nothing, however late a request arrives.
// 3. Once no sweep is under way, it deletes the lease.
//
// A server whose lease was revoked takes a new one and shows its marks again, but does not trust
// the earlier ones: its sweep deletes nothing, its saves under way fail, and later saves write
// those pages anew. So clocks decide only when space comes back, and never whether a context is
// whole. This assumes that a store never completes an upload after it has answered the abort.
#include "server/contexts/s3/lease.h"

#include <algorithm>
#include <utility>

#include "absl/log/absl_log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "server/contexts/keys.h"
#include "server/contexts/object_store.h"

namespace attnd::contexts::s3 {

LeaseRecord LeaseRecord::Parse(std::string_view text) {
  LeaseRecord record = {.marks = absl::StrSplit(text, '\n')};
  // What is neither counts as live, until it is too old.
  if (int64_t number = 0; record.marks.front() != "revoked") {
    record.number = absl::SimpleAtoi(record.marks.front(), &number) ? number : 0;
  }
  record.marks.erase(record.marks.begin());
  return record;
}

std::string LeaseRecord::Encode() const {
  std::string text = number ? absl::StrCat(*number) : "revoked";
  for (const std::string& mark : marks) absl::StrAppend(&text, "\n", mark);
  return text;
}

std::string NewLeaseKey() { return absl::StrCat(kRunFolder, "/", Hex(RandomId())); }

std::string UploadMark(const Upload& upload) {
  return absl::StrCat("upload ", upload.key, " ", upload.id);
}

std::optional<Upload> ParseUploadMark(std::string_view mark) {
  if (!absl::ConsumePrefix(&mark, "upload ")) return std::nullopt;
  std::pair<std::string, std::string> parts = absl::StrSplit(mark, absl::MaxSplits(' ', 1));
  // Without an id, the request to abort it could pass for one to delete the object.
  if (!IsOurs(parts.first) || parts.second.empty()) return std::nullopt;
  return Upload{std::move(parts.first), std::move(parts.second)};
}

absl::StatusOr<int64_t> Lease::Write(std::span<const std::string> added,
                                     std::span<const std::string> removed) {
  std::unique_lock lock(mutex_);
  marks_.insert(added.begin(), added.end());
  for (const std::string& mark : removed) marks_.erase(mark);
  const int64_t change = ++changes_;
  lock.unlock();

  const std::scoped_lock writing(writing_);
  if (written_changes_ < change) {
    lock.lock();
    const int64_t changes = changes_;
    LeaseRecord record = {.marks = {marks_.begin(), marks_.end()}};
    lock.unlock();
    ABSL_RETURN_IF_ERROR(WriteRecord(std::move(record)));
    written_changes_ = changes;
  }
  return term();
}

absl::Status Lease::WriteRecord(LeaseRecord record) {
  for (int attempt = 0; attempt < 8; ++attempt) {
    record.number = next_number_++;
    absl::StatusOr<std::string> etag =
        bucket_->Put(key_, record.Encode(), etag_.empty() ? IfAbsent() : IfMatch(etag_));
    if (etag.ok()) {
      etag_ = *std::move(etag);
      known_number_ = *record.number;
      return absl::OkStatus();
    }
    if (!absl::IsAlreadyExists(etag.status()) && !absl::IsNotFound(etag.status())) {
      return etag.status();
    }
    // Either a write of ours has lost its reply, or the lease is lost. A lower number means that it
    // was deleted, and then made again by a request that arrived very late.
    absl::StatusOr<Bucket::Contents> stored = bucket_->Read(key_);
    if (!stored.ok() && !absl::IsNotFound(stored.status())) return stored.status();
    if (const auto number = stored.ok() ? LeaseRecord::Parse(stored->bytes).number : std::nullopt;
        number >= known_number_) {
      etag_ = std::move(stored->etag);
      known_number_ = *number;
      if (number == record.number) return absl::OkStatus();
      continue;
    }
    ABSL_LOG(WARNING) << LostTerm().message() << "; it joins them again";
    ++term_;
    written_changes_ = 0;
    key_ = NewLeaseKey();
    etag_.clear();
  }
  return absl::UnavailableError("the server's --data bucket keeps refusing this server's lease");
}

void Lease::Drop(const std::string& mark) {
  const std::scoped_lock lock(mutex_);
  marks_.erase(mark);
}

bool Lease::HasAny(std::span<const std::string> marks) const {
  const std::scoped_lock lock(mutex_);
  return std::ranges::any_of(marks, [&](const std::string& mark) { return marks_.contains(mark); });
}

bool Lease::End() {
  const std::scoped_lock lock(writing_, mutex_);
  if (known_number_ == 0) return false;
  return bucket_->Put(key_, LeaseRecord{.marks = {marks_.begin(), marks_.end()}}.Encode()).ok();
}

}  // namespace attnd::contexts::s3
