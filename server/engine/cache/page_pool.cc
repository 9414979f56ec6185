#include "server/engine/cache/page_pool.h"

#include <iterator>

#include "absl/strings/str_cat.h"
#include "kernels/pages.h"

namespace attnd::engine {

absl::StatusOr<std::vector<Block>> PagePool::Allocate(int64_t count, int64_t bytes) {
  bytes = RoundUp(bytes, kPoolUnit);
  // Declared first, so that after a failure the blocks go back once the lock is free.
  std::vector<Block> blocks;
  const std::scoped_lock lock(mutex_);
  const int64_t free = capacity() - used_;
  const bool enough = count <= free / bytes;
  while (enough && std::ssize(blocks) < count) {
    const std::span<std::byte> memory = arena_.AllocateBestFit(bytes);
    if (memory.empty()) break;
    used_ += bytes;
    blocks.emplace_back(memory.data(), [this, memory](std::byte* /*data*/) { Free(memory); });
  }
  if (std::ssize(blocks) == count) return blocks;
  return absl::ResourceExhaustedError(absl::StrCat(
      "a cache needs ", count, " x ", bytes, " more bytes, but the pool on ", device_->name(),
      " has ", free, enough ? ", in smaller pieces," : "", " free of ", capacity(),
      " (--cache-memory); nothing is evicted, so close or truncate a cache"));
}

void PagePool::Free(std::span<std::byte> memory) {
  const std::scoped_lock lock(mutex_);
  arena_.Free(memory);
  used_ -= std::ssize(memory);
}

int32_t PagePool::UnitOf(const Block& block) const {
  return static_cast<int32_t>((block.get() - device_->cache_memory().data()) / kPoolUnit);
}

int64_t PagePool::used() const {
  const std::scoped_lock lock(mutex_);
  return used_;
}

}  // namespace attnd::engine
