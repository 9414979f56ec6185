#include "server/ops/attention/request.h"

namespace attnd::ops {

int32_t ValidAttention::ContextLength(int32_t sequence) const {
  return caches != nullptr ? caches->uses()[sequence].keys().length : KeyCount(sequence);
}

std::vector<LayerTensors> ValidAttention::ListSnapshots() const {
  if (caches == nullptr || !options.verify) return {};
  std::vector<LayerTensors> snapshots;
  for (const store::CacheUse& use : caches->uses()) {
    const store::KeyLayer& layer = use.old_keys();
    const int64_t start = snapshots.empty() ? TotalBytes(outputs) : snapshots.back().v.end();
    snapshots.push_back(LayerTensors::Of(layer.format, layer.kept().size(), /*codes=*/true, start));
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
