#ifndef ATTND_KERNELS_ATTENTION_ROW_H_
#define ATTND_KERNELS_ATTENTION_ROW_H_

#include <cmath>
#include <cstdint>

#include "kernels/attention.h"
#include "kernels/host_device.h"
#include "kernels/softmax_row.h"

namespace attnd {

// FinishSoftmax for an attention row whose scores have ALiBi measured from NearestKey.
ATTND_HOST_DEVICE inline RowResult FinishRow(const AttentionSequence& sequence, int32_t query,
                                             int32_t head, float max, float sum) {
  if (sequence.alibi_slopes != nullptr) {
    const auto distance = static_cast<float>(sequence.Position(query) - sequence.NearestKey(query));
    max -= sequence.alibi_slopes[head] * fabsf(distance);
  }
  return FinishSoftmax(max, sum, sequence.sinks != nullptr ? sequence.sinks[head] : -INFINITY);
}

}  // namespace attnd

#endif  // ATTND_KERNELS_ATTENTION_ROW_H_
