// Describes a transfer once, so that it can be carried out in whatever pieces a device asks for.
#ifndef ATTND_SERVER_DEVICE_STRIDED_COPY_H_
#define ATTND_SERVER_DEVICE_STRIDED_COPY_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "server/device/byte_source.h"

namespace attnd {

// Runs of bytes that are evenly spaced in the transfer and strided in one host buffer. Run i is at
//   transfer: offset + i * pitch
//   host:     host_offset + i / group_size * group_stride + i % group_size * run_stride
// For a tensor a run is one head and a group is one token.
struct StridedCopy {
  int64_t offset = 0;
  int64_t runs = 1;
  int64_t run_bytes = 0;
  // At least run_bytes. Packing fills the difference with zeros.
  int64_t pitch = 0;

  int32_t buffer = 0;
  int32_t group_size = 1;
  int64_t host_offset = 0;
  int64_t group_stride = 0;
  int64_t run_stride = 0;

  static StridedCopy Contiguous(int32_t buffer, int64_t host_offset, int64_t bytes) {
    return {.run_bytes = bytes, .pitch = bytes, .buffer = buffer, .host_offset = host_offset};
  }

  int64_t end() const { return offset + runs * pitch; }
};

class StridedCopyList {
 public:
  // Copies come in the order of their offsets, and do not overlap. One that continues the last is
  // joined to it, so contiguous data costs one memcpy however many sequences it holds.
  void Add(StridedCopy copy);

  // Writes the bytes of `piece`, which starts at `offset` in the transfer, that copies cover.
  void Pack(std::span<const ByteSource> buffers, int64_t offset, std::span<std::byte> piece,
            Reader reader = Reader::kHost) const;
  // The reverse.
  void Unpack(int64_t offset, std::span<const std::byte> piece,
              std::span<const std::span<std::byte>> buffers) const;

  // Those of at least `bytes` that are one run with no padding.
  std::vector<StridedCopy> ContiguousRuns(int64_t bytes) const;

  size_t size() const { return copies_.size(); }

 private:
  // A step's fit.
  absl::InlinedVector<StridedCopy, 6> copies_;
};

}  // namespace attnd

#endif  // ATTND_SERVER_DEVICE_STRIDED_COPY_H_
