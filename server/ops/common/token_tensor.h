#ifndef ATTND_SERVER_OPS_COMMON_TOKEN_TENSOR_H_
#define ATTND_SERVER_OPS_COMMON_TOKEN_TENSOR_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "server/base/limits.h"
#include "server/device/byte_source.h"
#include "server/device/strided_copy.h"
#include "server/ops/common/tensor.h"

namespace attnd::ops {

enum class Layout : uint8_t { kPacked, kBhld, kBlhd };

// Kernels index a token's heads in 32 bits.
inline constexpr int64_t kMaxHeads = int64_t{1} << 16;

// One sequence's rows in a TokenTensor.
struct TokenRange {
  int64_t batch = 0;
  int64_t first = 0;
  int32_t count = 0;
};

// A tensor of tokens and heads in a payload, seen the same way whatever its layout.
struct TokenTensor {
  Layout layout = Layout::kPacked;
  DType dtype = DType::kFloat32;
  // A packed tensor is one batch entry.
  int32_t batches = 1;
  int32_t tokens = 0;
  int32_t heads = 1;
  int32_t size = 1;
  // Where it begins in the payload.
  int64_t start = 0;

  TensorSpec spec() const;
  // For one value a head, which callers see without a last axis.
  TensorSpec spec_without_size() const;
  int64_t head_bytes() const { return ByteCount(dtype, size); }
  int64_t device_pitch() const { return ByteCount(dtype, HeadPitch(dtype, size)); }
  int64_t bytes() const { return int64_t{batches} * tokens * heads * head_bytes(); }
  int64_t end() const { return start + bytes(); }

  // Where one head of one token is in the payload.
  int64_t Offset(int64_t batch, int64_t token, int64_t head) const;

  // Pairs `range` in host buffer `buffer` with [tokens, heads, pitch bytes].
  StridedCopy Rows(const TokenRange& range, int32_t buffer, int64_t pitch) const;

  // Copies one head of `range` into `rows`, as [tokens, pitch bytes].
  void ReadHead(ByteSource& payload, const TokenRange& range, int32_t head, int64_t pitch,
                std::vector<std::byte>& rows) const;
};

// Such as "q has shape [14, 8, 64]".
std::string Shaped(std::string_view name, const TokenTensor& tensor);

// Checks a tensor of any dtype, which begins at `start`.
absl::StatusOr<TokenTensor> CheckHeads(std::string_view name, const TensorSpec& spec, Layout layout,
                                       int32_t max_size, const Limits& limits, int64_t start);

// Checks q, k or v and appends it to `inputs`, whose first sets the dtype.
absl::StatusOr<TokenTensor> AddHeads(std::string_view name, const TensorSpec& spec, Layout layout,
                                     int32_t max_size, const Limits& limits,
                                     std::vector<PayloadPart>& inputs);

absl::Status CheckValuesMatchKeys(const TokenTensor& k, const TokenTensor& v);

// For values that are the first elements of keys of `key_size`.
absl::Status CheckValueSize(int32_t value_size, int32_t key_size, bool has_v);

// `lengths`, if any, are one for each sequence and fit in `tensor`.
absl::Status CheckLengths(std::string_view name, std::span<const int32_t> lengths,
                          int64_t sequences, std::string_view tensor_name,
                          const TokenTensor& tensor);

// The sequences that q and its `lengths` describe. Checks those lengths.
absl::StatusOr<int32_t> CountSequences(std::string_view name, std::span<const int32_t> lengths,
                                       const TokenTensor& q, const Limits& limits);

}  // namespace attnd::ops

#endif  // ATTND_SERVER_OPS_COMMON_TOKEN_TENSOR_H_
