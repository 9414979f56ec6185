// A server's marks in a bucket. lease.cc says why they are safe.
#ifndef ATTND_SERVER_CONTEXTS_S3_LEASE_H_
#define ATTND_SERVER_CONTEXTS_S3_LEASE_H_

#include <atomic>
#include <cstdint>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "server/contexts/s3/bucket.h"

namespace attnd::contexts::s3 {

// What the object run/SERVER holds: a line with its number or "revoked", and a line for each mark.
struct LeaseRecord {
  static LeaseRecord Parse(std::string_view text);
  std::string Encode() const;

  // Grows with each write. Unset once it is revoked, after which its server never writes it again.
  std::optional<int64_t> number;
  std::vector<std::string> marks;
};

std::string NewLeaseKey();
// Says that a server may complete that upload.
std::string UploadMark(const Upload& upload);
std::optional<Upload> ParseUploadMark(std::string_view mark);

// This server's own. Each write is on condition that no other server has written it. Thread-safe.
class Lease {
 public:
  explicit Lease(Bucket& bucket) : bucket_(&bucket) {}

  // Writes it with these changes, which are kept for the next write if this one fails. Callers that
  // come together share a write. Returns the term.
  absl::StatusOr<int64_t> Write(std::span<const std::string> added = {},
                                std::span<const std::string> removed = {});
  // Leaves the mark out of the next write.
  void Drop(const std::string& mark);
  bool HasAny(std::span<const std::string> marks) const;
  // Revokes it, for good. False if it was never written.
  bool End();
  // See ObjectStore::Term.
  int64_t term() const { return term_; }

 private:
  // Needs writing_.
  absl::Status WriteRecord(LeaseRecord record);

  Bucket* bucket_;
  std::atomic<int64_t> term_ = 0;

  mutable std::mutex mutex_;
  std::set<std::string> marks_;
  int64_t changes_ = 0;

  std::mutex writing_;
  int64_t written_changes_ = 0;
  std::string key_ = NewLeaseKey();
  // Of the last write that is known to have happened.
  std::string etag_;
  int64_t known_number_ = 0;
  int64_t next_number_ = 1;
};

}  // namespace attnd::contexts::s3

#endif  // ATTND_SERVER_CONTEXTS_S3_LEASE_H_
