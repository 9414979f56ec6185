// A softmax request before and after validation. softmax.proto defines each field.
#ifndef ATTND_SERVER_OPS_SOFTMAX_REQUEST_H_
#define ATTND_SERVER_OPS_SOFTMAX_REQUEST_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/softmax.h"
#include "server/base/limits.h"
#include "server/engine/operation.h"
#include "server/ops/common/mask_tensor.h"
#include "server/ops/common/tensor.h"

namespace attnd::ops {

struct SoftmaxOptions {
  std::optional<float> scale;
  float max_bias = 0;
  std::vector<float> sinks;
  int32_t axis = -1;
  bool verify = false;
};

struct SoftmaxHeader {
  TensorSpec x;
  std::optional<TensorSpec> mask;
  SoftmaxOptions options;
};

// A valid header. x begins the request's payload, and out is all of the reply's.
struct ValidSoftmax {
  SoftmaxOptions options;
  DType dtype = DType::kFloat32;
  SoftmaxIndex shape;
  SoftmaxAxis axis = SoftmaxAxis::kColumn;
  std::optional<MaskTensor> mask;
  std::vector<PayloadPart> inputs;
  std::vector<PayloadPart> outputs;

  // Of x, and of out.
  int64_t bytes() const { return outputs.front().bytes; }

  // What a kernel reads, for tensors that lie as they were sent. It has the host's sinks, and
  // stand-ins for the other addresses.
  SoftmaxProblem ForKernel() const;
};

// Every error is an INVALID_ARGUMENT that names its cause.
absl::StatusOr<ValidSoftmax> ValidateSoftmax(SoftmaxHeader header, const Limits& limits);

// Checks a reply against the reference. `softmax` must outlive it.
engine::Verifier SoftmaxVerifier(const ValidSoftmax& softmax);

}  // namespace attnd::ops

#endif  // ATTND_SERVER_OPS_SOFTMAX_REQUEST_H_
