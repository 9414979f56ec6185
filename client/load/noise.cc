#include "client/load/noise.h"

#include <algorithm>
#include <bit>
#include <string>

namespace attnd::load {
namespace {

// A buffer repeats after this many words of 4 bytes. It is prime, so rows do not repeat with it.
constexpr int64_t kPeriodWords = 131071;
constexpr int64_t kPeriodBytes = 4 * kPeriodWords;

}  // namespace

DType KernelDType(v1::DType dtype) {
  if (dtype == v1::DTYPE_BOOL) return DType::kBool;
  if (dtype == v1::DTYPE_FLOAT32) return DType::kFloat32;
  return dtype == v1::DTYPE_FLOAT16 ? DType::kFloat16 : DType::kBFloat16;
}

v1::Tensor Noise::Tensor(v1::DType dtype, absl::Span<const int64_t> shape, Values values) {
  int64_t size = ByteCount(KernelDType(dtype), shape.back());
  for (const int64_t axis : shape.first(shape.size() - 1)) size *= axis;
  v1::Tensor tensor;
  tensor.set_dtype(dtype);
  tensor.mutable_shape()->Assign(shape.begin(), shape.end());
  tensor.set_data(Bytes(dtype, size, values));
  return tensor;
}

absl::Cord Noise::Bytes(v1::DType dtype, int64_t size, Values values) {
  absl::Cord& buffer = buffers_[{dtype, values}];
  if (std::ssize(buffer) < kPeriodBytes + size) {
    // Earlier tensors keep the old buffer alive. Doubling bounds what those add up to.
    buffer = Fill(dtype, kPeriodBytes + std::bit_ceil<uint64_t>(size), values);
  }
  return buffer.Subcord(4 * (random_() % kPeriodWords), size);
}

absl::Cord Noise::Fill(v1::DType dtype, int64_t size, Values values) {
  std::string bytes(size, '\0');
  if (dtype == v1::DTYPE_BOOL) {
    std::generate_n(bytes.begin(), kPeriodBytes, [&] { return static_cast<char>(random_()); });
  } else {
    std::normal_distribution<float> normal;
    std::uniform_real_distribution<float> uniform;
    const float factor = values == Values::kLogDecay ? -0.2F : 1;
    for (int64_t i = 0; ByteCount(KernelDType(dtype), i) < kPeriodBytes; ++i) {
      StoreFloat(KernelDType(dtype), bytes.data(), i,
                 values == Values::kNormal ? normal(random_) : factor * uniform(random_));
    }
  }
  for (int64_t at = kPeriodBytes; at < size; at += kPeriodBytes) {
    std::copy_n(bytes.begin(), std::min(kPeriodBytes, size - at), bytes.begin() + at);
  }
  return absl::Cord(std::move(bytes));
}

}  // namespace attnd::load
