#include "server/engine/arena.h"

#include <algorithm>
#include <iterator>

#include "server/engine/operation.h"

namespace attnd::engine {

Arena::Arena(std::span<std::byte> memory)
    : memory_(memory.first(memory.size() - memory.size() % kDeviceAlignment)),
      free_{{0, capacity()}} {}

int64_t Arena::largest_free() const {
  int64_t largest = 0;
  for (const auto& [offset, size] : free_) largest = std::max(largest, size);
  return largest;
}

std::span<std::byte> Arena::Allocate(int64_t bytes, End end) {
  auto chosen = free_.end();
  for (auto it = free_.begin(); it != free_.end(); ++it) {
    if (it->second < bytes) continue;
    chosen = it;
    if (end == End::kLow) break;
  }
  if (chosen == free_.end()) return {};
  const auto [offset, size] = *chosen;
  const int64_t rest = size - bytes;
  free_.erase(chosen);
  if (rest > 0) free_.emplace(end == End::kLow ? offset + bytes : offset, rest);
  return memory_.subspan(end == End::kLow ? offset : offset + rest, bytes);
}

void Arena::Free(std::span<std::byte> block) {
  const auto freed = free_.emplace(block.data() - memory_.data(), std::ssize(block)).first;
  const auto join_next = [&](auto it) {
    const auto next = std::next(it);
    if (next == free_.end() || it->first + it->second != next->first) return;
    it->second += next->second;
    free_.erase(next);
  };
  join_next(freed);
  if (freed != free_.begin()) join_next(std::prev(freed));
}

}  // namespace attnd::engine
