#ifndef ATTND_SERVER_DEVICE_EXTENT_ALLOCATOR_H_
#define ATTND_SERVER_DEVICE_EXTENT_ALLOCATOR_H_

#include <cstdint>
#include <map>
#include <set>
#include <utility>

namespace attnd {

// Blocks of device memory start and end on multiples of this.
inline constexpr int64_t kDeviceAlignment = 256;

struct Extent {
  int64_t offset = 0;
  int64_t size = 0;

  int64_t end() const { return offset + size; }
};

// Lends out extents of some memory or a file. Sizes are positive multiples of kDeviceAlignment, and
// an empty extent means that there is none. Not thread-safe.
class ExtentAllocator {
 public:
  enum class End : uint8_t { kLow, kHigh };

  explicit ExtentAllocator(int64_t bytes);

  int64_t capacity() const { return capacity_; }
  int64_t free_bytes() const { return free_bytes_; }
  // The most that Allocate can give now.
  int64_t largest_free() const;

  // From the free extent nearest to one end.
  Extent Allocate(int64_t bytes, End end);
  // From the smallest free extent that is large enough, in logarithmic time.
  Extent AllocateBestFit(int64_t bytes);
  // All of the first free extent that starts within [first, last].
  Extent AllocateWhole(int64_t first, int64_t last);
  void Free(Extent extent);

 private:
  Extent Carve(Extent from, int64_t bytes, End end);
  void AddFree(Extent extent);
  void RemoveFree(Extent extent);

  int64_t capacity_;
  int64_t free_bytes_ = 0;
  // From offset to size. No two are adjacent.
  std::map<int64_t, int64_t> free_;
  // The same, as (size, offset).
  std::set<std::pair<int64_t, int64_t>> by_size_;
};

}  // namespace attnd

#endif  // ATTND_SERVER_DEVICE_EXTENT_ALLOCATOR_H_
