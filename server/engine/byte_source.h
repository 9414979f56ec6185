#ifndef ATTND_SERVER_ENGINE_BYTE_SOURCE_H_
#define ATTND_SERVER_ENGINE_BYTE_SOURCE_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "absl/strings/cord.h"

namespace attnd::engine {

// Reads at any offset from bytes that may lie in many chunks. It does not own them.
// Not thread-safe: it remembers the chunk it last read.
class ByteSource {
 public:
  explicit ByteSource(const absl::Cord& cord);
  explicit ByteSource(std::span<const std::byte> bytes);

  void Read(int64_t offset, std::span<std::byte> target);

 private:
  struct Chunk {
    int64_t begin;
    int64_t end;
    const void* data;
  };

  std::vector<Chunk> chunks_;
  size_t current_ = 0;
};

}  // namespace attnd::engine

#endif  // ATTND_SERVER_ENGINE_BYTE_SOURCE_H_
