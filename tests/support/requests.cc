#include "tests/support/requests.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <random>

#include "attnd/tensor.h"

namespace attnd::testing {
namespace {

int64_t ElementCount(Shape shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

std::vector<float> NormalValues(Shape shape, uint32_t seed) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal;
  std::vector<float> values(ElementCount(shape));
  for (float& value : values) value = normal(random);
  return values;
}

std::vector<int64_t> ShapeOf(const RequestSpec& spec, const std::vector<int32_t>& lens, bool shared,
                             int64_t heads, int64_t size) {
  if (spec.layout == v1::LAYOUT_PACKED) {
    return {std::accumulate(lens.begin(), lens.end(), spec.spare_rows), heads, size};
  }
  const int64_t batch = shared ? 1 : std::ssize(lens);
  const int64_t length = spec.spare_rows + (lens.empty() ? 0 : std::ranges::max(lens));
  if (spec.layout == v1::LAYOUT_BHLD) return {batch, heads, length, size};
  return {batch, length, heads, size};
}

}  // namespace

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
  std::mt19937 random(seed);
  return MaskWhere(dtype, shape, [&](int64_t) { return random() % 4 == 0; }, seed);
}

std::vector<float> Floats(const v1::Tensor& tensor) { return TensorToFloats(tensor).value(); }

Axes::Axes(const v1::Tensor& tensor, v1::Layout layout)
    : heads_first(layout == v1::LAYOUT_BHLD),
      batch(layout == v1::LAYOUT_PACKED ? 1 : tensor.shape(0)),
      length(tensor.shape(tensor.shape_size() - (heads_first ? 2 : 3))),
      heads(tensor.shape(tensor.shape_size() - (heads_first ? 3 : 2))),
      size(tensor.shape(tensor.shape_size() - 1)) {}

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
