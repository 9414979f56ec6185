// Checks of one tensor or option from a caller. Every error is an INVALID_ARGUMENT.
#ifndef ATTND_SERVER_OPS_COMMON_TENSOR_H_
#define ATTND_SERVER_OPS_COMMON_TENSOR_H_

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "server/base/limits.h"
#include "server/base/payload.h"

namespace attnd::ops {

// Such as "[14, 8, 64]".
std::string ShapeText(std::span<const int64_t> shape);

// An accepted shape of rank 4 or less, with axes of 1 added on the left.
std::array<int64_t, 4> FourAxes(std::span<const int64_t> shape);

// Refuses bool.
absl::Status CheckFloat(std::string_view name, const TensorSpec& spec);

// The bytes of a tensor from a caller. Once it is accepted, each axis fits in 32 bits and no
// product of axes and an element size overflows 64, even if the tensor is empty.
absl::StatusOr<int64_t> CheckedBytes(std::string_view name, const TensorSpec& spec,
                                     const Limits& limits);

// Refuses a part that came with the wrong number of bytes, naming the likely mistake.
absl::Status CheckByteCount(const PayloadPart& part, int64_t bytes);

absl::Status CheckScale(std::optional<float> scale, std::string_view default_text);

// For an option that 0 turns off.
absl::Status CheckSwitch(std::string_view name, float value);

// `values`, if any, are one for each head of a tensor, and finite or, if they may be off, -inf.
absl::Status CheckPerHead(std::string_view name, std::span<const float> values,
                          std::string_view tensor_name, int32_t heads, bool may_be_off);

}  // namespace attnd::ops

#endif  // ATTND_SERVER_OPS_COMMON_TENSOR_H_
