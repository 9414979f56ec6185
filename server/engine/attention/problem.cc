#include "server/engine/attention/problem.h"

#include <cmath>

namespace attnd::engine {

int32_t ValidAttention::QueryCount(int32_t sequence) const {
  return options.q_lens.empty() ? q.tokens : options.q_lens[sequence];
}

int32_t ValidAttention::KeyCount(int32_t sequence) const {
  if (!options.kv_lens.empty()) return options.kv_lens[sequence];
  return options.q_lens.empty() || k.tokens == 0 ? k.tokens : options.q_lens[sequence];
}

int32_t ValidAttention::ContextLength(int32_t sequence) const {
  return caches != nullptr ? caches->uses()[sequence].after.length : KeyCount(sequence);
}

void ValidAttention::ForEachSequence(absl::FunctionRef<void(const RequestSequence&)> visit) const {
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
    if (sequence.queries.count > 0 || caches != nullptr) visit(sequence);
  }
}

void ValidAttention::ForEachSequenceOn(
    const Device& device, absl::FunctionRef<void(const RequestSequence&)> visit) const {
  ForEachSequence([&](const RequestSequence& sequence) {
    if (sequence.cache == nullptr || &sequence.cache->device() == &device) visit(sequence);
  });
}

std::vector<Evidence> ValidAttention::ListEvidence() const {
  if (caches == nullptr || !options.verify) return {};
  std::vector<Evidence> evidence;
  int64_t end = TotalBytes(outputs);
  for (const CacheUse& use : caches->uses()) {
    const auto place = [&](int32_t size) {
      const TokenTensor tensor{.dtype = shape.dtype,
                               .tokens = use.before.kept().size(),
                               .heads = shape.kv_heads,
                               .size = size,
                               .start = end};
      end = tensor.end();
      return tensor;
    };
    evidence.push_back({place(shape.key_size), place(shape.value_size)});
  }
  return evidence;
}

AttentionSequence ValidAttention::ForKernel(const RequestSequence& sequence) const {
  const KeyRange context = sequence.context();
  int32_t q_offset = context.end - sequence.queries.count;
  if (!options.q_offsets.empty()) {
    q_offset = options.q_offsets[options.q_offsets.size() == 1 ? 0 : sequence.index];
  }
  return {.q_len = sequence.queries.count,
          .kv_len = context.end,
          .q_offset = q_offset,
          .window_left = options.window_left.value_or(kUnbounded),
          .window_right = options.causal ? 0 : options.window_right.value_or(kUnbounded),
          .scale = options.scale.value_or(static_cast<float>(1 / std::sqrt(shape.key_size))),
          .softcap = options.softcap,
          .max_bias = options.max_bias,
          .mask_batch = static_cast<int32_t>(sequence.queries.batch),
          .first_kept = context.begin};
}

}  // namespace attnd::engine
