#ifndef ATTND_SERVER_CONTEXTS_REPEAT_H_
#define ATTND_SERVER_CONTEXTS_REPEAT_H_

#include <functional>
#include <string>
#include <thread>

#include "absl/status/status.h"
#include "absl/time/time.h"

namespace attnd::contexts {

// A thread that does `task` at once, and then again and again until it is destroyed. It pauses for
// twenty times as long as the task took, within those bounds, so that a slow one does not take a
// whole core. An error is logged as one of `doing`, once while it lasts.
std::jthread Repeat(std::string doing, std::function<absl::Status()> task, absl::Duration min_pause,
                    absl::Duration max_pause);

}  // namespace attnd::contexts

#endif  // ATTND_SERVER_CONTEXTS_REPEAT_H_
