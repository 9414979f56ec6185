#ifndef ATTND_SERVER_CONTEXTS_S3_CHECK_H_
#define ATTND_SERVER_CONTEXTS_S3_CHECK_H_

#include "absl/status/status.h"
#include "server/contexts/s3/bucket.h"

namespace attnd::contexts::s3 {

// Tries each thing that saving relies on, with an object of its own. Some stores take conditions
// and ignore them. PERMISSION_DENIED if the bucket can be listed but not written, UNAVAILABLE if it
// does not answer, and otherwise an error says what it lacks.
absl::Status CheckBucket(Bucket& bucket);

}  // namespace attnd::contexts::s3

#endif  // ATTND_SERVER_CONTEXTS_S3_CHECK_H_
