// Seeded requests for the tests that go through a client.
#ifndef ATTND_TESTS_SUPPORT_REQUESTS_H_
#define ATTND_TESTS_SUPPORT_REQUESTS_H_

#include <cstdint>
#include <limits>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/types/span.h"
#include "attnd/v1/attention.pb.h"
#include "attnd/v1/gated_delta.pb.h"
#include "attnd/v1/softmax.pb.h"
#include "kernels/dtype.h"

namespace attnd::testing {

inline constexpr float kInf = std::numeric_limits<float>::infinity();
inline constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

using Request = v1::AttentionRequest;
using Shape = absl::Span<const int64_t>;

struct RequestSpec {
  v1::DType dtype = v1::DTYPE_FLOAT32;
  v1::Layout layout = v1::LAYOUT_PACKED;
  std::vector<int32_t> q_lens = {5};
  std::vector<int32_t> kv_lens = {7};
  int64_t heads = 2;
  int64_t kv_heads = heads;
  int64_t key_size = 16;
  int64_t value_size = key_size;
  // Rows after the last sequence (packed) or the longest (padded).
  int64_t spare_rows = 0;
  // Padded only: k and v have a batch size of 1.
  bool shared_kv = false;
  uint32_t seed = 1;
};

// Unit-normal q, k and v, with lengths and return_lse set.
Request NormalRequest(const RequestSpec& spec = {});

// One packed sequence of head size 1 with q = 0 and v[j] = j, so that out is the mean index of the
// visible keys.
Request FlatRequest(v1::DType dtype, int32_t q_len, int32_t kv_len, int64_t heads = 1);

// Unit-normal x.
v1::SoftmaxRequest NormalSoftmax(v1::DType dtype, Shape shape, uint32_t seed = 1);

struct GatedDeltaSpec {
  v1::DType dtype = v1::DTYPE_FLOAT32;
  v1::Layout layout = v1::LAYOUT_PACKED;
  std::vector<int32_t> lens = {5};
  int64_t q_heads = 2;
  int64_t k_heads = q_heads;
  int64_t v_heads = k_heads;
  int64_t key_size = 32;
  int64_t value_size = key_size;
  int64_t spare_rows = 0;
  v1::DType g_dtype = v1::DTYPE_FLOAT32;
  v1::DType beta_dtype = v1::DTYPE_FLOAT32;
  bool g_per_channel = false;
  // Whether the gate has a head axis of 1.
  bool shared_g = false;
  bool shared_beta = false;
  // g is uniform in [least_g, 0] and beta in [0, most_beta]. Small ones make memory long.
  float least_g = -0.1F;
  float most_beta = 1;
  uint32_t seed = 1;
};

// Unit-normal q, v and initial state, k of unit length, and both gates.
v1::GatedDeltaRequest NormalGatedDelta(const GatedDeltaSpec& spec = {});

DType KernelDType(int dtype);

int64_t ElementCount(Shape shape);

v1::Tensor NormalTensor(v1::DType dtype, Shape shape, uint32_t seed);

// A mask that hides each element for whose index `hidden` is true. The other elements of a float
// mask are unit-normal.
v1::Tensor MaskWhere(v1::DType dtype, Shape shape, absl::FunctionRef<bool(int64_t)> hidden,
                     uint32_t seed = 1);

// A mask that hides a quarter of its elements.
v1::Tensor RandomMask(v1::DType dtype, Shape shape, uint32_t seed = 1);

std::vector<float> Floats(const v1::Tensor& tensor);

// The axes of q, k, v, out or a gate in any layout. A packed tensor has a batch size of 1, and a
// gate without a last axis a size of 1.
struct Axes {
  Axes(const v1::Tensor& tensor, v1::Layout layout);

  // Where a head comes in the tensor's own order. `row` is batch index * length + token.
  int64_t HeadIndex(int64_t row, int64_t head) const;
  int64_t rows() const { return batch * length; }

  bool heads_first;
  int64_t batch;
  int64_t length;
  int64_t heads;
  int64_t size;
};

// Writes `value` all over each token for whose batch index and position `chosen` is true.
void FillTokens(v1::Tensor& tensor, v1::Layout layout, float value,
                absl::FunctionRef<bool(int64_t batch, int64_t token)> chosen);

template <typename Field>
void Assign(Field* field, const std::vector<typename Field::value_type>& values) {
  field->Assign(values.begin(), values.end());
}

}  // namespace attnd::testing

#endif  // ATTND_TESTS_SUPPORT_REQUESTS_H_
