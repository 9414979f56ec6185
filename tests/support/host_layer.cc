#include "tests/support/host_layer.h"

#include <algorithm>
#include <numeric>
#include <string>
#include <utility>

#include "kernels/integer_math.h"

namespace attnd::testing {
namespace {

int64_t HeadBytes(const v1::Tensor& tensor) {
  return ByteCount(KernelDType(tensor.dtype()), *tensor.shape().rbegin());
}

// One sequence's valid rows of the step's k or v, packed.
v1::Tensor SequenceOf(const Request& step, const v1::Tensor& tensor, int sequence) {
  const Axes axes(tensor, step.layout());
  const auto& lens = step.kv_lens().empty() ? step.q_lens() : step.kv_lens();
  const int64_t count = lens.empty() ? axes.length : lens[sequence];
  if (step.layout() == v1::LAYOUT_PACKED) {
    return Rows(tensor, std::accumulate(lens.begin(), lens.begin() + sequence, 0), count);
  }
  const std::string source(tensor.data());
  const int64_t first = sequence % axes.batch * axes.length;
  std::string data;
  for (int64_t i = 0; i < count * axes.heads; ++i) {
    data.append(source, axes.HeadIndex(first + i / axes.heads, i % axes.heads) * HeadBytes(tensor),
                HeadBytes(tensor));
  }
  v1::Tensor rows = tensor;
  Assign(rows.mutable_shape(), {count, axes.heads, axes.size});
  rows.set_data(data);
  return rows;
}

v1::Tensor Batch(const std::vector<const HostLayer*>& layers, v1::Tensor HostLayer::* member,
                 v1::Layout layout) {
  v1::Tensor batch;
  int64_t longest = 0;
  for (const HostLayer* layer : layers) {
    AppendRows(batch, layer->*member);
    longest = std::max<int64_t>(longest, layer->length());
  }
  if (layout == v1::LAYOUT_PACKED) return batch;

  std::vector<int64_t> shape = {std::ssize(layers), longest, batch.shape(1), batch.shape(2)};
  if (layout == v1::LAYOUT_BHLD) std::swap(shape[1], shape[2]);
  Assign(batch.mutable_shape(), shape);
  const Axes axes(batch, layout);
  const int64_t bytes = HeadBytes(batch);
  std::string data(axes.rows() * axes.heads * bytes, '\0');
  for (int64_t i = 0; i < axes.batch; ++i) {
    const std::string source((layers[i]->*member).data());
    for (int64_t head = 0; head < layers[i]->length() * axes.heads; ++head) {
      const int64_t index = axes.HeadIndex(i * longest + head / axes.heads, head % axes.heads);
      source.copy(&data[index * bytes], bytes, head * bytes);
    }
  }
  batch.set_data(data);
  return batch;
}

}  // namespace

void HostLayer::Append(const Request& step, int sequence) {
  if (!step.has_k()) return;
  AppendRows(k, SequenceOf(step, step.k(), sequence));
  AppendRows(v, SequenceOf(step, step.v(), sequence));
}

void HostLayer::Truncate(int32_t tokens) {
  if (tokens >= length()) return;
  k = Rows(k, 0, tokens);
  v = Rows(v, 0, tokens);
}

Request OneShot(Request step, const std::vector<const HostLayer*>& layers) {
  step.clear_caches();
  *step.mutable_k() = Batch(layers, &HostLayer::k, step.layout());
  *step.mutable_v() = Batch(layers, &HostLayer::v, step.layout());
  step.clear_kv_lens();
  for (const HostLayer* layer : layers) step.add_kv_lens(layer->length());
  return step;
}

::testing::AssertionResult Holds(const absl::StatusOr<v1::ReadCacheReply>& read,
                                 const HostLayer& layer, int32_t first) {
  if (!read.ok()) return ::testing::AssertionFailure() << read.status();
  for (const auto& [got, whole] : {std::pair(&read->k(), &layer.k), {&read->v(), &layer.v}}) {
    const v1::Tensor want = Rows(*whole, first, layer.length() - first);
    if (got->dtype() != want.dtype() || Shape(got->shape()) != Shape(want.shape()) ||
        got->data() != want.data()) {
      return ::testing::AssertionFailure()
             << (whole == &layer.k ? "k" : "v") << " has " << got->shape(0)
             << " rows, which are not rows " << first << " to " << layer.length();
    }
  }
  return ::testing::AssertionSuccess();
}

v1::Tensor Rows(v1::Tensor tensor, int64_t first, int64_t count) {
  const int64_t bytes =
      ByteCount(tensor.dtype() == v1::DTYPE_CODES ? DType::kCodes : KernelDType(tensor.dtype()),
                ElementCount(Shape(tensor.shape()).subspan(1)));
  tensor.set_data(tensor.data().Subcord(first * bytes, count * bytes));
  tensor.set_shape(0, count);
  return tensor;
}

void AppendRows(v1::Tensor& tensor, const v1::Tensor& rows) {
  if (tensor.shape().empty()) {
    tensor = rows;
    return;
  }
  absl::Cord data = tensor.data();
  data.Append(rows.data());
  tensor.set_data(data);
  tensor.set_shape(0, tensor.shape(0) + rows.shape(0));
}

Request NormalStep(int32_t tokens, uint32_t seed, RequestSpec spec) {
  spec.q_lens = spec.kv_lens = {tokens};
  spec.seed = seed;
  Request step = NormalRequest(spec);
  step.set_causal(true);
  return step;
}

v1::GatedDeltaRequest NormalDeltaStep(int32_t tokens, uint32_t seed, GatedDeltaSpec spec) {
  spec.lens = {tokens};
  spec.seed = seed;
  v1::GatedDeltaRequest step = NormalGatedDelta(spec);
  step.clear_initial_state();
  return step;
}

v1::WriteCacheRequest StoreOnly(const Request& step) {
  v1::WriteCacheRequest request;
  *request.mutable_k() = step.k();
  *request.mutable_v() = step.v();
  *request.mutable_lens() = step.kv_lens();
  request.set_layout(step.layout());
  return request;
}

Request AttendOnly(Request step) {
  step.clear_k();
  step.clear_v();
  step.clear_kv_lens();
  return step;
}

int64_t PageBytes(const RequestSpec& spec) {
  const auto head = [&](int64_t size) {
    return RoundUp(ByteCount(KernelDType(spec.dtype), size), int64_t{16});
  };
  return 64 * spec.kv_heads * (head(spec.key_size) + head(spec.value_size));
}

}  // namespace attnd::testing
