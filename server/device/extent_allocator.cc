#include "server/device/extent_allocator.h"

#include <iterator>

namespace attnd {

ExtentAllocator::ExtentAllocator(int64_t bytes) : capacity_(bytes - bytes % kDeviceAlignment) {
  AddFree({0, capacity_});
}

int64_t ExtentAllocator::largest_free() const {
  return by_size_.empty() ? 0 : by_size_.rbegin()->first;
}

Extent ExtentAllocator::Allocate(int64_t bytes, End end) {
  auto chosen = free_.end();
  for (auto it = free_.begin(); it != free_.end(); ++it) {
    if (it->second < bytes) continue;
    chosen = it;
    if (end == End::kLow) break;
  }
  if (chosen == free_.end()) return {};
  return Carve({chosen->first, chosen->second}, bytes, end);
}

Extent ExtentAllocator::AllocateBestFit(int64_t bytes) {
  const auto chosen = by_size_.lower_bound({bytes, 0});
  if (chosen == by_size_.end()) return {};
  return Carve({chosen->second, chosen->first}, bytes, End::kLow);
}

Extent ExtentAllocator::AllocateWhole(int64_t first, int64_t last) {
  const auto chosen = free_.lower_bound(first);
  if (chosen == free_.end() || chosen->first > last) return {};
  return Carve({chosen->first, chosen->second}, chosen->second, End::kLow);
}

Extent ExtentAllocator::Carve(Extent from, int64_t bytes, End end) {
  const int64_t rest = from.size - bytes;
  RemoveFree(from);
  AddFree({end == End::kLow ? from.offset + bytes : from.offset, rest});
  return {end == End::kLow ? from.offset : from.offset + rest, bytes};
}

void ExtentAllocator::Free(Extent extent) {
  if (const auto next = free_.find(extent.end()); next != free_.end()) {
    extent.size += next->second;
    RemoveFree({next->first, next->second});
  }
  if (const auto next = free_.lower_bound(extent.offset); next != free_.begin()) {
    if (const auto [offset, size] = *std::prev(next); offset + size == extent.offset) {
      extent = {offset, size + extent.size};
      RemoveFree({offset, size});
    }
  }
  AddFree(extent);
}

void ExtentAllocator::AddFree(Extent extent) {
  if (extent.size == 0) return;
  free_.emplace(extent.offset, extent.size);
  by_size_.emplace(extent.size, extent.offset);
  free_bytes_ += extent.size;
}

void ExtentAllocator::RemoveFree(Extent extent) {
  free_.erase(extent.offset);
  by_size_.erase({extent.size, extent.offset});
  free_bytes_ -= extent.size;
}

}  // namespace attnd
