#include "server/engine/byte_source.h"

#include <algorithm>
#include <cstring>
#include <iterator>
#include <string_view>

#include "absl/log/absl_check.h"

namespace attnd::engine {

ByteSource::ByteSource(const absl::Cord& cord) {
  int64_t offset = 0;
  for (const std::string_view chunk : cord.Chunks()) {
    chunks_.push_back({offset, offset + std::ssize(chunk), std::to_address(chunk.begin())});
    offset += std::ssize(chunk);
  }
}

ByteSource::ByteSource(std::span<const std::byte> bytes)
    : chunks_{{0, std::ssize(bytes), bytes.data()}} {}

void ByteSource::Read(int64_t offset, std::span<std::byte> target) {
  if (target.empty()) return;
  ABSL_CHECK(!chunks_.empty() && offset >= 0 && offset + std::ssize(target) <= chunks_.back().end);
  if (offset < chunks_[current_].begin || offset > chunks_[current_].end) {
    current_ = std::ranges::upper_bound(chunks_, offset, {}, &Chunk::end) - chunks_.begin();
  }
  while (!target.empty()) {
    if (offset == chunks_[current_].end) ++current_;
    const Chunk& chunk = chunks_[current_];
    const int64_t bytes = std::min(std::ssize(target), chunk.end - offset);
    std::memcpy(target.data(), static_cast<const std::byte*>(chunk.data) + (offset - chunk.begin),
                bytes);
    target = target.subspan(bytes);
    offset += bytes;
  }
}

}  // namespace attnd::engine
