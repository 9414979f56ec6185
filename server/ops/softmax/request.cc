#include "server/ops/softmax/request.h"

#include <iterator>
#include <utility>

#include "absl/status/status_macros.h"
#include "kernels/problem.h"
#include "server/base/errors.h"

namespace attnd::ops {
namespace {

absl::Status AddX(const TensorSpec& x, const Limits& limits, ValidSoftmax& softmax) {
  ABSL_RETURN_IF_ERROR(CheckFloat("x", x));
  const int64_t rank = std::ssize(x.shape);
  if (rank < 1 || rank > 4) {
    return Invalid("x has shape ", ShapeText(x.shape), " of rank ", rank,
                   ", but needs rank 1 to 4");
  }
  ABSL_ASSIGN_OR_RETURN(const int64_t bytes, CheckedBytes("x", x, limits));
  const int32_t axis = softmax.options.axis;
  if (axis < -rank || axis >= rank) {
    return Invalid("axis is ", axis, ", but x has shape ", ShapeText(x.shape), ", whose axes are ",
                   -rank, " to ", rank - 1);
  }
  const auto extent = [axes = FourAxes(x.shape)](int i) { return static_cast<int32_t>(axes[i]); };
  softmax.dtype = x.dtype;
  softmax.shape = {extent(0), extent(1), extent(2), extent(3)};
  softmax.axis = static_cast<SoftmaxAxis>(4 + (axis < 0 ? axis : axis - rank));
  softmax.inputs.push_back({"x", x, bytes});
  softmax.outputs.push_back({"out", x, bytes});
  return absl::OkStatus();
}

}  // namespace

SoftmaxProblem ValidSoftmax::ForKernel() const {
  // A mask at a null address would be no mask.
  alignas(kRowAlignment) static constexpr std::byte kStandIn{};
  return {.dtype = dtype,
          .axis = axis,
          .shape = shape,
          .scale = options.scale.value_or(1),
          .max_bias = options.max_bias,
          .x_strides = DenseStrides(shape),
          .out_strides = DenseStrides(shape),
          .sinks = options.sinks.empty() ? nullptr : options.sinks.data(),
          .mask = mask ? mask->OnDevice(&kStandIn, mask->row_bytes()) : Mask()};
}

absl::StatusOr<ValidSoftmax> ValidateSoftmax(SoftmaxHeader header, const Limits& limits) {
  ValidSoftmax softmax{.options = std::move(header.options)};
  const SoftmaxOptions& options = softmax.options;
  ABSL_RETURN_IF_ERROR(AddX(header.x, limits, softmax));
  ABSL_RETURN_IF_ERROR(CheckScale(options.scale, "1"));
  ABSL_RETURN_IF_ERROR(CheckSwitch("max_bias", options.max_bias));
  ABSL_RETURN_IF_ERROR(
      CheckPerHead("sinks", options.sinks, "x", softmax.shape.head, /*may_be_off=*/true));
  if (header.mask) {
    ABSL_ASSIGN_OR_RETURN(softmax.mask,
                          MaskTensor::From("mask", *header.mask, softmax.bytes(), limits));
    ABSL_RETURN_IF_ERROR(softmax.mask->CheckBroadcast("mask", header.x.shape));
    softmax.inputs.push_back({"mask", header.mask, softmax.mask->bytes()});
  }
  ABSL_RETURN_IF_ERROR(CheckSoftmax(softmax.ForKernel()));
  return softmax;
}

}  // namespace attnd::ops
