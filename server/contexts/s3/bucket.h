// The operations of S3 that attnd uses.
#ifndef ATTND_SERVER_CONTEXTS_S3_BUCKET_H_
#define ATTND_SERVER_CONTEXTS_S3_BUCKET_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/contexts/s3/client.h"

namespace attnd::contexts::s3 {

// For a request to take effect. Empty for none.
using Condition = Fields;
Condition IfAbsent();
Condition IfMatch(std::string_view etag);

struct Upload {
  std::string key;
  std::string id;

  auto operator<=>(const Upload&) const = default;
};

// Keys are below the prefix, and errors are as Client's. Thread-safe.
class Bucket {
 public:
  struct Listed {
    std::string name;
    std::string etag;
    // Since it was written, by the store's own clock. Unset if the store does not say.
    std::optional<absl::Duration> age;
  };
  struct Contents {
    std::string bytes;
    std::string etag;
  };
  struct Version {
    int64_t size = 0;
    std::string etag;
  };

  Bucket(std::unique_ptr<Client> client, std::string prefix)
      : client_(std::move(client)), prefix_(std::move(prefix)) {}

  absl::StatusOr<Version> Head(std::string_view key);
  absl::StatusOr<Contents> Read(std::string_view key);
  // As ObjectStore::Get, in several ranges at once.
  absl::StatusOr<int64_t> Get(std::string_view key, int64_t offset, std::span<std::byte> to);
  // Returns the ETag.
  absl::StatusOr<std::string> Put(std::string_view key, std::string_view bytes,
                                  Condition condition = {});
  // It is no error if there is none.
  absl::Status Delete(std::string_view key, Condition condition = {});
  absl::StatusOr<std::vector<Listed>> List(std::string_view folder);

  absl::StatusOr<Upload> Begin(std::string_view key);
  // Parts count from 1. Returns the ETag.
  absl::StatusOr<std::string> PutPart(const Upload& upload, size_t number, std::string_view bytes);
  absl::Status Complete(const Upload& upload, std::span<const std::string> etags,
                        Condition condition = {});
  // It can then no longer be completed, though it may have been.
  absl::Status Abort(const Upload& upload);
  // The first thousand or more of those that are neither.
  absl::StatusOr<std::vector<Upload>> ListUploads();

  const RequestCounts& counts() const { return client_->counts(); }

 private:
  std::string PathOf(std::string_view key) const;
  absl::StatusOr<Version> GetRange(std::string_view key, int64_t offset, std::span<std::byte> to);
  // The names past `after`, up to and with `last`. Either may be empty, for no bound.
  absl::Status ListRange(std::string_view folder, std::string_view after, std::string_view last,
                         std::vector<Listed>& listed);

  const std::unique_ptr<Client> client_;
  const std::string prefix_;
  std::mutex mutex_;
  // For each folder, the names that cut its last listing into pages.
  std::map<std::string, std::vector<std::string>, std::less<>> page_ends_;
};

// For a reply that S3 would not give.
absl::Status Unsupported(std::string_view what);

}  // namespace attnd::contexts::s3

#endif  // ATTND_SERVER_CONTEXTS_S3_BUCKET_H_
