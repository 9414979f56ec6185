// Checks that several operations make of their headers. Every error is an INVALID_ARGUMENT.
#ifndef ATTND_SERVER_OPS_COMMON_HEADER_CHECKS_H_
#define ATTND_SERVER_OPS_COMMON_HEADER_CHECKS_H_

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "server/base/limits.h"
#include "server/ops/common/tensor.h"
#include "server/ops/common/token_tensor.h"

namespace attnd::ops {

// Such as "q has shape [14, 8, 64]".
std::string Shaped(std::string_view name, const TokenTensor& tensor);

// Checks q, k or v and appends it to `inputs`, whose first sets the dtype.
absl::StatusOr<TokenTensor> AddHeads(std::string_view name, const TensorSpec& spec, Layout layout,
                                     int32_t max_size, const Limits& limits,
                                     std::vector<PayloadPart>& inputs);

absl::Status CheckValuesMatchKeys(const TokenTensor& k, const TokenTensor& v);

// `lengths`, if any, are one for each sequence and fit in `tensor`.
absl::Status CheckLengths(std::string_view name, std::span<const int32_t> lengths,
                          int64_t sequences, std::string_view tensor_name,
                          const TokenTensor& tensor);

// The sequences that q and its `lengths` describe. Checks those lengths.
absl::StatusOr<int32_t> CountSequences(std::string_view name, std::span<const int32_t> lengths,
                                       const TokenTensor& q, const Limits& limits);

absl::Status CheckScale(std::optional<float> scale, std::string_view default_text);

// For an option that 0 turns off.
absl::Status CheckSwitch(std::string_view name, float value);

// `values`, if any, are one for each head of a tensor, and finite or, if they may be off, -inf.
absl::Status CheckPerHead(std::string_view name, std::span<const float> values,
                          std::string_view tensor_name, int32_t heads, bool may_be_off);

}  // namespace attnd::ops

#endif  // ATTND_SERVER_OPS_COMMON_HEADER_CHECKS_H_
