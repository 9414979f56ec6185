#ifndef ATTND_SERVER_ENGINE_CLOCK_H_
#define ATTND_SERVER_ENGINE_CLOCK_H_

#include <functional>

#include "absl/time/time.h"

namespace attnd::engine {

// Called from any thread.
using Clock = std::function<absl::Time()>;

}  // namespace attnd::engine

#endif  // ATTND_SERVER_ENGINE_CLOCK_H_
