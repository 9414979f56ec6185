// coding.h on a GPU. Half of a warp takes a group, and each lane 8 adjacent elements of it.
#ifndef ATTND_KERNELS_CUDA_CODING_CUH_
#define ATTND_KERNELS_CUDA_CODING_CUH_

#include <cmath>
#include <cstddef>
#include <cstdint>

#include "kernels/coding.h"
#include "kernels/cuda/elements.cuh"
#include "kernels/cuda/warp.cuh"

namespace attnd::cuda {

inline constexpr int kGroupLanes = kCodeGroup / 8;

using Octet = float[8];

// A lane's part in one group of a head. All 32 lanes call the methods that rotate or encode.
class GroupLane {
 public:
  __device__ GroupLane(int size, int group) : column_(group * kCodeGroup + 8 * Index()) {
    const int lanes = min(CeilDiv(size - group * kCodeGroup, 8), kGroupLanes);
    block_lanes_ = Index() < lanes ? 1 << (31 - __clz(Index() ^ lanes)) : 0;
    norm_ = BlockNorm(8 * max(block_lanes_, 1));
  }

  // Of its first element in the head, and whether the head reaches that far.
  __device__ int column() const { return column_; }
  __device__ bool in_head() const { return block_lanes_ != 0; }

  // From and to a head of `size` floats. What lies past those is zeros.
  __device__ __forceinline__ void Load(DType dtype, const void* head, int size, Octet& x) const {
#pragma unroll
    for (int i = 0; i < 8; i += 4) {
      const float4 four = column_ + i < size ? LoadFour(dtype, head, column_ + i) : float4{};
      x[i] = four.x, x[i + 1] = four.y, x[i + 2] = four.z, x[i + 3] = four.w;
    }
  }
  __device__ __forceinline__ void Store(Octet& x, DType dtype, void* head, int size) const {
    if (column_ >= size) return;
    if (column_ + 8 > size) {
#pragma unroll
      for (int i = 1; i < 8; ++i) x[i] = column_ + i < size ? x[i] : 0;
    }
    auto* vectors = static_cast<uint4*>(head);
    if (dtype == DType::kFloat32) {
      vectors[column_ / 4] = PackVector<DType::kFloat32>(x);
      if (column_ + 4 < size) vectors[column_ / 4 + 1] = PackVector<DType::kFloat32>(x + 4);
    } else {
      vectors[column_ / 8] = dtype == DType::kFloat16 ? PackVector<DType::kFloat16>(x)
                                                      : PackVector<DType::kBFloat16>(x);
    }
  }

  __device__ __forceinline__ void Rotate(Octet& x) const {
    MultiplyAndFlip(x, 1);
    Hadamard(x);
  }
  __device__ __forceinline__ void Unrotate(Octet& x) const {
    Hadamard(x);
    MultiplyAndFlip(x, 1);
  }

  // As EncodeHead. It returns the group's scale, and overwrites `x`.
  __device__ __forceinline__ float Encode(Octet& x, DType dtype, uint2& codes) const {
    MultiplyAndFlip(x, 1 / kCodeHeadroom);
    Hadamard(x);
    const float step = MaxMagnitude(x) / kMaxCode;
    const bool has_codes = step != 0 && isfinite(step);
#pragma unroll
    for (float& value : x) {
      value = has_codes ? rintf(fminf(fmaxf(value / step, -kMaxCode), kMaxCode)) : 0;
    }
    codes = PackCodes([&](int i) { return static_cast<int>(x[i]); });
    Hadamard(x);
    const float max_scale = MaxDecoded(dtype) / MaxMagnitude(x);
    return isfinite(step) ? fminf(step * kCodeHeadroom, max_scale) : NAN;
  }

