#include "server/contexts/s3/uploader.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/time/clock.h"
#include "server/contexts/keys.h"

namespace attnd::contexts::s3 {
namespace {

// S3 takes at most 10,000 parts, of at least 5 MiB but for the last.
constexpr size_t kPartBytes = 8 << 20;
constexpr size_t kMaxParts = 10'000;

}  // namespace

// Cuts a producer's pieces into parts.
class Uploader::Parts {
 public:
  explicit Parts(ObjectStore::Producer producer) : producer_(producer) {}

  absl::StatusOr<std::string> Next() {
    std::string part;
    while (!ended_) {
      if (rest_.empty()) {
        ABSL_ASSIGN_OR_RETURN(rest_, producer_());
        ended_ = rest_.empty();
      }
      if (part.size() == kPartBytes) break;
      if (rest_.size() > kPartBytes / 16) part.reserve(kPartBytes);
      const size_t count = std::min(rest_.size(), kPartBytes - part.size());
      part.append(reinterpret_cast<const char*>(rest_.data()), count);
      rest_ = rest_.subspan(count);
    }
    size_ += std::ssize(part);
    return part;
  }

  bool ended() const { return ended_; }
  int64_t size() const { return size_; }

 private:
  ObjectStore::Producer producer_;
  std::span<const std::byte> rest_;
  bool ended_ = false;
  int64_t size_ = 0;
};

absl::StatusOr<std::vector<std::string>> Uploader::SendParts(const Upload& upload,
                                                             const std::string& first,
                                                             Parts& parts) {
  std::vector<std::future<absl::StatusOr<std::string>>> sent;
  std::atomic<bool> has_failed = false;
  absl::Status status;
  for (size_t number = 1; (number == 1 || !parts.ended()) && !has_failed; ++number) {
    absl::StatusOr<std::string> part = number == 1 ? std::string() : parts.Next();
    if (number > kMaxParts) part = absl::ResourceExhaustedError("an object is too large for S3");
    if (status = part.status(); !status.ok()) break;
    // A commit should not queue behind blobs.
    const bool is_large = number > 1 || !parts.ended();
    if (is_large) window_.Enter();
    sent.push_back(
        std::async(std::launch::async, [&, number, is_large, bytes = *std::move(part)]() mutable {
          const absl::Time start = absl::Now();
          absl::StatusOr<std::string> etag =
              bucket_->PutPart(upload, number, number == 1 ? first : bytes);
          if (!etag.ok()) has_failed = true;
          std::string().swap(bytes);
          if (is_large) window_.Leave(absl::Now() - start);
          return etag;
        }));
  }
  std::vector<std::string> etags;
  for (auto& part : sent) {
    const absl::StatusOr<std::string> etag = part.get();
    status.Update(etag.status());
    etags.push_back(etag.value_or(""));
  }
  ABSL_RETURN_IF_ERROR(status);
  return etags;
}

absl::Status Uploader::CheckForLostReply(std::string_view key, std::string_view first, int64_t size,
                                         const absl::Status& failure) {
  if (!absl::IsAlreadyExists(failure) && !absl::IsNotFound(failure)) return failure;
  // A manifest starts with its time and its checksums, and a blob's key is its writer's own.
  std::string start(first.size(), '\0');
  const absl::StatusOr<int64_t> stored =
      bucket_->Get(key, 0, std::as_writable_bytes(std::span(start)));
  if (stored.ok() && *stored == size && start == first) return absl::OkStatus();
  if (!stored.ok() && !absl::IsNotFound(stored.status())) return stored.status();
  if (stored.ok() && absl::IsAlreadyExists(failure)) return failure;
  return absl::UnavailableError("the upload to the server's --data bucket was overtaken");
}

absl::Status Uploader::Put(std::string_view key, ObjectStore::Producer producer,
                           const Condition& condition) {
  const int64_t term = lease_->term();
  const bool is_manifest = key.starts_with(kManifestFolder);
  // Else an earlier one that was given up could arrive after this.
  if (is_manifest) {
    ABSL_RETURN_IF_ERROR(Settle());
  }
  Parts parts(producer);
  ABSL_ASSIGN_OR_RETURN(const std::string first, parts.Next());
  if (parts.ended() && !is_manifest) {
    return CheckForLostReply(key, first, parts.size(),
                             bucket_->Put(key, first, condition).status());
  }

  ABSL_ASSIGN_OR_RETURN(const Upload upload, bucket_->Begin(key));
  const std::string mark = UploadMark(upload);
  const absl::Status status = [&]() -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(const auto etags, SendParts(upload, first, parts));
    if (is_manifest) {
      ABSL_ASSIGN_OR_RETURN(const int64_t announced, lease_->Write({&mark, 1}));
      if (announced != term) return LostTerm();
    }
    return bucket_->Complete(upload, etags, condition);
  }();
  if (status.ok() || (!absl::IsUnavailable(status) && bucket_->Abort(upload).ok())) {
    lease_->Drop(mark);
  } else {
    const std::scoped_lock lock(mutex_);
    given_up_.insert(upload);
  }
  return CheckForLostReply(key, first, parts.size(), status);
}

absl::Status Uploader::Settle() {
  std::unique_lock lock(mutex_);
  while (!given_up_.empty()) {
    const Upload upload = *given_up_.begin();
    lock.unlock();
    ABSL_RETURN_IF_ERROR(bucket_->Abort(upload));
    lease_->Drop(UploadMark(upload));
    lock.lock();
    given_up_.erase(upload);
  }
  return absl::OkStatus();
}

absl::Status Uploader::AbortStale() {
  ABSL_ASSIGN_OR_RETURN(const std::vector<Upload> uploads, bucket_->ListUploads());
  const std::set<Upload> earlier = std::exchange(listed_, {uploads.begin(), uploads.end()});
  for (const Upload& upload : uploads) {
    if (!earlier.contains(upload) || !IsOurs(upload.key) || upload.id.empty()) continue;
    ABSL_RETURN_IF_ERROR(bucket_->Abort(upload));
  }
  return absl::OkStatus();
}

}  // namespace attnd::contexts::s3
