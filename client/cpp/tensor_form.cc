#include "client/cpp/tensor_form.h"

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"

namespace attnd::client_internal {

std::string DescribeForm(int dtype, absl::Span<const int64_t> shape) {
  const std::string name =
      absl::AsciiStrToLower(absl::StripPrefix(v1::DType_Name(dtype), "DTYPE_"));
  return absl::StrCat("shape [", absl::StrJoin(shape, ", "), "] in ",
                      name.empty() ? absl::StrCat("dtype ", dtype) : name);
}

absl::StatusOr<int64_t> BytesNeeded(std::string_view name, int dtype,
                                    absl::Span<const int64_t> shape) {
  const auto refuse = [&](std::string_view reason) {
    return absl::InvalidArgumentError(
        absl::StrCat(name, " has ", DescribeForm(dtype, shape), ", but ", reason));
  };
  if (dtype == v1::DTYPE_UNSPECIFIED || !v1::DType_IsValid(dtype)) {
    return refuse("the dtype must be float32, float16, bfloat16 or bool");
  }
  int64_t bytes = dtype == v1::DTYPE_BOOL || dtype == v1::DTYPE_CODES ? 1 : FloatBytes(dtype);
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    int64_t size = shape[axis];
    if (size < 0) return refuse("no size may be negative");
    if (dtype == v1::DTYPE_BOOL && axis + 1 == shape.size()) size = size / 8 + (size % 8 != 0);
    if (__builtin_mul_overflow(bytes, size, &bytes)) return refuse("its size overflows 64 bits");
  }
  return bytes;
}

absl::Status CheckByteCount(std::string_view name, const v1::Tensor& tensor) {
  const absl::StatusOr<int64_t> bytes = BytesNeeded(name, tensor.dtype(), tensor.shape());
  if (!bytes.ok()) return bytes.status();
  if (tensor.data().size() == static_cast<size_t>(*bytes)) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat(name, " has ", tensor.data().size(), " bytes, but ",
                   DescribeForm(tensor.dtype(), tensor.shape()), " needs ", *bytes));
}

}  // namespace attnd::client_internal
