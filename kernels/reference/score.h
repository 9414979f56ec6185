#ifndef ATTND_KERNELS_REFERENCE_SCORE_H_
#define ATTND_KERNELS_REFERENCE_SCORE_H_

#include "kernels/reference/mask_value.h"

namespace attnd::reference {

// What a softmax takes the exponential of, with the sizes of its parts, which tell how well a
// kernel's float32 can hold it.
struct Score {
  double value = kHidden;
  // The size of the partial sums of the scaled dot product, or of a softmax's scaled input.
  double product_size = 0;
  // The size of what the mask and ALiBi add.
  double bias_size = 0;
};

}  // namespace attnd::reference

#endif  // ATTND_KERNELS_REFERENCE_SCORE_H_
