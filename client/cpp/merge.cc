#include "attnd/merge.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <string>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "attnd/tensor.h"
#include "client/cpp/tensor_form.h"

namespace attnd {
namespace {

using Shape = absl::Span<const int64_t>;

constexpr float kEmpty = -std::numeric_limits<float>::infinity();

absl::Status CheckForm(const std::string& name, const v1::Tensor& tensor, v1::DType dtype,
                       Shape shape) {
  if (tensor.dtype() == dtype && Shape(tensor.shape()) == shape) {
    return client_internal::CheckByteCount(name, tensor);
  }
  return absl::InvalidArgumentError(absl::StrCat(
      name, " has ", client_internal::DescribeForm(tensor.dtype(), tensor.shape()),
      ", but to go with parts[0].out it needs ", client_internal::DescribeForm(dtype, shape)));
}

absl::Status CheckParts(absl::Span<const v1::AttentionReply> parts) {
  if (parts.empty()) return absl::InvalidArgumentError("parts is empty, but needs at least one");
  const v1::Tensor& out = parts[0].out();
  const Shape shape = out.shape();
  if (shape.empty() || out.dtype() == v1::DTYPE_BOOL) {
    return absl::InvalidArgumentError(
        absl::StrCat("parts[0].out has ", client_internal::DescribeForm(out.dtype(), shape),
                     ", but needs a float dtype and at least one axis"));
  }
  for (size_t i = 0; i < parts.size(); ++i) {
    const std::string name = absl::StrCat("parts[", i, "]");
    if (!parts[i].has_lse()) {
      return absl::InvalidArgumentError(name + " has no lse; did its request set return_lse?");
    }
    ABSL_RETURN_IF_ERROR(CheckForm(name + ".out", parts[i].out(), out.dtype(), shape));
    ABSL_RETURN_IF_ERROR(
        CheckForm(name + ".lse", parts[i].lse(), v1::DTYPE_FLOAT32, shape.first(shape.size() - 1)));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<v1::AttentionReply> Merge(absl::Span<const v1::AttentionReply> parts) {
  ABSL_RETURN_IF_ERROR(CheckParts(parts));
  std::vector<std::vector<float>> lses;
  for (const v1::AttentionReply& part : parts) {
    ABSL_ASSIGN_OR_RETURN(lses.emplace_back(), TensorToFloats(part.lse()));
    // FlashAttention marks an empty row with +inf.
    std::ranges::replace(lses.back(), -kEmpty, kEmpty);
  }

  // Weights are taken against each row's peak. Against the merged lse they would not sum to 1 where
  // that is too large to hold the logarithm of their sum.
  const size_t rows = lses[0].size();
  std::vector<double> peaks(rows, kEmpty);
  std::vector<double> sums(rows);
  std::vector<float> lse(rows);
  for (size_t row = 0; row < rows; ++row) {
    for (const std::vector<float>& part : lses)
      peaks[row] = std::max<double>(peaks[row], part[row]);
    for (const std::vector<float>& part : lses) {
      if (part[row] != kEmpty) sums[row] += std::exp(part[row] - peaks[row]);
    }
    lse[row] = static_cast<float>(peaks[row] + std::log(sums[row]));
  }

  const v1::Tensor& first = parts[0].out();
  const size_t size = *first.shape().rbegin();
  std::vector<float> out(rows * size);
  for (size_t i = 0; i < parts.size(); ++i) {
    ABSL_ASSIGN_OR_RETURN(const std::vector<float> values, TensorToFloats(parts[i].out()));
    for (size_t row = 0; row < rows; ++row) {
      if (lses[i][row] == kEmpty) continue;
      const auto weight = static_cast<float>(std::exp(lses[i][row] - peaks[row]) / sums[row]);
      for (size_t at = row * size; at < (row + 1) * size; ++at) out[at] += weight * values[at];
    }
  }

  v1::AttentionReply merged;
  *merged.mutable_out() = TensorFromFloats(first.dtype(), first.shape(), out);
  *merged.mutable_lse() = TensorFromFloats(v1::DTYPE_FLOAT32, parts[0].lse().shape(), lse);
  return merged;
}

}  // namespace attnd
