#ifndef ATTND_SERVER_CONTEXTS_S3_STORE_H_
#define ATTND_SERVER_CONTEXTS_S3_STORE_H_

#include <memory>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/contexts/object_store.h"

namespace attnd::contexts::s3 {

struct Timing {
  absl::Duration timeout;  // --s3-timeout-seconds
  absl::Duration lease;    // --s3-lease-seconds
};

// `url` is s3://BUCKET/PREFIX, and the AWS_* variables say the rest. It fails for a store that
// refuses this server or lacks what it needs, but not for one that is away or can only be read.
absl::StatusOr<std::shared_ptr<ObjectStore>> OpenBucket(std::string_view url, const Timing& timing);

}  // namespace attnd::contexts::s3

#endif  // ATTND_SERVER_CONTEXTS_S3_STORE_H_
