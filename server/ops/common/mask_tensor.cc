#include "server/ops/common/mask_tensor.h"

#include <array>

#include "absl/status/status_macros.h"
#include "server/base/errors.h"

namespace attnd::ops {
namespace {

bool OneOrFull(int64_t axis, int64_t full) { return axis == 1 || axis == full; }
bool Divides(int64_t axis, int64_t full) { return axis == 0 ? full == 0 : full % axis == 0; }

}  // namespace

absl::StatusOr<MaskTensor> MaskTensor::From(std::string_view name, const TensorSpec& spec,
                                            int64_t start, const Limits& limits) {
  if (spec.shape.size() > 4) {
    return Invalid(name, " has shape ", ShapeText(spec.shape), " of rank ", spec.shape.size(),
                   ", but a mask has at most 4 axes");
  }
  ABSL_RETURN_IF_ERROR(CheckedBytes(name, spec, limits).status());
  const std::array<int64_t, 4> axes = FourAxes(spec.shape);
  return MaskTensor{.dtype = spec.dtype,
                    .rank = static_cast<uint8_t>(spec.shape.size()),
                    .batches = static_cast<int32_t>(axes[0]),
                    .heads = static_cast<int32_t>(axes[1]),
                    .rows = static_cast<int32_t>(axes[2]),
                    .columns = static_cast<int32_t>(axes[3]),
                    .start = start};
}

absl::Status MaskTensor::CheckBroadcast(std::string_view name,
                                        std::span<const int64_t> scores) const {
  const auto refuse = [&](const auto&... why) {
    const std::array<int64_t, 4> axes = {batches, heads, rows, columns};
    return Invalid(name, " has shape ", ShapeText(std::span(axes).last(rank)),
                   ", which does not broadcast to ", ShapeText(scores), ": ", why...);
  };
  const auto [all_batches, all_heads, all_rows, all_columns] = FourAxes(scores);
  if (rank > scores.size()) return refuse("it has too many axes");
  if (!OneOrFull(rows, all_rows) || !OneOrFull(columns, all_columns)) {
    std::string_view hint;
    if (OneOrFull(rows, all_columns) && OneOrFull(columns, all_rows)) {
      hint = "; is it transposed?";
    } else if (rank == 2 && rows == all_batches && columns == all_columns) {
      hint = "; a padding mask of [batch, keys] must be [batch, 1, 1, keys]";
    }
    return refuse("its last two axes must each be 1 or full", hint);
  }
  if (!Divides(heads, all_heads)) {
    return refuse("its ", heads, " heads do not divide ", all_heads,
                  rank == 3 && heads == all_batches
                      ? "; a mask of [batch, queries, keys] must be [batch, 1, queries, keys]"
                      : "");
  }
  if (!Divides(batches, all_batches)) {
    return refuse("its batch size of ", batches, " does not divide ", all_batches);
  }
  return absl::OkStatus();
}

StridedCopy MaskTensor::Rows(int32_t buffer, int64_t pitch) const {
  return {.runs = row_count(),
          .run_bytes = row_bytes(),
          .pitch = pitch,
          .buffer = buffer,
          .host_offset = start,
          .group_stride = row_bytes()};
}

Mask MaskTensor::OnDevice(const std::byte* data, int64_t pitch) const {
  if (bytes() == 0) return {};
  const int64_t row_elements = pitch * 8 / BitsPerElement(dtype);
  return {.data = data,
          .dtype = dtype,
          .batches = batches,
          .heads = heads,
          .batch_stride = row_elements * rows * heads,
          .head_stride = row_elements * rows,
          .row_stride = rows == 1 ? 0 : row_elements,
          .column_stride = columns == 1 ? 0 : 1};
}

}  // namespace attnd::ops
