#ifndef ATTND_SERVER_DEVICE_ARENA_H_
#define ATTND_SERVER_DEVICE_ARENA_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <set>
#include <span>
#include <utility>

namespace attnd {

// Blocks of device memory start and end on multiples of this.
inline constexpr int64_t kDeviceAlignment = 256;

// Lends out blocks of one stretch of memory, which it never reads or writes. Sizes are positive
// multiples of kDeviceAlignment. Not thread-safe.
class Arena {
 public:
  enum class End : uint8_t { kLow, kHigh };

  explicit Arena(std::span<std::byte> memory);

  const std::byte* start() const { return memory_.data(); }
  int64_t capacity() const { return static_cast<int64_t>(memory_.size()); }
  // The most that Allocate can give now.
  int64_t largest_free() const;

  // The free block nearest to one end, or an empty span if none is large enough.
  std::span<std::byte> Allocate(int64_t bytes, End end);
  // From the smallest free block that is large enough, in logarithmic time.
  std::span<std::byte> AllocateBestFit(int64_t bytes);
  void Free(std::span<std::byte> block);

 private:
  std::span<std::byte> Carve(int64_t offset, int64_t size, int64_t bytes, End end);
  void AddFree(int64_t offset, int64_t size);
  void RemoveFree(int64_t offset, int64_t size);

  std::span<std::byte> memory_;
  // From offset to size. No two are adjacent.
  std::map<int64_t, int64_t> free_;
  // The same, as (size, offset).
  std::set<std::pair<int64_t, int64_t>> by_size_;
};

}  // namespace attnd

#endif  // ATTND_SERVER_DEVICE_ARENA_H_
