#ifndef ATTND_KERNELS_REFERENCE_MASK_VALUE_H_
#define ATTND_KERNELS_REFERENCE_MASK_VALUE_H_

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

}  // namespace attnd::reference

#endif  // ATTND_KERNELS_REFERENCE_MASK_VALUE_H_
