// An attention request before and after validation. attention.proto defines each field.
#ifndef ATTND_SERVER_ENGINE_ATTENTION_PROBLEM_H_
#define ATTND_SERVER_ENGINE_ATTENTION_PROBLEM_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "kernels/attention.h"
#include "server/engine/limits.h"
#include "server/engine/mask_tensor.h"
#include "server/engine/tensor.h"
#include "server/engine/token_tensor.h"

namespace attnd::engine {

struct AttentionOptions {
  Layout layout = Layout::kPacked;
  std::vector<int32_t> q_lens;
  std::vector<int32_t> kv_lens;
  bool causal = false;
  std::vector<int32_t> q_offsets;
  std::optional<int32_t> window_left;
  std::optional<int32_t> window_right;
  std::optional<float> scale;
  float softcap = 0;
  std::vector<float> alibi_slopes;
  float max_bias = 0;
  std::vector<float> sinks;
  bool return_lse = false;
  bool verify = false;
};

struct MaskListSpec {
  std::vector<int32_t> indices;
  std::vector<DType> dtypes;
  std::vector<int32_t> shapes;
};

struct AttentionHeader {
  TensorSpec q;
  TensorSpec k;
  TensorSpec v;
  // At most one of these.
  std::optional<TensorSpec> mask;
  std::optional<MaskListSpec> masks;
  AttentionOptions options;
};

inline constexpr int32_t kNoMask = -1;

// One sequence of a request.
struct RequestSequence {
  int32_t index = 0;
  // In q, out and lse, and in k and v.
  TokenRange queries;
  TokenRange keys;
  // An index into AttentionProblem::masks.
  int32_t mask = kNoMask;
};

// A valid header, with each tensor's place in its payload. It keeps nothing for each sequence that
// the caller did not send, since a header of a few bytes can describe a million of them.
struct AttentionProblem {
  AttentionOptions options;
  AttentionShape shape;
  int32_t sequence_count = 0;

  std::vector<PayloadPart> inputs;
  TokenTensor q;
  TokenTensor k;
  TokenTensor v;
  std::vector<MaskTensor> masks;
  // For each sequence. If empty, all read masks[0], or there is no mask.
  std::vector<int32_t> mask_indices;

  std::vector<PayloadPart> outputs;
  TokenTensor out;
  // With a head size of 1. In the reply only if options.return_lse.
  TokenTensor lse;

  // Whether all sequences read the first rows of one batch entry of k and v.
  bool shares_keys() const { return options.layout != Layout::kPacked && k.batches == 1; }

  int32_t QueryCount(int32_t sequence) const;
  int32_t KeyCount(int32_t sequence) const;

  // In order, leaving out sequences with no queries.
  void ForEachSequence(absl::FunctionRef<void(const RequestSequence&)> visit) const;

  // The lengths and options that a kernel reads. Rows and pointers are left for the caller to set.
  AttentionSequence ForKernel(const RequestSequence& sequence) const;
};

// Every error is an INVALID_ARGUMENT that names its cause.
absl::StatusOr<AttentionProblem> ValidateAttention(AttentionHeader header, const Limits& limits);

}  // namespace attnd::engine

#endif  // ATTND_SERVER_ENGINE_ATTENTION_PROBLEM_H_
