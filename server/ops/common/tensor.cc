#include "server/ops/common/tensor.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>

#include "absl/strings/str_join.h"
#include "server/base/errors.h"

namespace attnd::ops {
namespace {

// Leaves room to multiply by any head size and add up.
constexpr double kMaxElements = 0x1p46;

int64_t Product(std::span<const int64_t> axes) {
  return std::accumulate(axes.begin(), axes.end(), int64_t{1}, std::multiplies());
}

int64_t Bytes(const TensorSpec& spec) {
  const std::span shape(spec.shape);
  if (shape.empty()) return ByteCount(spec.dtype, 1);
  return Product(shape.first(shape.size() - 1)) * ByteCount(spec.dtype, shape.back());
}

std::string_view LikelyMistake(const TensorSpec& spec, int64_t bytes) {
  const int64_t elements = Product(spec.shape);
  if (bytes == 0) return "; only a Chunked call sends its data apart";
  if (spec.dtype == DType::kBool && bytes == elements) {
    return "; bool is one bit an element: was it sent as one byte each?";
  }
  if (spec.dtype == DType::kBool && bytes == ByteCount(DType::kBool, elements)) {
    return "; does each row start on a new byte?";
  }
  if (bytes == elements * 2) return "; was it sent as float16 or bfloat16?";
  if (bytes == elements * 4) return "; was it sent as float32?";
  if (bytes == elements * 8) return "; was it sent as float64?";
  return "";
}

}  // namespace

std::string ShapeText(std::span<const int64_t> shape) {
  return absl::StrCat("[", absl::StrJoin(shape, ", "), "]");
}

std::array<int64_t, 4> FourAxes(std::span<const int64_t> shape) {
  std::array<int64_t, 4> axes = {1, 1, 1, 1};
  std::ranges::copy_backward(shape, axes.end());
  return axes;
}

absl::Status CheckFloat(std::string_view name, const TensorSpec& spec) {
  if (IsFloat(spec.dtype)) return absl::OkStatus();
  return Invalid(name, " has dtype ", DTypeName(spec.dtype),
                 ", but must be float32, float16 or bfloat16");
}

absl::StatusOr<int64_t> CheckedBytes(std::string_view name, const TensorSpec& spec,
                                     const Limits& limits) {
  const auto refuse = [&](const auto&... why) {
    return Invalid(name, " has shape ", ShapeText(spec.shape), why...);
  };
  double elements = 1;
  int64_t longest = 0;
  for (const int64_t axis : spec.shape) {
    if (axis < 0) return refuse(", but no axis may be negative");
    elements *= static_cast<double>(std::max<int64_t>(axis, 1));
    longest = std::max(longest, axis);
  }
  if (elements > kMaxElements || Bytes(spec) > limits.request_bytes) {
    return refuse(", which in ", DTypeName(spec.dtype), " is too large for the limit of ",
                  limits.request_bytes, " bytes a request (--max-request-bytes)");
  }
  if (constexpr int64_t kMaxAxis = std::numeric_limits<int32_t>::max(); longest > kMaxAxis) {
    return refuse(", but the limit for an axis is ", kMaxAxis);
  }
  return Bytes(spec);
}

absl::Status CheckByteCount(const PayloadPart& part, int64_t bytes) {
  if (bytes == part.bytes) return absl::OkStatus();
  if (!part.spec) {
    return Invalid(part.name, " has ", bytes, " bytes, but its dtypes and shapes need ",
                   part.bytes);
  }
  return Invalid(part.name, " has ", bytes, " bytes, but shape ", ShapeText(part.spec->shape),
                 " in ", DTypeName(part.spec->dtype), " needs ", part.bytes,
                 LikelyMistake(*part.spec, bytes));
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
