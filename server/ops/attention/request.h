// An attention request before and after validation. attention.proto defines each field.
#ifndef ATTND_SERVER_OPS_ATTENTION_REQUEST_H_
#define ATTND_SERVER_OPS_ATTENTION_REQUEST_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "kernels/problem.h"
#include "server/base/limits.h"
#include "server/device/device.h"
#include "server/engine/operation.h"
#include "server/ops/attention/options.h"
#include "server/ops/common/layer_tensors.h"
#include "server/ops/common/mask_tensor.h"
#include "server/ops/common/tensor.h"
#include "server/ops/common/token_tensor.h"
#include "server/store/transaction.h"

namespace attnd::ops {

struct MaskListSpec {
  std::vector<int32_t> indices;
  std::vector<DType> dtypes;
  std::vector<int32_t> shapes;
};

struct AttentionHeader {
  TensorSpec q;
  // Both, or k and options.value_size, or with caches maybe neither.
  std::optional<TensorSpec> k;
  std::optional<TensorSpec> v;
  // At most one of these.
  std::optional<TensorSpec> mask;
  std::optional<MaskListSpec> masks;
  AttentionOptions options;
  std::optional<store::CacheNames> caches;
};

inline constexpr int32_t kNoMask = -1;

// One sequence of a request.
struct RequestSequence {
  int32_t index = 0;
  // In q, out and lse, and in k and v.
  TokenRange queries;
  TokenRange keys;
  // An index into ValidAttention::masks.
  int32_t mask = kNoMask;
  // If set, `keys` are only the new ones.
  const store::CacheUse* cache = nullptr;

  // The positions of all its keys.
  KeyRange context() const {
    return cache != nullptr ? cache->keys().kept() : KeyRange{0, keys.count};
  }
};

// A valid header, with each tensor's place in its payload. It keeps nothing for each sequence that
// the caller did not send, since a header of a few bytes can describe a million of them.
struct ValidAttention {
  AttentionOptions options;
  AttentionShape shape;
  int32_t sequence_count = 0;
  AttentionExtent extent;
  std::shared_ptr<store::Transaction> caches;

  std::vector<PayloadPart> inputs;
  TokenTensor q;
  // With no tokens if the call only attends to its caches. Nor has v if it is part of k.
  TokenTensor k;
  TokenTensor v;
  std::vector<MaskTensor> masks;
  // For each sequence. If empty, all read masks[0], or there is no mask.
  std::vector<int32_t> mask_indices;
  // Set by FindLeftPadding, or empty. For each sequence whose mask hides its first keys and does
  // nothing else, how many those are.
  std::vector<std::optional<int32_t>> left_padding;

  std::vector<PayloadPart> outputs;
  TokenTensor out;
  // With a head size of 1. In the reply only if options.return_lse.
  TokenTensor lse;

  // Whether all sequences read the first rows of one batch entry of k and v.
  bool shares_keys() const { return options.layout != Layout::kPacked && k.batches == 1; }

  int32_t QueryCount(int32_t sequence) const {
    return options.q_lens.empty() ? q.tokens : options.q_lens[sequence];
  }
  // Its valid rows of k and v, and its Lk, which with a cache is the length after appending those.
  int32_t KeyCount(int32_t sequence) const {
    if (!options.kv_lens.empty()) return options.kv_lens[sequence];
    return options.q_lens.empty() || k.tokens == 0 ? k.tokens : options.q_lens[sequence];
  }
  int32_t ContextLength(int32_t sequence) const;

  // In order, leaving out sequences with neither queries nor a cache. A step makes a dozen such
  // passes, so they are inline.
  void ForEachSequence(auto visit) const {
    if (q.tokens == 0 && caches == nullptr) return;
    RequestSequence sequence{.mask = masks.empty() ? kNoMask : 0};
    for (; sequence.index < sequence_count; ++sequence.index) {
      if (options.layout == Layout::kPacked) {
        sequence.queries.first += sequence.queries.count;
        sequence.keys.first += sequence.keys.count;
      } else {
        sequence.queries.batch = sequence.index;
        sequence.keys.batch = shares_keys() ? 0 : sequence.index;
      }
      sequence.queries.count = QueryCount(sequence.index);
      sequence.keys.count = KeyCount(sequence.index);
      if (!mask_indices.empty()) sequence.mask = mask_indices[sequence.index];
      if (caches != nullptr) sequence.cache = &caches->uses()[sequence.index];
      if (sequence.queries.count > 0 || caches != nullptr) visit(std::as_const(sequence));
    }
  }
  // Also leaving out those whose caches are elsewhere.
  void ForEachSequenceOn(const Device& device, auto visit) const {
    ForEachSequence([&](const RequestSequence& sequence) {
      if (sequence.cache == nullptr || &sequence.cache->device() == &device) visit(sequence);
    });
  }

  // What each cache held before a call that is verified, as it is stored, placed in the reply.
  std::vector<LayerTensors> ListSnapshots() const;

  // The lengths and options that a kernel reads. Rows and pointers are left for the caller to set.
  AttentionSequence ForKernel(const RequestSequence& sequence) const;
};

// `caches` is null, or has begun for header.caches. Every error names its cause.
absl::StatusOr<ValidAttention> ValidateAttention(AttentionHeader header, const Limits& limits,
                                                 std::shared_ptr<store::Transaction> caches);

// Refuses a query from which neither its window nor its mask hides all the keys that are gone.
absl::Status CheckFreedKeysAreHidden(const ValidAttention& problem, const absl::Cord& payload);

// Looks at the bool masks of steps on caches. The kernels get such padding as a first key and not
// as a mask, so that the beams of a padded batch can share pages.
void FindLeftPadding(ValidAttention& problem, const absl::Cord& payload);

// Checks a reply against the reference. `problem` must outlive it.
engine::Verifier AttentionVerifier(const ValidAttention& problem);

}  // namespace attnd::ops

#endif  // ATTND_SERVER_OPS_ATTENTION_REQUEST_H_
