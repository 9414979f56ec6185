#include "server/ops/common/token_tensor.h"

#include <limits>
#include <string>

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

absl::StatusOr<TokenTensor> TokenTensor::From(std::string_view name, const TensorSpec& spec,
                                              Layout layout, int64_t start, const Limits& limits) {
  ABSL_RETURN_IF_ERROR(CheckFloat(name, spec));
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
    return Invalid(name, " has shape ", ShapeText(spec.shape), " with ", tensor.heads,
                   " heads, but the limit is 1 to ", kMaxHeads);
  }
  constexpr int64_t kMaxRows = std::numeric_limits<int32_t>::max();
  if (int64_t{tensor.batches} * tensor.tokens * tensor.heads > kMaxRows) {
    return Invalid(name, " has shape ", ShapeText(spec.shape),
                   ", but the limit for tokens times heads is ", kMaxRows);
  }
  return tensor;
}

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

}  // namespace attnd::ops
