#include "kernels/dtype.h"

#include <array>
#include <cstddef>
#include <cstring>

#include "hwy/base.h"

namespace attnd {
namespace {

template <typename T>
T Load(const void* data, int64_t index) {
  T value{};
  hwy::CopyBytes<sizeof(T)>(static_cast<const std::byte*>(data) + index * int64_t{sizeof(T)},
                            &value);
  return value;
}

template <typename T>
void Store(void* data, int64_t index, T value) {
  std::memcpy(static_cast<std::byte*>(data) + index * int64_t{sizeof(T)}, &value, sizeof(T));
}

}  // namespace

std::string_view DTypeName(DType dtype) {
  constexpr std::array kNames = {"float32", "float16", "bfloat16", "bool", "codes"};
  return kNames[static_cast<size_t>(dtype)];
}

float LoadFloat(DType dtype, const void* data, int64_t index) {
  if (dtype == DType::kFloat32) return Load<float>(data, index);
  if (dtype == DType::kBFloat16) return hwy::F32FromBF16(Load<hwy::bfloat16_t>(data, index));
  return static_cast<float>(Load<_Float16>(data, index));
}

void StoreFloat(DType dtype, void* data, int64_t index, float value) {
  if (dtype == DType::kFloat32) {
    Store(data, index, value);
  } else if (dtype == DType::kBFloat16) {
    Store(data, index, hwy::BF16FromF32(value));
  } else {
    Store(data, index, static_cast<_Float16>(value));
  }
}

}  // namespace attnd
