#include "server/ops/attention/request.h"

namespace attnd::ops {

int32_t ValidAttention::ContextLength(int32_t sequence) const {
  return caches != nullptr ? caches->uses()[sequence].keys().length : KeyCount(sequence);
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
