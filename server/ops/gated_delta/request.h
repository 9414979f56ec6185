// A gated delta request before and after validation. gated_delta.proto defines each field.
#ifndef ATTND_SERVER_OPS_GATED_DELTA_REQUEST_H_
#define ATTND_SERVER_OPS_GATED_DELTA_REQUEST_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "kernels/gated_delta.h"
#include "server/base/limits.h"
#include "server/device/byte_source.h"
#include "server/engine/operation.h"
#include "server/ops/common/mask_tensor.h"
#include "server/ops/common/tensor.h"
#include "server/ops/common/token_tensor.h"
#include "server/store/transaction.h"

namespace attnd::ops {

struct GatedDeltaOptions {
  Layout layout = Layout::kPacked;
  std::vector<int32_t> lens;
  std::optional<float> scale;
  bool l2norm = false;
  bool delta = true;
  bool verify = false;
};

struct GatedDeltaHeader {
  TensorSpec q;
  TensorSpec k;
  TensorSpec v;
  std::optional<TensorSpec> g;
  std::optional<TensorSpec> beta;
  std::optional<TensorSpec> token_mask;
  std::optional<TensorSpec> initial_state;
  GatedDeltaOptions options;
  std::optional<store::CacheNames> caches;
};

// A valid header, with each tensor's place in its payload. It keeps nothing for each sequence that
// the caller did not send.
struct ValidGatedDelta {
  GatedDeltaOptions options;
  GatedDeltaShape shape;
  int32_t sequence_count = 0;
  std::shared_ptr<store::Transaction> caches;

  std::vector<PayloadPart> inputs;
  TokenTensor q;
  TokenTensor k;
  TokenTensor v;
  // With a head size of 1, unless g is per channel.
  std::optional<TokenTensor> g;
  std::optional<TokenTensor> beta;
  // A row for each batch entry.
  std::optional<MaskTensor> token_mask;
  std::optional<int64_t> initial_state_start;

  std::vector<PayloadPart> outputs;
  // The final states follow it. With caches they are snapshots, and the initial ones follow them.
  TokenTensor out;

  // Of one head's state, one sequence's, and all of them.
  int64_t head_state_bytes() const { return ByteCount(DType::kFloat32, shape.state_size()); }
  int64_t sequence_state_bytes() const { return head_state_bytes() * shape.state_heads(); }
  int64_t state_bytes() const { return sequence_state_bytes() * sequence_count; }

  std::vector<int32_t> Lengths() const;

  // In order, empty ones too.
  void ForEachSequence(absl::FunctionRef<void(int32_t index, const TokenRange&)> visit) const;
  // Leaving out those whose caches are elsewhere.
  void ForEachSequenceOn(const Device& device,
                         absl::FunctionRef<void(int32_t index, const TokenRange&)> visit) const;

  bool has_snapshots() const { return caches != nullptr && options.verify; }

  // The length and options that a kernel reads, for a copy of the whole token mask at `mask_bits`.
  // Rows, gates and states are left for the caller to set.
  GatedDeltaSequence ForKernel(const TokenRange& tokens, const std::byte* mask_bits) const;

  // Empty if there is none.
  std::vector<std::byte> ReadTokenMask(ByteSource& payload) const;
};

// `caches` is null, or has begun for header.caches. Every error names its cause.
absl::StatusOr<ValidGatedDelta> ValidateGatedDelta(GatedDeltaHeader header, const Limits& limits,
                                                   std::shared_ptr<store::Transaction> caches);

// Refuses a g that is positive or NaN on a live token.
absl::Status CheckDecay(const ValidGatedDelta& problem, const absl::Cord& payload);

// Checks a reply against the reference. `problem` must outlive it.
engine::Verifier GatedDeltaVerifier(const ValidGatedDelta& problem);

}  // namespace attnd::ops

#endif  // ATTND_SERVER_OPS_GATED_DELTA_REQUEST_H_
