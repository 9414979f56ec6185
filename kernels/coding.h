// How a head of keys or values is stored in 8 bits. docs/caches.md has the formulas.
//
// The head is padded with zeros to a multiple of 8, and cut into groups of 128. Each group is
// rotated, which spreads its outliers over all of it, and rounded to int8 with one float32 scale.
// The rotation is orthogonal, so a kernel can rotate q instead, and undo it on the output.
#ifndef ATTND_KERNELS_CODING_H_
#define ATTND_KERNELS_CODING_H_

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/dtype.h"
#include "kernels/host_device.h"
#include "kernels/integer_math.h"

namespace attnd {

inline constexpr int32_t kCodeGroup = 128;
inline constexpr float kMaxCode = 127;

// Of one head.
ATTND_HOST_DEVICE constexpr int32_t CodeGroups(int32_t size) { return CeilDiv(size, kCodeGroup); }
ATTND_HOST_DEVICE constexpr int32_t ScaleBytes(DType dtype, int32_t size) {
  return dtype == DType::kCodes ? 4 * CodeGroups(size) : 0;
}
// Outside pages, a coded head is its codes and then its scales.
constexpr int32_t CodedHeadBytes(int32_t size) {
  return HeadBytes(DType::kCodes, size) + ScaleBytes(DType::kCodes, size);
}

// The rotation first flips the signs of the Rudin-Shapiro sequence. Without them, a row with a
// large mean would become one large outlier.
ATTND_HOST_DEVICE constexpr bool FlipsSign(uint32_t index_in_group) {
  uint32_t pairs = index_in_group & index_in_group >> 1;
  pairs ^= pairs >> 4;
  return (0x6996U >> (pairs & 15) & 1) != 0;
}

// It then takes the Hadamard transform of blocks whose sizes are the powers of two that add up to
// the group's, largest first, times this.
ATTND_HOST_DEVICE inline float BlockNorm(int32_t size) {
  return 1 / sqrtf(static_cast<float>(size));
}

// A group is divided by this before it is rotated, so that no sum overflows.
inline constexpr float kCodeHeadroom = kCodeGroup;
// No element of a decoded group is this many times its scale.
inline constexpr float kMaxDecodedGain = 1500;

// A scale is lowered if need be, so that no decoded element is past this, and rounds to infinity.
ATTND_HOST_DEVICE constexpr float MaxDecoded(DType dtype) {
  return dtype == DType::kFloat16 ? 65504 : 0x1.fep127F;
}

// These take a whole head, padded to a multiple of 8, or its first groups.
void Rotate(std::span<float> head);
void Unrotate(std::span<float> head);

// `head` has `size` elements of a float dtype. Every device finds the same bits. A group with a NaN
// or an infinity gets a scale of NaN.
void EncodeHead(DType dtype, const void* head, int32_t size, std::byte* codes, std::byte* scales);
// Likewise into `head`, which is padded.
void DecodeHead(const std::byte* codes, const std::byte* scales, std::span<float> head);

}  // namespace attnd

#endif  // ATTND_KERNELS_CODING_H_
