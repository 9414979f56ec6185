#ifndef ATTND_KERNELS_INTEGER_MATH_H_
#define ATTND_KERNELS_INTEGER_MATH_H_

#include <type_traits>

#include "kernels/host_device.h"

namespace attnd {

template <typename T>
ATTND_HOST_DEVICE constexpr T CeilDiv(T value, std::type_identity_t<T> divisor) {
  return (value + divisor - 1) / divisor;
}

template <typename T>
ATTND_HOST_DEVICE constexpr T RoundUp(T value, std::type_identity_t<T> multiple) {
  return CeilDiv(value, multiple) * multiple;
}

}  // namespace attnd

#endif  // ATTND_KERNELS_INTEGER_MATH_H_
