// The last step of a softmax, shared by the CPU and CUDA kernels of softmax and attention.
#ifndef ATTND_KERNELS_SOFTMAX_ROW_H_
#define ATTND_KERNELS_SOFTMAX_ROW_H_

#include <cmath>

#include "kernels/host_device.h"

namespace attnd {

struct RowResult {
  // Turns exp(s - max) into a probability.
  float out_scale;
  float lse;
};

// `max` is the row's largest score and `sum` the sum of exp(s - max), which is 0 if the row sees
// nothing. `sink` is -inf for none.
ATTND_HOST_DEVICE inline RowResult FinishSoftmax(float max, float sum, float sink) {
  if (sum == 0) return {0, sink};
  if (sink == -INFINITY) return {1 / sum, max + logf(sum)};
  const float top = fmaxf(max, sink);
  const float row_weight = expf(max - top);
  const float total = sum * row_weight + expf(sink - top);
  return {row_weight / total, top + logf(total)};
}

}  // namespace attnd

#endif  // ATTND_KERNELS_SOFTMAX_ROW_H_
