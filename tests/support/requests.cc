#include "tests/support/requests.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <utility>

#include "attnd/tensor.h"
#include "tests/support/dice.h"

namespace attnd::testing {
namespace {

std::vector<float> NormalValues(Shape shape, uint32_t seed) {
  Dice dice(seed);
  std::vector<float> values(ElementCount(shape));
  for (float& value : values) value = dice.Normal();
  return values;
}

template <typename Spec>
std::vector<int64_t> ShapeOf(const Spec& spec, const std::vector<int32_t>& lens, bool shared,
                             int64_t heads, int64_t size) {
  if (spec.layout == v1::LAYOUT_PACKED) {
    return {std::accumulate(lens.begin(), lens.end(), spec.spare_rows), heads, size};
  }
  const int64_t batch = shared ? 1 : std::ssize(lens);
  const int64_t length = spec.spare_rows + (lens.empty() ? 0 : std::ranges::max(lens));
  if (spec.layout == v1::LAYOUT_BHLD) return {batch, heads, length, size};
  return {batch, length, heads, size};
}

v1::Tensor UniformTensor(v1::DType dtype, Shape shape, float low, float high, uint32_t seed) {
  Dice dice(seed);
  std::vector<float> values(ElementCount(shape));
  for (float& value : values) value = low + (high - low) * dice.Uniform();
  return TensorFromFloats(dtype, shape, values);
}

v1::Tensor UnitHeads(v1::DType dtype, Shape shape, uint32_t seed) {
  std::vector<float> values = NormalValues(shape, seed);
  for (auto head = values.begin(); head != values.end(); head += shape.back()) {
    const float length = std::sqrt(std::inner_product(head, head + shape.back(), head, 0.0F));
    std::for_each_n(head, shape.back(), [&](float& value) { value /= length; });
  }
  return TensorFromFloats(dtype, shape, values);
}

}  // namespace

DType KernelDType(int dtype) {
  if (dtype == v1::DTYPE_FLOAT32) return DType::kFloat32;
  if (dtype == v1::DTYPE_FLOAT16) return DType::kFloat16;
  return dtype == v1::DTYPE_BFLOAT16 ? DType::kBFloat16 : DType::kBool;
}

int64_t ElementCount(Shape shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

v1::Tensor NormalTensor(v1::DType dtype, Shape shape, uint32_t seed) {
  return TensorFromFloats(dtype, shape, NormalValues(shape, seed));
}

Request NormalRequest(const RequestSpec& spec) {
  const auto kv_shape = [&](int64_t size) {
    return ShapeOf(spec, spec.kv_lens, spec.shared_kv, spec.kv_heads, size);
  };
  Request request;
  *request.mutable_q() = NormalTensor(
      spec.dtype, ShapeOf(spec, spec.q_lens, false, spec.heads, spec.key_size), 3 * spec.seed);
  *request.mutable_k() = NormalTensor(spec.dtype, kv_shape(spec.key_size), 3 * spec.seed + 1);
  *request.mutable_v() = NormalTensor(spec.dtype, kv_shape(spec.value_size), 3 * spec.seed + 2);
  request.set_layout(spec.layout);
  Assign(request.mutable_q_lens(), spec.q_lens);
  Assign(request.mutable_kv_lens(), spec.kv_lens);
  request.set_return_lse(true);
  return request;
}

Request FlatRequest(v1::DType dtype, int32_t q_len, int32_t kv_len, int64_t heads) {
  std::vector<float> ramp(kv_len);
  std::iota(ramp.begin(), ramp.end(), 0.0f);
  Request request;
  *request.mutable_q() =
      TensorFromFloats(dtype, {q_len, heads, 1}, std::vector<float>(q_len * heads));
  *request.mutable_k() = NormalTensor(dtype, {kv_len, 1, 1}, 1);
  *request.mutable_v() = TensorFromFloats(dtype, {kv_len, 1, 1}, ramp);
  request.set_return_lse(true);
  return request;
}

v1::SoftmaxRequest NormalSoftmax(v1::DType dtype, Shape shape, uint32_t seed) {
  v1::SoftmaxRequest request;
  *request.mutable_x() = NormalTensor(dtype, shape, seed);
  return request;
}

v1::GatedDeltaRequest NormalGatedDelta(const GatedDeltaSpec& spec) {
  const int64_t state_heads = std::max(spec.k_heads, spec.v_heads);
  const auto shape = [&](int64_t heads, int64_t size) {
    return ShapeOf(spec, spec.lens, /*shared=*/false, heads, size);
  };
  const auto gate_shape = [&](bool shared, bool per_channel) {
    std::vector<int64_t> axes = shape(shared ? 1 : state_heads, spec.key_size);
    if (!per_channel) axes.pop_back();
    return axes;
  };
  uint32_t seed = 6 * spec.seed;
  v1::GatedDeltaRequest request;
  *request.mutable_q() = NormalTensor(spec.dtype, shape(spec.q_heads, spec.key_size), seed++);
  *request.mutable_k() = UnitHeads(spec.dtype, shape(spec.k_heads, spec.key_size), seed++);
  *request.mutable_v() = NormalTensor(spec.dtype, shape(spec.v_heads, spec.value_size), seed++);
  *request.mutable_g() = UniformTensor(spec.g_dtype, gate_shape(spec.shared_g, spec.g_per_channel),
                                       spec.least_g, 0, seed++);
  *request.mutable_beta() = UniformTensor(spec.beta_dtype, gate_shape(spec.shared_beta, false), 0,
                                          spec.most_beta, seed++);
  *request.mutable_initial_state() =
      NormalTensor(v1::DTYPE_FLOAT32,
                   {std::ssize(spec.lens), state_heads, spec.key_size, spec.value_size}, seed);
  request.set_layout(spec.layout);
  Assign(request.mutable_lens(), spec.lens);
  return request;
}

v1::Tensor MaskWhere(v1::DType dtype, Shape shape, absl::FunctionRef<bool(int64_t)> hidden,
                     uint32_t seed) {
  if (dtype == v1::DTYPE_BOOL) {
    std::vector<uint8_t> visible(ElementCount(shape));
    for (int64_t i = 0; i < std::ssize(visible); ++i) visible[i] = hidden(i) ? 0 : 1;
    return PackBoolMask(shape, visible).value();
  }
  std::vector<float> values = NormalValues(shape, ~seed);
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    if (hidden(i)) values[i] = -kInf;
  }
  return TensorFromFloats(dtype, shape, values);
}

v1::Tensor RandomMask(v1::DType dtype, Shape shape, uint32_t seed) {
  Dice dice(seed);
  return MaskWhere(dtype, shape, [&](int64_t) { return dice.OneIn(4); }, seed);
}

std::vector<float> Floats(const v1::Tensor& tensor) { return TensorToFloats(tensor).value(); }

Axes::Axes(const v1::Tensor& tensor, v1::Layout layout) : heads_first(layout == v1::LAYOUT_BHLD) {
  int axis = 0;
  batch = layout == v1::LAYOUT_PACKED ? 1 : tensor.shape(axis++);
  length = tensor.shape(axis++);
  heads = tensor.shape(axis++);
  if (heads_first) std::swap(length, heads);
  size = axis < tensor.shape_size() ? tensor.shape(axis) : 1;
}

int64_t Axes::HeadIndex(int64_t row, int64_t head) const {
  return heads_first ? (row / length * heads + head) * length + row % length : row * heads + head;
}

void FillTokens(v1::Tensor& tensor, v1::Layout layout, float value,
                absl::FunctionRef<bool(int64_t, int64_t)> chosen) {
  const Axes axes(tensor, layout);
  std::vector<float> values = Floats(tensor);
  for (int64_t row = 0; row < axes.rows(); ++row) {
    if (!chosen(row / axes.length, row % axes.length)) continue;
    for (int64_t head = 0; head < axes.heads; ++head) {
      std::fill_n(&values[axes.HeadIndex(row, head) * axes.size], axes.size, value);
    }
  }
  tensor = TensorFromFloats(tensor.dtype(), tensor.shape(), values);
}

}  // namespace attnd::testing
