#ifndef ATTND_SERVER_BASE_CLOCK_H_
#define ATTND_SERVER_BASE_CLOCK_H_

#include <functional>

#include "absl/time/time.h"

namespace attnd {

// Called from any thread.
using Clock = std::function<absl::Time()>;

}  // namespace attnd

#endif  // ATTND_SERVER_BASE_CLOCK_H_