  // As DecodeHead. Sums of a group's codes fit in 16 bits, so each word carries two of them through
  // the transform: elements 0 and 2, 1 and 3, 4 and 6, or 5 and 7.
  __device__ __forceinline__ void Decode(uint2 codes, float scale, Octet& x) const {
    const auto even_codes = [](uint32_t word) {
      return ((word ^ 0x00800080U) & 0x00ff00ffU) - 0x00800080U;
    };
    const uint32_t a = even_codes(codes.x) + even_codes(codes.x >> 8);
    const uint32_t b = even_codes(codes.x) - even_codes(codes.x >> 8);
    const uint32_t c = even_codes(codes.y) + even_codes(codes.y >> 8);
    const uint32_t d = even_codes(codes.y) - even_codes(codes.y >> 8);
    uint32_t pairs[4] = {a + c, b + d, a - c, b - d};
#pragma unroll
    for (int stride = 1; stride < kGroupLanes; stride *= 2) {
      // A lane whose block is complete takes its own word, and adds nothing.
      const int distance = stride < block_lanes_ ? stride : 0;
      const uint32_t sign = (Index() & distance) != 0 ? -1 : min(distance, 1);
#pragma unroll
      for (uint32_t& pair : pairs) pair = sign * pair + __shfl_xor_sync(kAllLanes, pair, distance);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      // Each half becomes the low bits of a float, which is quicker than converting it.
      constexpr float kBias = 0x1p23F + 0x8000;
      const uint32_t halves = pairs[i] + 0x80008000U;
      const float low = __uint_as_float(__byte_perm(halves, 0x4b000000U, 0x7410));
      const float high = __uint_as_float(__byte_perm(halves, 0x4b000000U, 0x7432));
      x[i / 2 * 4 + i % 2] = __fmul_rn(low - 2 * kBias + high, norm_);
      x[i / 2 * 4 + i % 2 + 2] = __fmul_rn(low - high, norm_);
    }
    MultiplyAndFlip(x, scale);
  }

  // The low bytes of `code(0)` to `code(7)`.
  __device__ __forceinline__ static uint2 PackCodes(auto code) {
    const auto word = [&](int i) {
      return __byte_perm(__byte_perm(code(i), code(i + 1), 0x40),
                         __byte_perm(code(i + 2), code(i + 3), 0x40), 0x5410);
    };
    return {word(0), word(4)};
  }

  // Over the group. Magnitudes order as their bits do, with NaN last.
  __device__ __forceinline__ static float MaxMagnitude(const Octet& x) {
    uint32_t bits = 0;
#pragma unroll
    for (const float value : x) bits = max(bits, __float_as_uint(value) & 0x7fffffffU);
#pragma unroll
    for (int step = 1; step < kGroupLanes; step *= 2) {
      bits = max(bits, __shfl_xor_sync(kAllLanes, bits, step));
    }
    return __uint_as_float(bits);
  }

 private:
  __device__ static int Index() { return Lane() % kGroupLanes; }

  __device__ __forceinline__ static void MultiplyAndFlip(Octet& x, float factor) {
    // A lane's index changes the signs of its first four elements alike, and of its last four.
    const float factors[2] = {FlipsSign(8 * Index()) ? -factor : factor,
                              FlipsSign(8 * Index() + 4) ? -factor : factor};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      x[i] = __fmul_rn(x[i], FlipsSign(i) ? -factors[i / 4] : factors[i / 4]);
    }
  }

  // In the host's order, and so with its bits.
  __device__ __forceinline__ void Hadamard(Octet& x) const {
#pragma unroll
    for (int stride = 1; stride < 8; stride *= 2) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if ((i & stride) != 0) continue;
        const float low = x[i];
        x[i] = low + x[i + stride];
        x[i + stride] = low - x[i + stride];
      }
    }
#pragma unroll
    for (int stride = 1; stride < kGroupLanes; stride *= 2) {
      const float sign = (Index() & stride) != 0 ? -1 : 1;
#pragma unroll
      for (float& value : x) {
        const float other = __shfl_xor_sync(kAllLanes, value, stride);
        if (stride < block_lanes_) value = fmaf(sign, value, other);
      }
    }
#pragma unroll
    for (float& value : x) value = __fmul_rn(value, norm_);
  }

  int column_;
  // Of the block that it is in, or 0 past the head.
  int block_lanes_;
  float norm_;
};

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_CODING_CUH_
