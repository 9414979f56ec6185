#include "server/device/arena.h"

#include <iterator>

namespace attnd {

Arena::Arena(std::span<std::byte> memory)
    : memory_(memory.first(memory.size() - memory.size() % kDeviceAlignment)) {
  AddFree(0, capacity());
}

int64_t Arena::largest_free() const { return by_size_.empty() ? 0 : by_size_.rbegin()->first; }

std::span<std::byte> Arena::Allocate(int64_t bytes, End end) {
  auto chosen = free_.end();
  for (auto it = free_.begin(); it != free_.end(); ++it) {
    if (it->second < bytes) continue;
    chosen = it;
    if (end == End::kLow) break;
  }
  if (chosen == free_.end()) return {};
  return Carve(chosen->first, chosen->second, bytes, end);
}

std::span<std::byte> Arena::AllocateBestFit(int64_t bytes) {
  const auto chosen = by_size_.lower_bound({bytes, 0});
  if (chosen == by_size_.end()) return {};
  return Carve(chosen->second, chosen->first, bytes, End::kLow);
}

std::span<std::byte> Arena::Carve(int64_t offset, int64_t size, int64_t bytes, End end) {
  const int64_t rest = size - bytes;
  RemoveFree(offset, size);
  AddFree(end == End::kLow ? offset + bytes : offset, rest);
  return memory_.subspan(end == End::kLow ? offset : offset + rest, bytes);
}

void Arena::Free(std::span<std::byte> block) {
  int64_t begin = block.data() - memory_.data();
  int64_t end = begin + std::ssize(block);
  if (const auto next = free_.find(end); next != free_.end()) {
    end += next->second;
    RemoveFree(next->first, next->second);
  }
  if (const auto next = free_.lower_bound(begin); next != free_.begin()) {
    if (const auto [offset, size] = *std::prev(next); offset + size == begin) {
      begin = offset;
      RemoveFree(offset, size);
    }
  }
  AddFree(begin, end - begin);
}

void Arena::AddFree(int64_t offset, int64_t size) {
  if (size == 0) return;
  free_.emplace(offset, size);
  by_size_.emplace(size, offset);
}

void Arena::RemoveFree(int64_t offset, int64_t size) {
  free_.erase(offset);
  by_size_.erase({size, offset});
}

}  // namespace attnd
