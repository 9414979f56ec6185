#include "server/allocator.h"

#include <algorithm>
#include <chrono>
#include <stop_token>

#include "gperftools/malloc_extension.h"

namespace attnd {
namespace {

constexpr auto kTick = std::chrono::milliseconds(50);
constexpr int kTicksOfGrace = 20;
// Other threads wait for new pages while a step lasts.
constexpr size_t kStepBytes = size_t{1} << 20;

size_t SpareBytes() {
  size_t bytes = 0;
  MallocExtension::instance()->GetNumericProperty("tcmalloc.pageheap_free_bytes", &bytes);
  return bytes;
}

void ShrinkTo(size_t target) {
  // Bounded, as others may free memory as fast as it goes back.
  for (size_t steps = SpareBytes() / kStepBytes; steps > 0 && SpareBytes() > target; --steps) {
    MallocExtension::instance()->ReleaseToSystem(kStepBytes);
  }
}

}  // namespace

std::jthread StartReturningMemory(size_t max_spare_bytes) {
  return std::jthread([max_spare_bytes](const std::stop_token& stop) {
    size_t unused = 0;
    for (int tick = 1; !stop.stop_requested(); tick = (tick + 1) % kTicksOfGrace) {
      std::this_thread::sleep_for(kTick);
      const size_t spare = SpareBytes();
      unused = std::min(unused, spare);
      ShrinkTo(std::min(max_spare_bytes, tick == 0 ? spare - unused : spare));
      if (tick == 0) unused = SpareBytes();
    }
  });
}

}  // namespace attnd
