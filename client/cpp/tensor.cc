#include "attnd/tensor.h"

#include <bit>
#include <cmath>
#include <limits>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/cpp/tensor_form.h"

namespace attnd {
namespace {

static_assert(std::endian::native == std::endian::little, "tensors travel little-endian");

std::string_view AsText(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

v1::Tensor MakeTensor(v1::DType dtype, absl::Span<const int64_t> shape, const absl::Cord& data) {
  v1::Tensor tensor;
  tensor.set_dtype(dtype);
  tensor.mutable_shape()->Assign(shape.begin(), shape.end());
  tensor.set_data(data);
  return tensor;
}

uint16_t Narrow(v1::DType dtype, float value) {
  if (dtype == v1::DTYPE_FLOAT16) return std::bit_cast<uint16_t>(static_cast<_Float16>(value));
  // Rounding would carry some NaNs over into infinity or zero.
  if (std::isnan(value)) return 0x7fc0;
  const auto bits = std::bit_cast<uint32_t>(value);
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

float Widen(v1::DType dtype, uint16_t bits) {
  if (dtype == v1::DTYPE_FLOAT16) return static_cast<float>(std::bit_cast<_Float16>(bits));
  return std::bit_cast<float>(uint32_t{bits} << 16);
}

template <typename T>
std::vector<T> Elements(const absl::Cord& data) {
  std::vector<T> elements(data.size() / sizeof(T));
  char* next = reinterpret_cast<char*>(elements.data());
  for (const std::string_view piece : data.Chunks()) next += piece.copy(next, piece.size());
  return elements;
}

}  // namespace

v1::Tensor TensorFromFloats(v1::DType dtype, absl::Span<const int64_t> shape,
                            absl::Span<const float> values) {
  if (dtype != v1::DTYPE_FLOAT16 && dtype != v1::DTYPE_BFLOAT16) {
    return CopyTensor(dtype, shape, std::as_bytes(std::span(values)));
  }
  const auto narrow = std::make_shared<std::vector<uint16_t>>(values.size());
  for (size_t i = 0; i < values.size(); ++i) (*narrow)[i] = Narrow(dtype, values[i]);
  return BorrowTensor(dtype, shape, std::as_bytes(std::span(*narrow)), narrow);
}

v1::Tensor CopyTensor(v1::DType dtype, absl::Span<const int64_t> shape,
                      std::span<const std::byte> bytes) {
  // A Cord adopts a string whole, but would cut a view into pieces of 4 KB.
  return MakeTensor(dtype, shape, absl::Cord(std::string(AsText(bytes))));
}

v1::Tensor BorrowTensor(v1::DType dtype, absl::Span<const int64_t> shape,
                        std::span<const std::byte> bytes, std::shared_ptr<const void> owner) {
  return MakeTensor(dtype, shape,
                    absl::MakeCordFromExternal(AsText(bytes), [owner = std::move(owner)] {}));
}

absl::StatusOr<v1::Tensor> PackBoolMask(absl::Span<const int64_t> shape,
                                        absl::Span<const uint8_t> visible) {
  size_t count = 1;
  bool valid = true;
  for (const int64_t size : shape) {
    valid = valid && size >= 0 && !__builtin_mul_overflow(count, size, &count);
  }
  if (!valid || count != visible.size()) {
    return absl::InvalidArgumentError(absl::StrCat("a mask of ", visible.size(),
                                                   " elements cannot have shape [",
                                                   absl::StrJoin(shape, ", "), "]"));
  }
  const size_t columns = shape.empty() ? 1 : shape.back();
  const size_t rows = count == 0 ? 0 : count / columns;
  const size_t row_bytes = (columns + 7) / 8;
  std::string bits(rows * row_bytes, '\0');
  for (size_t row = 0; row < rows; ++row) {
    for (size_t column = 0; column < columns; ++column) {
      char& byte = bits[row * row_bytes + column / 8];
      byte = static_cast<char>(byte | (visible[row * columns + column] != 0) << column % 8);
    }
  }
  return MakeTensor(v1::DTYPE_BOOL, shape, absl::Cord(std::move(bits)));
}

absl::StatusOr<v1::MaskList> PackMaskList(absl::Span<const v1::Tensor> masks,
                                          absl::Span<const int32_t> indices) {
  v1::MaskList list;
  list.mutable_indices()->Assign(indices.begin(), indices.end());
  absl::Cord data;
  for (const v1::Tensor& mask : masks) {
    const std::string name = absl::StrCat("masks[", list.dtypes_size(), "]");
    const auto refuse = [&](std::string_view reason) {
      return absl::InvalidArgumentError(
          absl::StrCat(name, " has shape [", absl::StrJoin(mask.shape(), ", "), "], but ", reason));
    };
    if (mask.shape_size() > 3) return refuse("must broadcast to [heads, queries, keys]");
    ABSL_RETURN_IF_ERROR(client_internal::CheckByteCount(name, mask));
    for (int axis = mask.shape_size(); axis < 3; ++axis) list.add_shapes(1);
    for (const int64_t size : mask.shape()) {
      if (size > std::numeric_limits<int32_t>::max()) return refuse("sizes must fit in 32 bits");
      list.add_shapes(static_cast<int32_t>(size));
    }
    list.add_dtypes(mask.dtype());
    data.Append(mask.data());
  }
  list.set_data(data);
  return list;
}

absl::StatusOr<std::vector<float>> TensorToFloats(const v1::Tensor& tensor) {
  ABSL_RETURN_IF_ERROR(client_internal::CheckByteCount("the tensor", tensor));
  if (tensor.dtype() == v1::DTYPE_BOOL || tensor.dtype() == v1::DTYPE_CODES) {
    return absl::InvalidArgumentError("the tensor is bool or codes, but must have a float dtype");
  }
  if (tensor.dtype() == v1::DTYPE_FLOAT32) return Elements<float>(tensor.data());
  const std::vector<uint16_t> narrow = Elements<uint16_t>(tensor.data());
  std::vector<float> values(narrow.size());
  for (size_t i = 0; i < narrow.size(); ++i) values[i] = Widen(tensor.dtype(), narrow[i]);
  return values;
}

}  // namespace attnd
