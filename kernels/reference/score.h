#ifndef ATTND_KERNELS_REFERENCE_SCORE_H_
#define ATTND_KERNELS_REFERENCE_SCORE_H_

#include <cstdint>
#include <limits>

#include "kernels/mask.h"

namespace attnd::reference {

inline constexpr double kHidden = -std::numeric_limits<double>::infinity();

// What the mask adds to a score, before its slope.
inline double MaskValue(const Mask& mask, int64_t index) {
  if (mask.IsBool()) return mask.Bit(index) ? 0 : kHidden;
  return mask.IsAdditive() ? LoadFloat(mask.dtype, mask.data, index) : 0;
}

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
