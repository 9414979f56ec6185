#ifndef ATTND_SERVER_DEVICE_ARENA_H_
#define ATTND_SERVER_DEVICE_ARENA_H_

#include <cstddef>
#include <cstdint>
#include <span>

#include "server/device/extent_allocator.h"

namespace attnd {

// An ExtentAllocator for one stretch of memory, which it never reads or writes.
class Arena {
 public:
  using End = ExtentAllocator::End;

  explicit Arena(std::span<std::byte> memory) : memory_(memory), extents_(std::ssize(memory)) {}

  int64_t capacity() const { return extents_.capacity(); }
  int64_t largest_free() const { return extents_.largest_free(); }

  std::span<std::byte> Allocate(int64_t bytes, End end) {
    return BlockOf(extents_.Allocate(bytes, end));
  }
  std::span<std::byte> AllocateBestFit(int64_t bytes) {
    return BlockOf(extents_.AllocateBestFit(bytes));
  }
  void Free(std::span<std::byte> block) {
    extents_.Free({block.data() - memory_.data(), std::ssize(block)});
  }

 private:
  std::span<std::byte> BlockOf(Extent extent) const {
    return memory_.subspan(extent.offset, extent.size);
  }

  std::span<std::byte> memory_;
  ExtentAllocator extents_;
};

}  // namespace attnd

#endif  // ATTND_SERVER_DEVICE_ARENA_H_
