#ifndef ATTND_SERVER_BASE_ERRORS_H_
#define ATTND_SERVER_BASE_ERRORS_H_

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"

namespace attnd {

// An INVALID_ARGUMENT whose message is the parts joined.
template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

inline absl::Status Stopping() { return absl::UnavailableError("the server is stopping"); }

}  // namespace attnd

#endif  // ATTND_SERVER_BASE_ERRORS_H_
