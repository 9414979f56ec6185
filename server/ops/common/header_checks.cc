#include "server/ops/common/header_checks.h"

#include <algorithm>
#include <cmath>
#include <iterator>

#include "absl/status/status_macros.h"
#include "server/base/errors.h"

namespace attnd::ops {

std::string Shaped(std::string_view name, const TokenTensor& tensor) {
  return absl::StrCat(name, " has shape ", ShapeText(tensor.spec().shape));
}

absl::StatusOr<TokenTensor> AddHeads(std::string_view name, const TensorSpec& spec, Layout layout,
                                     int32_t max_size, const Limits& limits,
                                     std::vector<PayloadPart>& inputs) {
  ABSL_ASSIGN_OR_RETURN(const TokenTensor tensor,
                        TokenTensor::From(name, spec, layout, TotalBytes(inputs), limits));
  if (tensor.size < 1 || tensor.size > max_size) {
    return Invalid(Shaped(name, tensor), " with head size ", tensor.size,
                   ", but the limit is 1 to ", max_size);
  }
  if (!inputs.empty() && tensor.dtype != inputs.front().spec->dtype) {
    return Invalid(name, " has dtype ", DTypeName(tensor.dtype), ", but must have ",
                   inputs.front().name, "'s, ", DTypeName(inputs.front().spec->dtype));
  }
  inputs.push_back({name, spec, tensor.bytes()});
  return tensor;
}

absl::Status CheckValuesMatchKeys(const TokenTensor& k, const TokenTensor& v) {
  if (v.batches == k.batches && v.tokens == k.tokens && v.heads == k.heads) return absl::OkStatus();
  return Invalid(Shaped("v", v), " and ", Shaped("k", k),
                 ", but they may differ only in the last axis");
}

absl::Status CheckLengths(std::string_view name, std::span<const int32_t> lengths,
                          int64_t sequences, std::string_view tensor_name,
                          const TokenTensor& tensor) {
  if (!lengths.empty() && std::ssize(lengths) != sequences) {
    return Invalid(name, " has ", lengths.size(), " entries, but the batch has ", sequences,
                   " sequences, going by ",
                   tensor.layout == Layout::kPacked ? "q_lens (one if unset)" : "q's batch axis");
  }
  int64_t sum = 0;
  for (size_t i = 0; i < lengths.size(); ++i) {
    if (lengths[i] < 0) {
      return Invalid(name, "[", i, "] is ", lengths[i], ", but a length cannot be negative");
    }
    if (tensor.layout != Layout::kPacked && lengths[i] > tensor.tokens) {
      return Invalid(name, "[", i, "] is ", lengths[i], ", but ", Shaped(tensor_name, tensor),
                     " with room for ", tensor.tokens, " tokens a sequence");
    }
    sum += lengths[i];
  }
  if (tensor.layout == Layout::kPacked && sum > tensor.tokens) {
    const bool cumulative = lengths.back() == tensor.tokens && std::ranges::is_sorted(lengths);
    return Invalid(name, " adds up to ", sum, ", but ", Shaped(tensor_name, tensor), " with ",
                   tensor.tokens, " tokens", cumulative ? "; are these cumulative offsets?" : "");
  }
  return absl::OkStatus();
}

absl::StatusOr<int32_t> CountSequences(std::string_view name, std::span<const int32_t> lengths,
                                       const TokenTensor& q, const Limits& limits) {
  const int64_t count =
      q.layout == Layout::kPacked ? std::max<int64_t>(1, std::ssize(lengths)) : q.batches;
  if (count > limits.sequences) {
    return Invalid("the request has ", count, " sequences, past the limit of ", limits.sequences,
                   " (--max-sequences)");
  }
  ABSL_RETURN_IF_ERROR(CheckLengths(name, lengths, count, "q", q));
  return static_cast<int32_t>(count);
}

absl::Status CheckScale(std::optional<float> scale, std::string_view default_text) {
  if (!scale || std::isfinite(*scale)) return absl::OkStatus();
  return Invalid("scale is ", *scale, ", but must be finite; leave it unset for ", default_text);
}

absl::Status CheckSwitch(std::string_view name, float value) {
  if (std::isfinite(value) && value >= 0) return absl::OkStatus();
  return Invalid(name, " is ", value, ", but must be finite and at least 0; 0 turns it off");
}

absl::Status CheckPerHead(std::string_view name, std::span<const float> values,
                          std::string_view tensor_name, int32_t heads, bool may_be_off) {
  if (!values.empty() && std::ssize(values) != heads) {
    return Invalid(name, " has ", values.size(), " entries, but needs one for each of ",
                   tensor_name, "'s ", heads, " heads");
  }
  for (size_t i = 0; i < values.size(); ++i) {
    if (std::isfinite(values[i]) || (may_be_off && values[i] < 0)) continue;
    return Invalid(name, "[", i, "] is ", values[i], ", but must be finite",
                   may_be_off ? " or -inf" : "");
  }
  return absl::OkStatus();
}

}  // namespace attnd::ops
