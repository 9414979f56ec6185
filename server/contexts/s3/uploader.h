#ifndef ATTND_SERVER_CONTEXTS_S3_UPLOADER_H_
#define ATTND_SERVER_CONTEXTS_S3_UPLOADER_H_

#include <cstdint>
#include <mutex>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "server/contexts/object_store.h"
#include "server/contexts/s3/bucket.h"
#include "server/contexts/s3/lease.h"
#include "server/contexts/s3/window.h"

namespace attnd::contexts::s3 {

// Puts objects, large ones in several parts at once. A manifest always goes as a multipart upload
// that is named in the lease, because that is the one write which another server can call off.
// Thread-safe.
class Uploader {
 public:
  Uploader(Bucket& bucket, Lease& lease, absl::Duration timeout)
      : bucket_(&bucket), lease_(&lease), window_(timeout / 4) {}

  absl::Status Put(std::string_view key, ObjectStore::Producer producer,
                   const Condition& condition);
  // Aborts the uploads that Put has given up. After this, none of them can take effect.
  absl::Status Settle();
  // Aborts anyone's uploads of our objects that were under way at the last call too. Not
  // thread-safe.
  absl::Status AbortStale();

 private:
  class Parts;

  absl::StatusOr<std::vector<std::string>> SendParts(const Upload& upload, const std::string& first,
                                                     Parts& parts);
  // Whether a put that seems to have failed has only lost its reply.
  absl::Status CheckForLostReply(std::string_view key, std::string_view first, int64_t size,
                                 const absl::Status& failure);

  Bucket* bucket_;
  Lease* lease_;
  Window window_;
  std::mutex mutex_;
  std::set<Upload> given_up_;
  std::set<Upload> listed_;
};

}  // namespace attnd::contexts::s3

#endif  // ATTND_SERVER_CONTEXTS_S3_UPLOADER_H_
