#include "server/device/streaming_copy.h"

#include <algorithm>
#include <cstdint>
#include <cstring>

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "server/device/streaming_copy.cc"
#include "hwy/foreach_target.h"
// These must follow foreach_target.h.
#include "hwy/cache_control.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace attnd::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr size_t kLineBytes = 64;
// Far enough to hide main memory's latency.
constexpr size_t kAheadBytes = 2048;

// The second level can wait for more lines at once than the first.
HWY_INLINE void FetchToL2(const uint8_t* line) { __builtin_prefetch(line, 0, 2); }

void StreamLines(const uint8_t* from, uint8_t* to, size_t bytes) {
  const hn::CappedTag<uint8_t, kLineBytes> tag;
  for (size_t at = 0; at < std::min(bytes, kAheadBytes); at += kLineBytes) FetchToL2(from + at);
  for (size_t line = 0; line < bytes; line += kLineBytes) {
    if (line + kAheadBytes < bytes) FetchToL2(from + line + kAheadBytes);
    for (size_t at = line; at < line + kLineBytes; at += hn::Lanes(tag)) {
      hn::Stream(hn::LoadU(tag, from + at), tag, to + at);
    }
  }
  hwy::FlushStream();
}

void Copy(const uint8_t* from, uint8_t* to, size_t bytes) {
  const size_t head = std::min(bytes, -reinterpret_cast<uintptr_t>(to) % kLineBytes);
  const size_t tail = (bytes - head) % kLineBytes;
  std::memcpy(to, from, head);
  StreamLines(from + head, to + head, bytes - head - tail);
  std::memcpy(to + bytes - tail, from + bytes - tail, tail);
}

}  // namespace
}  // namespace attnd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace attnd {

HWY_EXPORT(Copy);

void StreamingCopy(std::span<const std::byte> from, std::byte* to) {
  const auto copy = HWY_DYNAMIC_POINTER(Copy);
  copy(reinterpret_cast<const uint8_t*>(from.data()), reinterpret_cast<uint8_t*>(to), from.size());
}

}  // namespace attnd
#endif
