#include "server/contexts/repeat.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <stop_token>
#include <utility>

#include "absl/log/absl_log.h"

namespace attnd::contexts {

std::jthread Repeat(std::string doing, std::function<absl::Status()> task, absl::Duration min_pause,
                    absl::Duration max_pause) {
  return std::jthread(
      [=, doing = std::move(doing), task = std::move(task)](const std::stop_token& stop) {
        std::mutex mutex;
        std::unique_lock lock(mutex);
        std::condition_variable_any never;
        absl::Status last;
        while (!stop.stop_requested()) {
          const auto start = std::chrono::steady_clock::now();
          const absl::Status status = task();
          if (status != std::exchange(last, status) && !status.ok()) {
            ABSL_LOG(WARNING) << "while " << doing << ": " << status.message();
          }
          const absl::Duration took = absl::FromChrono(std::chrono::steady_clock::now() - start);
          const absl::Duration pause = std::clamp(20 * took, min_pause, max_pause);
          never.wait_for(lock, stop, absl::ToChronoNanoseconds(pause), [] { return false; });
        }
      });
}

}  // namespace attnd::contexts
