#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "server/base/errors.h"
#include "server/ops/gated_delta/request.h"

namespace attnd::ops {
namespace {

absl::Status CheckPair(std::string_view a_name, const TokenTensor& a, std::string_view b_name,
                       const TokenTensor& b) {
  const auto refuse = [&](std::string_view why) {
    return Invalid(Shaped(a_name, a), " and ", Shaped(b_name, b), ", but ", why);
  };
  if (a.batches != b.batches || a.tokens != b.tokens) {
    return refuse(absl::StrCat("they must have the same tokens",
                               a.batches == b.batches && a.heads == b.heads
                                   ? "; are the head and length axes as the layout has them?"
                                   : ""));
  }
  if (a.heads % b.heads != 0 && b.heads % a.heads != 0) {
    return refuse(
        absl::StrCat("of ", a.heads, " heads and ", b.heads, " heads neither divides the other"));
  }
  return absl::OkStatus();
}

absl::Status CheckShapesAgree(const TokenTensor& q, const TokenTensor& k, const TokenTensor& v) {
  if (k.size != q.size) {
    return Invalid(Shaped("q", q), " and ", Shaped("k", k),
                   ", but their head sizes, the last axis, must be equal");
  }
  ABSL_RETURN_IF_ERROR(CheckPair("q", q, "k", k));
  ABSL_RETURN_IF_ERROR(CheckPair("q", q, "v", v));
  return CheckPair("k", k, "v", v);
}

// Finds which of the shapes that a gate may have is that of `spec`.
absl::StatusOr<TokenTensor> AddGate(std::string_view name, const TensorSpec& spec,
                                    bool may_have_channels, ValidGatedDelta& problem) {
  ABSL_RETURN_IF_ERROR(CheckFloat(name, spec));
  const int32_t state_heads = problem.shape.state_heads();
  TokenTensor gate = problem.q;
  gate.dtype = spec.dtype;
  gate.start = TotalBytes(problem.inputs);
  for (const int32_t heads : {1, state_heads}) {
    gate.heads = heads;
    const bool per_head = spec.shape == gate.spec_without_size().shape;
    if (per_head || (may_have_channels && spec.shape == gate.spec().shape)) {
      if (per_head) gate.size = 1;
      problem.inputs.push_back({name, spec, gate.bytes()});
      return gate;
    }
  }
  return Invalid(name, " has shape ", ShapeText(spec.shape), ", but needs ",
                 ShapeText(gate.spec_without_size().shape),
                 may_have_channels
                     ? absl::StrCat(" or, for each channel, ", ShapeText(gate.spec().shape))
                     : "",
                 ": q's layout with the state's ", state_heads,
                 " heads, the larger of k's and v's counts, or with 1");
}

absl::Status AddTokenMask(const TensorSpec& spec, const Limits& limits, ValidGatedDelta& problem) {
  if (spec.dtype != DType::kBool) {
    return Invalid("token_mask has dtype ", DTypeName(spec.dtype), ", but must be bool");
  }
  std::vector<int64_t> shape = {problem.q.tokens};
  if (problem.q.layout != Layout::kPacked) shape.insert(shape.begin(), problem.q.batches);
  if (spec.shape != shape) {
    return Invalid("token_mask has shape ", ShapeText(spec.shape), ", but ", Shaped("q", problem.q),
                   ", so it needs ", ShapeText(shape), ", one for each token");
  }
  ABSL_ASSIGN_OR_RETURN(problem.token_mask,
                        MaskTensor::From("token_mask", spec, TotalBytes(problem.inputs), limits));
  problem.inputs.push_back({"token_mask", spec, problem.token_mask->bytes()});
  return absl::OkStatus();
}

TensorSpec StateSpec(const ValidGatedDelta& problem) {
  const GatedDeltaShape& shape = problem.shape;
  return {DType::kFloat32,
          {problem.sequence_count, shape.state_heads(), shape.key_size, shape.value_size}};
}

absl::Status AddInitialState(const TensorSpec& spec, ValidGatedDelta& problem) {
  if (problem.caches != nullptr) {
    return Invalid("initial_state is set, but with caches the state is the layer's own");
  }
  if (spec.dtype != DType::kFloat32) {
    return Invalid("initial_state has dtype ", DTypeName(spec.dtype), ", but must be float32");
  }
  const std::vector<int64_t> shape = StateSpec(problem).shape;
  if (spec.shape != shape) {
    const std::vector<int64_t> transposed = {shape[0], shape[1], shape[3], shape[2]};
    return Invalid("initial_state has shape ", ShapeText(spec.shape), ", but needs ",
                   ShapeText(shape), ", which is [sequences, heads, k's size, v's size]",
                   spec.shape == transposed ? "; is it transposed?" : "");
  }
  problem.initial_state_start = TotalBytes(problem.inputs);
  problem.inputs.push_back({"initial_state", spec, problem.state_bytes()});
  return absl::OkStatus();
}

absl::Status AddOutputs(const Limits& limits, ValidGatedDelta& problem) {
  problem.out = problem.q;
  problem.out.heads = problem.shape.out_heads();
  problem.out.size = problem.v.size;
  problem.outputs = {{"out", problem.out.spec(), problem.out.bytes()}};
  if (problem.caches != nullptr) return absl::OkStatus();
  // Empty sequences have states too, whose bytes could overflow.
  if (problem.sequence_count > limits.reply_bytes / problem.sequence_state_bytes()) {
    return Invalid("the reply's state would have shape ", ShapeText(StateSpec(problem).shape),
                   ", which is too large for the limit of ", limits.reply_bytes,
                   " bytes a reply (--max-reply-bytes)");
  }
  problem.outputs.push_back({"state", StateSpec(problem), problem.state_bytes()});
  return absl::OkStatus();
}

absl::Status AddCaches(ValidGatedDelta& problem) {
  ABSL_RETURN_IF_ERROR(problem.caches->CheckCount(problem.sequence_count));
  const GatedDeltaShape& shape = problem.shape;
  const std::vector<int32_t> lengths = problem.Lengths();
  return problem.caches->Grow(
      store::StateFormat{
          .heads = shape.state_heads(), .key_size = shape.key_size, .value_size = shape.value_size},
      [&](int32_t sequence) { return lengths[sequence]; });
}

}  // namespace

absl::StatusOr<ValidGatedDelta> ValidateGatedDelta(GatedDeltaHeader header, const Limits& limits,
                                                   std::shared_ptr<store::Transaction> caches) {
  ValidGatedDelta problem{.options = std::move(header.options), .caches = std::move(caches)};
  const auto add = [&](std::string_view name, const TensorSpec& spec) {
    return AddHeads(name, spec, problem.options.layout, kMaxGatedDeltaSize, limits, problem.inputs);
  };
  ABSL_ASSIGN_OR_RETURN(problem.q, add("q", header.q));
  ABSL_ASSIGN_OR_RETURN(problem.k, add("k", header.k));
  ABSL_ASSIGN_OR_RETURN(problem.v, add("v", header.v));
  ABSL_RETURN_IF_ERROR(CheckShapesAgree(problem.q, problem.k, problem.v));
  problem.shape = {.dtype = problem.q.dtype,
                   .q_heads = problem.q.heads,
                   .k_heads = problem.k.heads,
                   .v_heads = problem.v.heads,
                   .key_size = problem.k.size,
                   .value_size = problem.v.size};
  ABSL_ASSIGN_OR_RETURN(problem.sequence_count,
                        CountSequences("lens", problem.options.lens, problem.q, limits));
  ABSL_RETURN_IF_ERROR(CheckScale(problem.options.scale, "1 / sqrt(k's head size)"));
  if (problem.caches != nullptr) {
    ABSL_RETURN_IF_ERROR(AddCaches(problem));
  }
  ABSL_RETURN_IF_ERROR(AddOutputs(limits, problem));
  if (header.g) {
    ABSL_ASSIGN_OR_RETURN(problem.g, AddGate("g", *header.g, /*may_have_channels=*/true, problem));
    problem.shape.gate_per_channel = problem.g->size > 1;
  }
  if (header.beta) {
    ABSL_ASSIGN_OR_RETURN(problem.beta,
                          AddGate("beta", *header.beta, /*may_have_channels=*/false, problem));
  }
  if (header.token_mask) {
    ABSL_RETURN_IF_ERROR(AddTokenMask(*header.token_mask, limits, problem));
  }
  if (header.initial_state) {
    ABSL_RETURN_IF_ERROR(AddInitialState(*header.initial_state, problem));
  }
  return problem;
}

}  // namespace attnd::ops
