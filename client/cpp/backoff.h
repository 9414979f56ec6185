#ifndef ATTND_CLIENT_CPP_BACKOFF_H_
#define ATTND_CLIENT_CPP_BACKOFF_H_

#include <algorithm>
#include <cstdint>
#include <optional>
#include <random>

#include "absl/status/status.h"
#include "absl/time/time.h"

namespace attnd::client_internal {

inline std::mt19937_64& Random() {
  thread_local std::mt19937_64 random(uint64_t{std::random_device()()} << 32 |
                                      std::random_device()());
  return random;
}

// Decides whether one call is sent again, and when. gRPC's own retries would give up on any request
// past 256 KiB, and know nothing of the calls within a stream.
class Backoff {
 public:
  explicit Backoff(int attempts) : attempts_left_(attempts) {}

  // After an attempt that ended with `status`. Unset if the call should end with that status.
  std::optional<absl::Duration> NextPause(const absl::Status& status, absl::Duration time_left) {
    if (!absl::IsUnavailable(status) && !absl::IsResourceExhausted(status)) return std::nullopt;
    // Jitter, so that callers who failed together do not retry together.
    const absl::Duration pause = ceiling_ * std::uniform_real_distribution(0.5, 1.0)(Random());
    ceiling_ = std::min(2 * ceiling_, kMaxPause);
    if (--attempts_left_ <= 0 || pause >= time_left) return std::nullopt;
    return pause;
  }

 private:
  static constexpr absl::Duration kMaxPause = absl::Milliseconds(500);

  int attempts_left_;
  // Short at first, as another replica can usually answer at once.
  absl::Duration ceiling_ = absl::Milliseconds(4);
};

}  // namespace attnd::client_internal

#endif  // ATTND_CLIENT_CPP_BACKOFF_H_
