#include <algorithm>
#include <array>
#include <iterator>
#include <span>
#include <string_view>
#include <utility>

#include "absl/status/status_macros.h"
#include "server/base/errors.h"
#include "server/ops/attention/request.h"

namespace attnd::ops {
namespace {

absl::Status CheckShapesAgree(const TokenTensor& q, const TokenTensor& k) {
  const auto refuse = [&](const auto&... why) {
    return Invalid(Shaped("q", q), " and ", Shaped("k", k), ", but ", why...);
  };
  if (k.size != q.size) return refuse("their head sizes, the last axis, must be equal");
  if (q.heads % k.heads != 0) {
    return refuse("q's ", q.heads, " heads are not a multiple of k's ", k.heads, " heads",
                  k.tokens > 0 && q.tokens % k.tokens == 0 && q.tokens != k.tokens
                      ? "; are the head and length axes as the layout has them?"
                      : "");
  }
  if (k.batches != q.batches && k.batches != 1) {
    return refuse("k's batch size must be q's, or 1 to share it");
  }
  return absl::OkStatus();
}

// For values that are in the caches, or are part of k.
void AddNoValues(int32_t size, ValidAttention& problem) {
  problem.v = problem.k;
  problem.v.tokens = 0;
  problem.v.size = size;
  problem.v.start = problem.k.end();
}

// For a call that only attends: k and v of the layer's shape, with no tokens.
absl::Status AddNoKeys(ValidAttention& problem) {
  ABSL_ASSIGN_OR_RETURN(const store::PageFormat format, problem.caches->Read());
  if (!std::holds_alternative<store::KeyFormat>(format)) {
    return absl::FailedPreconditionError(absl::StrCat(problem.caches->LayerText(0), " holds ",
                                                      Describe(format),
                                                      ", but attention needs keys and values"));
  }
  const auto& layer = std::get<store::KeyFormat>(format);
  const TokenTensor& q = problem.q;
  if (q.dtype != layer.dtype || q.size != layer.key_size || q.heads % layer.heads != 0) {
    return Invalid(Shaped("q", q), " in ", DTypeName(q.dtype), ", but the layer holds ",
                   Describe(format),
                   "; q needs their dtype, the first size and a multiple of the heads");
  }
  if (!problem.options.kv_lens.empty()) return Invalid("kv_lens is set, but k and v are not");
  if (const auto size = problem.options.value_size;
      size && (!layer.latent || size != layer.value_size)) {
    return Invalid("value_size is ", *size, ", but the layer holds ", Describe(format));
  }
  problem.k = {
      .layout = q.layout, .dtype = q.dtype, .heads = layer.heads, .size = q.size, .start = q.end()};
  AddNoValues(layer.value_size, problem);
  return absl::OkStatus();
}

absl::Status AddKeys(const AttentionHeader& header, const Limits& limits, ValidAttention& problem) {
  if (problem.caches != nullptr && !header.k && !header.v) return AddNoKeys(problem);
  const std::optional<int32_t> value_size = problem.options.value_size;
  if (!header.k || (!header.v && !value_size)) return Invalid(header.k ? "v" : "k", " is missing");
  const Layout layout = problem.options.layout;
  ABSL_ASSIGN_OR_RETURN(problem.k,
                        AddHeads("k", *header.k, layout, kMaxHeadSize, limits, problem.inputs));
  if (value_size) {
    AddNoValues(*value_size, problem);
    ABSL_RETURN_IF_ERROR(CheckValueSize(*value_size, problem.k.size, header.v.has_value()));
    return CheckShapesAgree(problem.q, problem.k);
  }
  ABSL_ASSIGN_OR_RETURN(problem.v,
                        AddHeads("v", *header.v, layout, kMaxHeadSize, limits, problem.inputs));
  ABSL_RETURN_IF_ERROR(CheckShapesAgree(problem.q, problem.k));
  return CheckValuesMatchKeys(problem.k, problem.v);
}

absl::StatusOr<int32_t> CheckSequences(const ValidAttention& problem, bool has_keys,
                                       const Limits& limits) {
  const AttentionOptions& options = problem.options;
  const bool packed = options.layout == Layout::kPacked;
  ABSL_ASSIGN_OR_RETURN(const int32_t count,
                        CountSequences("q_lens", options.q_lens, problem.q, limits));
  ABSL_RETURN_IF_ERROR(CheckLengths("kv_lens", options.kv_lens, count, "k", problem.k));
  if (has_keys && !options.q_lens.empty() && options.kv_lens.empty() &&
      (!packed || problem.k.tokens != problem.q.tokens)) {
    return Invalid("q_lens is set, so kv_lens is needed too; it defaults to q_lens only in a ",
                   "packed batch with as many key rows as query rows, and here ",
                   Shaped("q", problem.q), " and ", Shaped("k", problem.k));
  }
  if (options.q_offsets.size() > 1 && std::ssize(options.q_offsets) != count) {
    return Invalid("q_offsets has ", options.q_offsets.size(), " entries, but needs 1, or ", count,
                   " for one a sequence");
  }
  return count;
}

std::array<int64_t, 3> ScoresOf(const ValidAttention& problem, int32_t sequence) {
  return {problem.q.heads, problem.QueryCount(sequence), problem.ContextLength(sequence)};
}

// A padded batch's Lk.
int32_t PaddedKeys(const ValidAttention& problem) {
  if (problem.caches == nullptr) return problem.k.tokens;
  int32_t longest = 0;
  for (const store::CacheUse& use : problem.caches->uses())
    longest = std::max(longest, use.keys().length);
  return longest;
}

absl::Status AddCaches(bool has_keys, ValidAttention& problem) {
  ABSL_RETURN_IF_ERROR(problem.caches->CheckCount(problem.sequence_count));
  AttentionShape& shape = problem.shape;
  if (has_keys) {
    ABSL_ASSIGN_OR_RETURN(
        const store::KeyFormat format,
        problem.caches->StoredFormat({shape.dtype, shape.kv_heads, shape.key_size, shape.value_size,
                                      shape.format.values_alias_keys}));
    ABSL_RETURN_IF_ERROR(
        problem.caches->Grow(format, [&](int32_t sequence) { return problem.KeyCount(sequence); }));
  }
  if (problem.sequence_count > 0)
    shape.format = problem.caches->uses().front().keys().format.layout().format;
  return absl::OkStatus();
}

absl::Status AddMask(const TensorSpec& spec, const Limits& limits, ValidAttention& problem) {
  ABSL_ASSIGN_OR_RETURN(const MaskTensor mask,
                        MaskTensor::From("mask", spec, problem.v.end(), limits));
  const TokenTensor& q = problem.q;
  if (q.layout != Layout::kPacked) {
    const std::array<int64_t, 4> scores = {q.batches, q.heads, q.tokens, PaddedKeys(problem)};
    ABSL_RETURN_IF_ERROR(mask.CheckBroadcast("mask", scores));
  } else if (problem.sequence_count == 1) {
    ABSL_RETURN_IF_ERROR(mask.CheckBroadcast("mask", ScoresOf(problem, 0)));
  } else {
    return Invalid("mask is one array, but the packed batch has ", problem.sequence_count,
                   " sequences; give masks, a list with one for each");
  }
  problem.masks = {mask};
  problem.inputs.push_back({"mask", spec, mask.bytes()});
  return absl::OkStatus();
}

absl::Status CheckMaskListSizes(const MaskListSpec& list, const ValidAttention& problem,
                                const Limits& limits) {
  if (problem.options.layout != Layout::kPacked) {
    return Invalid("masks is a list, which is for a packed layout; a padded batch takes one mask");
  }
  if (std::ssize(list.indices) != problem.sequence_count) {
    return Invalid("masks.indices has ", list.indices.size(), " entries, but the batch has ",
                   problem.sequence_count, " sequences");
  }
  if (std::ssize(list.dtypes) > limits.sequences) {
    return Invalid("masks.dtypes lists ", list.dtypes.size(), " masks, past the limit of ",
                   limits.sequences, " (--max-sequences)");
  }
  if (list.shapes.size() != 3 * list.dtypes.size()) {
    return Invalid("masks.shapes has ", list.shapes.size(),
                   " entries, but needs 3 for each of the ", list.dtypes.size(),
                   " in masks.dtypes");
  }
  return absl::OkStatus();
}

absl::Status AddMaskList(MaskListSpec list, const Limits& limits, ValidAttention& problem) {
  ABSL_RETURN_IF_ERROR(CheckMaskListSizes(list, problem, limits));
  int64_t end = problem.v.end();
  for (size_t i = 0; i < list.dtypes.size(); ++i) {
    const auto shape = std::span(list.shapes).subspan(3 * i, 3);
    ABSL_ASSIGN_OR_RETURN(
        const MaskTensor mask,
        MaskTensor::From(absl::StrCat("masks[", i, "]"),
                         {list.dtypes[i], {shape.begin(), shape.end()}}, end, limits));
    problem.masks.push_back(mask);
    end = mask.end();
    if (end - problem.v.end() > limits.request_bytes) {
      return Invalid("masks has more bytes than the limit of ", limits.request_bytes,
                     " a request (--max-request-bytes)");
    }
  }
  for (int32_t i = 0; i < problem.sequence_count; ++i) {
    const int32_t index = list.indices[i];
    if (index == kNoMask) continue;
    if (index < 0 || index >= std::ssize(problem.masks)) {
      return Invalid("masks.indices[", i, "] is ", index, ", but must be -1 or the index of one ",
                     "of the ", problem.masks.size(), " masks");
    }
    ABSL_RETURN_IF_ERROR(problem.masks[index].CheckBroadcast(
        absl::StrCat("masks[", index, "], for sequence ", i, ","), ScoresOf(problem, i)));
  }
  problem.mask_indices = std::move(list.indices);
  problem.inputs.push_back({"masks", std::nullopt, end - problem.v.end()});
  return absl::OkStatus();
}

void AddOutputs(ValidAttention& problem) {
  problem.out = problem.q;
  problem.out.size = problem.v.size;
  problem.outputs.push_back({"out", problem.out.spec(), problem.out.bytes()});

  problem.lse = problem.q;
  problem.lse.dtype = DType::kFloat32;
  problem.lse.size = 1;
  problem.lse.start = problem.out.end();
  if (!problem.options.return_lse) return;
  problem.outputs.push_back({"lse", problem.lse.spec_without_size(), problem.lse.bytes()});
}

}  // namespace

absl::StatusOr<ValidAttention> ValidateAttention(AttentionHeader header, const Limits& limits,
                                                 std::shared_ptr<store::Transaction> caches) {
  ValidAttention problem{.options = std::move(header.options), .caches = std::move(caches)};
  ABSL_ASSIGN_OR_RETURN(problem.q, AddHeads("q", header.q, problem.options.layout, kMaxHeadSize,
                                            limits, problem.inputs));
  ABSL_RETURN_IF_ERROR(AddKeys(header, limits, problem));
  problem.shape = {.dtype = problem.q.dtype,
                   .q_heads = problem.q.heads,
                   .kv_heads = problem.k.heads,
                   .key_size = problem.k.size,
                   .value_size = problem.v.size};
  problem.shape.format.values_alias_keys = problem.options.value_size.has_value();
  ABSL_ASSIGN_OR_RETURN(problem.sequence_count,
                        CheckSequences(problem, header.k.has_value(), limits));
  if (problem.caches != nullptr) {
    ABSL_RETURN_IF_ERROR(AddCaches(header.k.has_value(), problem));
  }
  ABSL_RETURN_IF_ERROR(problem.options.Check(problem.q.heads));
  if (header.mask) {
    ABSL_RETURN_IF_ERROR(AddMask(*header.mask, limits, problem));
  } else if (header.masks) {
    ABSL_RETURN_IF_ERROR(AddMaskList(*std::move(header.masks), limits, problem));
  }
  AddOutputs(problem);
  problem.ForEachSequence(
      [&](const RequestSequence& sequence) { problem.extent.Add(problem.ForKernel(sequence)); });
  // ForKernel leaves out what has no address yet.
  if (!problem.masks.empty() || !problem.options.alibi_slopes.empty()) problem.extent.plain = false;
  if (problem.caches == nullptr && problem.shares_keys()) {
    problem.extent.key_sharers = problem.sequence_count;
  }
  return problem;
}

}  // namespace attnd::ops
