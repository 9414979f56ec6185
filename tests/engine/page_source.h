#ifndef ATTND_TESTS_ENGINE_PAGE_SOURCE_H_
#define ATTND_TESTS_ENGINE_PAGE_SOURCE_H_

#include <algorithm>
#include <atomic>
#include <chrono>
#include <thread>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "server/store/page.h"

namespace attnd::store {

// It gives up only when a test has surely hung.
inline bool Soon(absl::FunctionRef<bool()> condition) {
  for (int i = 0; i < 60'000 && !condition(); ++i) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return condition();
}

struct TestSource final : PageSource {
  explicit TestSource(std::vector<std::byte> bytes) : bytes(std::move(bytes)) {}

  absl::Status Read(int64_t offset, std::span<std::byte> to) const override {
    ++reads;
    shut.wait(true);
    if (offset <= damaged_at && damaged_at < offset + std::ssize(to)) {
      return absl::DataLossError("the blob is damaged");
    }
    std::ranges::copy(std::span(bytes).subspan(offset, to.size()), to.begin());
    return absl::OkStatus();
  }
  Name name() const override { return {number}; }
  bool is_remote() const override { return remote; }
  void Open() {
    shut = false;
    shut.notify_all();
  }

  std::vector<std::byte> bytes;
  // 0 for no name.
  uint8_t number = 0;
  bool remote = false;
  // Reads wait while it is.
  std::atomic<bool> shut = false;
  std::atomic<int64_t> damaged_at = -1;
  mutable std::atomic<int> reads = 0;
};

}  // namespace attnd::store

#endif  // ATTND_TESTS_ENGINE_PAGE_SOURCE_H_
