#include "server/ops/common/token_tensor.h"

#include <algorithm>
#include <limits>

#include "absl/status/status_macros.h"
#include "server/base/errors.h"

namespace attnd::ops {
namespace {

absl::Status CheckRank(std::string_view name, const TensorSpec& spec, Layout layout) {
  const size_t rank = spec.shape.size();
  if (rank == (layout == Layout::kPacked ? 3 : 4)) return absl::OkStatus();
  const std::string found =
      absl::StrCat(name, " has shape ", ShapeText(spec.shape), " of rank ", rank, ", but layout ");
  if (layout == Layout::kPacked) {
    return Invalid(found, "packed needs rank 3, [tokens, heads, size]",
                   rank == 4 ? "; a padded batch must give its layout, bhld or blhd" : "");
  }
  return Invalid(found,
                 layout == Layout::kBhld ? "bhld needs rank 4, [batch, heads, length, size]"
                                         : "blhd needs rank 4, [batch, length, heads, size]",
                 rank == 3 ? "; is the batch packed?" : "");
}

}  // namespace

TensorSpec TokenTensor::spec() const {
  if (layout == Layout::kPacked) return {dtype, {tokens, heads, size}};
  if (layout == Layout::kBhld) return {dtype, {batches, heads, tokens, size}};
  return {dtype, {batches, tokens, heads, size}};
}

TensorSpec TokenTensor::spec_without_size() const {
  TensorSpec without = spec();
  without.shape.pop_back();
  return without;
}

int64_t TokenTensor::Offset(int64_t batch, int64_t token, int64_t head) const {
  const int64_t row = layout == Layout::kBhld ? (batch * heads + head) * tokens + token
                                              : (batch * tokens + token) * heads + head;
  return start + row * head_bytes();
}

StridedCopy TokenTensor::Rows(const TokenRange& range, int32_t buffer, int64_t pitch) const {
  const int64_t bytes = head_bytes();
  return {.runs = int64_t{range.count} * heads,
          .run_bytes = bytes,
          .pitch = pitch,
          .buffer = buffer,
          .group_size = heads,
          .host_offset = Offset(range.batch, range.first, 0),
          .group_stride = layout == Layout::kBhld ? bytes : heads * bytes,
          .run_stride = layout == Layout::kBhld ? tokens * bytes : bytes};
}

void TokenTensor::ReadHead(ByteSource& payload, const TokenRange& range, int32_t head,
                           int64_t pitch, std::vector<std::byte>& rows) const {
  rows.resize(range.count * pitch);
  for (int64_t token = 0; token < range.count; ++token) {
    payload.Read(Offset(range.batch, range.first + token, head),
                 std::span(rows).subspan(token * pitch, head_bytes()));
  }
}

std::string Shaped(std::string_view name, const TokenTensor& tensor) {
  return absl::StrCat(name, " has shape ", ShapeText(tensor.spec().shape));
}

absl::StatusOr<TokenTensor> CheckHeads(std::string_view name, const TensorSpec& spec, Layout layout,
                                       int32_t max_size, const Limits& limits, int64_t start) {
  ABSL_RETURN_IF_ERROR(CheckRank(name, spec, layout));
  ABSL_RETURN_IF_ERROR(CheckedBytes(name, spec, limits).status());
  const auto from_right = [&](size_t axis) {
    return static_cast<int32_t>(spec.shape[spec.shape.size() - axis]);
  };
  const TokenTensor tensor{.layout = layout,
                           .dtype = spec.dtype,
                           .batches = layout == Layout::kPacked ? 1 : from_right(4),
                           .tokens = from_right(layout == Layout::kBhld ? 2 : 3),
                           .heads = from_right(layout == Layout::kBhld ? 3 : 2),
                           .size = from_right(1),
                           .start = start};
  if (tensor.heads < 1 || tensor.heads > kMaxHeads) {
    return Invalid(Shaped(name, tensor), " with ", tensor.heads, " heads, but the limit is 1 to ",
                   kMaxHeads);
  }
  constexpr int64_t kMaxRows = std::numeric_limits<int32_t>::max();
  if (int64_t{tensor.batches} * tensor.tokens * tensor.heads > kMaxRows) {
    return Invalid(Shaped(name, tensor), ", but the limit for tokens times heads is ", kMaxRows);
  }
  if (tensor.size < 1 || tensor.size > max_size) {
    return Invalid(Shaped(name, tensor), " with head size ", tensor.size,
                   ", but the limit is 1 to ", max_size);
  }
  return tensor;
}

absl::StatusOr<TokenTensor> AddHeads(std::string_view name, const TensorSpec& spec, Layout layout,
                                     int32_t max_size, const Limits& limits,
                                     std::vector<PayloadPart>& inputs) {
  ABSL_RETURN_IF_ERROR(CheckFloat(name, spec));
  ABSL_ASSIGN_OR_RETURN(const TokenTensor tensor,
                        CheckHeads(name, spec, layout, max_size, limits, TotalBytes(inputs)));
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

absl::Status CheckValueSize(int32_t value_size, int32_t key_size, bool has_v) {
  if (has_v)
    return Invalid(
        "v and value_size are both set, but value_size says that the values are part of k");
  if (value_size >= 1 && value_size <= key_size) return absl::OkStatus();
  return Invalid("value_size is ", value_size, ", but must be 1 to the keys' size, ", key_size);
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

}  // namespace attnd::ops
