#ifndef ATTND_SERVER_CONTEXTS_S3_ROSTER_H_
#define ATTND_SERVER_CONTEXTS_S3_ROSTER_H_

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/contexts/s3/bucket.h"
#include "server/contexts/s3/lease.h"

namespace attnd::contexts::s3 {

// Reads all servers' leases, and clears away those of servers that are gone. Thread-safe.
class Roster {
 public:
  explicit Roster(Bucket& bucket) : bucket_(&bucket) {}

  // As ObjectStore::ListMarks. A server whose lease is older than `lifetime` is taken for gone.
  absl::StatusOr<std::vector<std::string>> ListMarks(absl::Duration lifetime);

 private:
  struct Seen {
    std::string etag;
    absl::Duration age;
    std::shared_ptr<const LeaseRecord> record;
  };
  // By key.
  using Leases = std::map<std::string, Seen>;

  absl::StatusOr<Leases> ReadAll();
  // After this, that server can write no lease and no manifest. False if it is there after all.
  absl::StatusOr<bool> Fence(const std::string& key, const Seen& seen);

  Bucket* bucket_;
  std::mutex mutex_;
  Leases last_;
};

}  // namespace attnd::contexts::s3

#endif  // ATTND_SERVER_CONTEXTS_S3_ROSTER_H_
