#ifndef ATTND_SERVER_CONTEXTS_S3_FAILURE_H_
#define ATTND_SERVER_CONTEXTS_S3_FAILURE_H_

#include "absl/status/status.h"
#include "server/contexts/s3/http.h"

namespace attnd::contexts::s3 {

// What a reply of S3 or STS means:
//   NOT_FOUND            no such object or upload
//   ALREADY_EXISTS       the request's condition does not hold
//   OUT_OF_RANGE         the range starts past the object's end
//   UNAVAILABLE          it may work if it is sent again
//   UNAUTHENTICATED      it may work with new credentials
//   ABORTED              it met a conflicting request
//   PERMISSION_DENIED, RESOURCE_EXHAUSTED, FAILED_PRECONDITION
// The message has only the status and the error's code. The rest of a reply may repeat a token.
absl::Status FailureOf(const HttpReply& reply);

}  // namespace attnd::contexts::s3

#endif  // ATTND_SERVER_CONTEXTS_S3_FAILURE_H_
