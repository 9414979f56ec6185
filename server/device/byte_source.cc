#include "server/device/byte_source.h"

#include <algorithm>
#include <cstring>
#include <iterator>
#include <string_view>

#include "absl/log/absl_check.h"
#include "server/device/streaming_copy.h"

namespace attnd {
namespace {

// A streaming copy ends by waiting for its writes, which a short one cannot make up for.
constexpr size_t kMinStreamedBytes = 4096;

}  // namespace

ByteSource::ByteSource(const absl::Cord& cord) {
  int64_t offset = 0;
  for (const std::string_view chunk : cord.Chunks()) {
    chunks_.push_back({offset, offset + std::ssize(chunk), std::to_address(chunk.begin())});
    offset += std::ssize(chunk);
  }
}

ByteSource::ByteSource(std::span<const std::byte> bytes)
    : chunks_{{0, std::ssize(bytes), bytes.data()}} {}

void ByteSource::Read(int64_t offset, std::span<std::byte> target, size_t& chunk,
                      Reader reader) const {
  if (target.empty()) return;
  ABSL_CHECK(!chunks_.empty() && offset >= 0 && offset + std::ssize(target) <= chunks_.back().end);
  if (chunk >= chunks_.size() || offset < chunks_[chunk].begin || offset > chunks_[chunk].end) {
    chunk = Find(offset);
  }
  while (!target.empty()) {
    if (offset == chunks_[chunk].end) ++chunk;
    const std::span<const std::byte> rest = chunks_[chunk].From(offset);
    const size_t bytes = std::min(target.size(), rest.size());
    if (reader == Reader::kDevice && bytes >= kMinStreamedBytes) {
      StreamingCopy(rest.first(bytes), target.data());
    } else {
      std::memcpy(target.data(), rest.data(), bytes);
    }
    target = target.subspan(bytes);
    offset += static_cast<int64_t>(bytes);
  }
}

std::span<const std::byte> ByteSource::ChunkFrom(int64_t offset) const {
  return chunks_.at(Find(offset)).From(offset);
}

size_t ByteSource::Find(int64_t offset) const {
  return std::ranges::upper_bound(chunks_, offset, {}, &Chunk::end) - chunks_.begin();
}

}  // namespace attnd
