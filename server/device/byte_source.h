#ifndef ATTND_SERVER_DEVICE_BYTE_SOURCE_H_
#define ATTND_SERVER_DEVICE_BYTE_SOURCE_H_

#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/container/inlined_vector.h"
#include "absl/strings/cord.h"

namespace attnd {

// Who reads a copy next. One for a device need not pass through the host's caches.
enum class Reader : uint8_t { kHost, kDevice };

// Reads at any offset from bytes that may lie in many chunks. It does not own them.
class ByteSource {
 public:
  explicit ByteSource(const absl::Cord& cord);
  explicit ByteSource(std::span<const std::byte> bytes);

  // Not thread-safe: it remembers the chunk that it last read.
  void Read(int64_t offset, std::span<std::byte> target) { Read(offset, target, current_); }
  // The caller remembers that in `chunk`, which may start as anything.
  void Read(int64_t offset, std::span<std::byte> target, size_t& chunk,
            Reader reader = Reader::kHost) const;

  // From `offset` to the end of its chunk.
  std::span<const std::byte> ChunkFrom(int64_t offset) const;

 private:
  struct Chunk {
    int64_t begin;
    int64_t end;
    const void* data;

    std::span<const std::byte> From(int64_t offset) const {
      return std::span(static_cast<const std::byte*>(data), end - begin).subspan(offset - begin);
    }
  };

  size_t Find(int64_t offset) const;

  absl::InlinedVector<Chunk, 3> chunks_;
  size_t current_ = 0;
};

}  // namespace attnd

#endif  // ATTND_SERVER_DEVICE_BYTE_SOURCE_H_
