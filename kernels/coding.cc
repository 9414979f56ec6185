#include "kernels/coding.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <limits>

namespace attnd {
namespace {

constexpr std::array<float, kCodeGroup> kSigns = [] {
  std::array<float, kCodeGroup> signs{};
  for (uint32_t i = 0; i < signs.size(); ++i) signs[i] = FlipsSign(i) ? -1 : 1;
  return signs;
}();

void FlipSigns(std::span<float> head) {
  for (size_t i = 0; i < head.size(); ++i) head[i] *= kSigns[i % kCodeGroup];
}

// With a constant stride, the compiler uses vectors.
template <size_t kStride = 1>
void Butterflies(std::span<float> block) {
  for (size_t start = 0; start < block.size(); start += 2 * kStride) {
    float* pair = &block[start];
    for (size_t i = 0; i < kStride; ++i) {
      const float low = pair[i];
      pair[i] = low + pair[i + kStride];
      pair[i + kStride] = low - pair[i + kStride];
    }
  }
  if constexpr (2 * kStride < kCodeGroup) {
    if (2 * kStride < block.size()) Butterflies<2 * kStride>(block);
  }
}

// It is its own inverse.
void Hadamard(std::span<float> head) {
  while (!head.empty()) {
    const std::span block = head.first(std::min<size_t>(std::bit_floor(head.size()), kCodeGroup));
    Butterflies(block);
    const float norm = BlockNorm(static_cast<int32_t>(block.size()));
    for (float& value : block) value *= norm;
    head = head.subspan(block.size());
  }
}

// Magnitudes order as their bits do, with NaN last.
float MaxMagnitude(std::span<const float> values) {
  int32_t bits = 0;
  for (const float value : values) bits = std::max(bits, std::bit_cast<int32_t>(value) & INT32_MAX);
  return std::bit_cast<float>(bits);
}

// Returns the scale. It overwrites `group`.
float EncodeGroup(std::span<float> group, float max_decoded, std::byte* codes) {
  for (float& value : group) value *= 1 / kCodeHeadroom;
  Rotate(group);
  const float step = MaxMagnitude(group) / kMaxCode;
  if (step == 0 || !std::isfinite(step)) {
    std::fill_n(codes, group.size(), std::byte{0});
    return step == 0 ? 0 : std::numeric_limits<float>::quiet_NaN();
  }
  // Adding it rounds to the nearest even whole number.
  constexpr float kRounder = 0x1.8p23F;
  for (size_t i = 0; i < group.size(); ++i) {
    group[i] = std::clamp(group[i] / step, -kMaxCode, kMaxCode) + kRounder - kRounder;
    codes[i] = static_cast<std::byte>(static_cast<int8_t>(group[i]));
  }
  const float scale = step * kCodeHeadroom;
  if (scale < max_decoded / kMaxDecodedGain) return scale;
  Hadamard(group);
  return std::min(scale, max_decoded / MaxMagnitude(group));
}

}  // namespace

void Rotate(std::span<float> head) {
  FlipSigns(head);
  Hadamard(head);
}

void Unrotate(std::span<float> head) {
  Hadamard(head);
  FlipSigns(head);
}

void EncodeHead(DType dtype, const void* head, int32_t size, std::byte* codes, std::byte* scales) {
  for (int32_t first = 0; first < size; first += kCodeGroup, scales += sizeof(float)) {
    const int32_t count = std::min(size - first, kCodeGroup);
    std::array<float, kCodeGroup> group{};
    for (int32_t i = 0; i < count; ++i) group[i] = LoadFloat(dtype, head, first + i);
    const float scale = EncodeGroup(std::span(group).first(HeadPitch(DType::kCodes, count)),
                                    MaxDecoded(dtype), codes + first);
    std::memcpy(scales, &scale, sizeof(scale));
  }
}

void DecodeHead(const std::byte* codes, const std::byte* scales, std::span<float> head) {
  for (size_t i = 0; i < head.size(); ++i) head[i] = static_cast<int8_t>(codes[i]);
  Unrotate(head);
  for (size_t first = 0; first < head.size(); first += kCodeGroup, scales += sizeof(float)) {
    const float scale = LoadFloat(DType::kFloat32, scales, 0);
    const size_t count = std::min<size_t>(head.size() - first, kCodeGroup);
    for (float& value : head.subspan(first, count)) value *= scale;
  }
}

}  // namespace attnd
