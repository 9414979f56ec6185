#ifndef ATTND_SERVER_OPS_COMMON_MASK_TENSOR_H_
#define ATTND_SERVER_OPS_COMMON_MASK_TENSOR_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/mask.h"
#include "server/base/limits.h"
#include "server/device/strided_copy.h"
#include "server/ops/common/tensor.h"

namespace attnd::ops {

// A mask in a payload, with axes of 1 added on the left to make four.
struct MaskTensor {
  DType dtype = DType::kBool;
  // How many axes the caller gave.
  uint8_t rank = 4;
  int32_t batches = 1;
  int32_t heads = 1;
  int32_t rows = 1;
  int32_t columns = 1;
  // Where it begins in the payload.
  int64_t start = 0;

  static absl::StatusOr<MaskTensor> From(std::string_view name, const TensorSpec& spec,
                                         int64_t start, const Limits& limits);

  // Refuses a mask that does not broadcast to `scores`, [batch, heads, rows, columns] or the last
  // few of those.
  absl::Status CheckBroadcast(std::string_view name, std::span<const int64_t> scores) const;

  int64_t row_count() const { return int64_t{batches} * heads * rows; }
  int64_t row_bytes() const { return ByteCount(dtype, columns); }
  int64_t bytes() const { return row_count() * row_bytes(); }
  int64_t end() const { return start + bytes(); }

  // On a device, rows are `pitch` bytes apart: row_bytes(), or this for attention.
  int64_t aligned_pitch() const { return RoundUp(row_bytes(), kRowAlignment); }
  StridedCopy Rows(int32_t buffer, int64_t pitch) const;
  Mask OnDevice(const std::byte* data, int64_t pitch) const;
};

}  // namespace attnd::ops

#endif  // ATTND_SERVER_OPS_COMMON_MASK_TENSOR_H_
