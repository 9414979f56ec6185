#ifndef ATTND_CLIENT_CPP_POLLING_H_
#define ATTND_CLIENT_CPP_POLLING_H_

#include <algorithm>
#include <atomic>
#include <chrono>
#include <thread>

namespace attnd::client_internal {

// One call's wait for its reply. Waking a thread can take as long as a decode step's kernels, so a
// caller polls first, unless so many wait that they would take the cores from those with work.
class Polling {
 public:
  // `was_quick` is kept from one call to the next on the same carrier. A slow one is not polled
  // for.
  explicit Polling(bool& was_quick) : was_quick_(was_quick) { ++waiting; }
  Polling(const Polling&) = delete;
  Polling& operator=(const Polling&) = delete;
  ~Polling() {
    --waiting;
    was_quick_ = is_early();
  }

  bool goes_on() const {
    static const unsigned max_waiting = std::max(2U, std::thread::hardware_concurrency() / 2);
    return was_quick_ && waiting <= max_waiting && is_early();
  }

 private:
  static constexpr std::chrono::microseconds kTime{1000};
  // In the whole process.
  static inline std::atomic<unsigned> waiting = 0;

  bool is_early() const { return std::chrono::steady_clock::now() - start_ < kTime; }

  bool& was_quick_;
  const std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace attnd::client_internal

#endif  // ATTND_CLIENT_CPP_POLLING_H_
