#include "server/ops/attention/request.h"

namespace attnd::ops {

int32_t ValidAttention::QueryCount(int32_t sequence) const {
  return options.q_lens.empty() ? q.tokens : options.q_lens[sequence];
}

int32_t ValidAttention::KeyCount(int32_t sequence) const {
  if (!options.kv_lens.empty()) return options.kv_lens[sequence];
  return options.q_lens.empty() || k.tokens == 0 ? k.tokens : options.q_lens[sequence];
}

int32_t ValidAttention::ContextLength(int32_t sequence) const {
  return caches != nullptr ? caches->uses()[sequence].keys().length : KeyCount(sequence);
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

std::vector<CacheSnapshot> ValidAttention::ListSnapshots() const {
  if (caches == nullptr || !options.verify) return {};
  std::vector<CacheSnapshot> snapshots;
  int64_t end = TotalBytes(outputs);
  for (const store::CacheUse& use : caches->uses()) {
    const auto place = [&](int32_t size) {
      const TokenTensor tensor{.dtype = shape.dtype,
                               .tokens = use.old_keys().kept().size(),
                               .heads = shape.kv_heads,
                               .size = size,
                               .start = end};
      end = tensor.end();
      return tensor;
    };
    snapshots.push_back({place(shape.key_size), place(shape.value_size)});
  }
  return snapshots;
}

AttentionSequence ValidAttention::ForKernel(const RequestSequence& sequence) const {
  const KeyRange context = sequence.context();
  AttentionSequence result = {.q_len = sequence.queries.count,
                              .kv_len = context.end,
                              .mask_batch = static_cast<int32_t>(sequence.queries.batch),
                              .first_kept = context.begin};
  options.Apply(sequence.index, shape.key_size, result);
  return result;
}

}  // namespace attnd::ops
