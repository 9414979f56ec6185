// The last step of an online softmax, shared by the CPU and CUDA attention kernels.
#ifndef ATTND_KERNELS_ATTENTION_ROW_H_
#define ATTND_KERNELS_ATTENTION_ROW_H_

#include <cmath>
#include <cstdint>

#include "kernels/attention.h"
#include "kernels/host_device.h"

namespace attnd {

struct RowResult {
  // Turns the row's sum of exp(s - max) * v into its output.
  float out_scale;
  float lse;
};

// `max` is the row's largest score, with ALiBi measured from NearestKey, and `sum` the sum of
// exp(s - max). A sum of 0 is a row that saw no key.
ATTND_HOST_DEVICE inline RowResult FinishRow(const AttentionSequence& sequence, int32_t query,
                                             int32_t head, float max, float sum) {
  const float sink = sequence.sinks != nullptr ? sequence.sinks[head] : -INFINITY;
  if (sum == 0) return {0, sink};
  if (sequence.alibi_slopes != nullptr) {
    const auto distance = static_cast<float>(sequence.Position(query) - sequence.NearestKey(query));
    max -= sequence.alibi_slopes[head] * fabsf(distance);
  }
  if (sink == -INFINITY) return {1 / sum, max + logf(sum)};
  const float top = fmaxf(max, sink);
  const float keys_weight = expf(max - top);
  const float total = sum * keys_weight + expf(sink - top);
  return {keys_weight / total, top + logf(total)};
}

}  // namespace attnd

#endif  // ATTND_KERNELS_ATTENTION_ROW_H_
