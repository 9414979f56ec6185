#ifndef ATTND_NET_DEFERRAL_H_
#define ATTND_NET_DEFERRAL_H_

#include <utility>
#include <vector>

#include "absl/functional/any_invocable.h"

namespace attnd {

// While a thread has one, it is about to answer several calls of one connection. So the connection
// may put off sending, and send all their replies at once.
class Deferral {
 public:
  Deferral() : outer_(std::exchange(innermost, this)) {}
  Deferral(const Deferral&) = delete;
  Deferral& operator=(const Deferral&) = delete;
  ~Deferral() {
    innermost = outer_;
    for (absl::AnyInvocable<void()>& task : tasks_) task();
  }

  // This thread's, or null.
  static Deferral* Current() { return innermost; }
  // Runs `task` when this ends.
  void Add(absl::AnyInvocable<void()> task) { tasks_.push_back(std::move(task)); }

 private:
  static inline thread_local Deferral* innermost = nullptr;

  Deferral* outer_;
  std::vector<absl::AnyInvocable<void()>> tasks_;
};

}  // namespace attnd

#endif  // ATTND_NET_DEFERRAL_H_
