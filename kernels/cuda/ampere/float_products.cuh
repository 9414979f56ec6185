// The products of warp_tile.cuh in float32, and as accurate.
//
// The tensor cores take 11 bits of significand (tf32). So each factor is split in two, and three of
// the four products of the parts are added up. The tensor cores also round their sums towards zero,
// an error that grows with every term. So they sum only a few terms, and ordinary adds do the rest.
#ifndef ATTND_KERNELS_CUDA_AMPERE_FLOAT_PRODUCTS_CUH_
#define ATTND_KERNELS_CUDA_AMPERE_FLOAT_PRODUCTS_CUH_

#include <cstdint>

#include "kernels/cuda/ampere/warp_tile.cuh"
#include "kernels/cuda/fragment.cuh"

namespace attnd::cuda {

struct SplitFloat {
  __device__ __forceinline__ static SplitFloat Of(uint32_t bits) {
    constexpr uint32_t kLowBits = 0x1fff;
    const uint32_t high = (bits + kLowBits / 2 + 1) & ~kLowBits;
    return {high, __float_as_uint(__uint_as_float(bits) - __uint_as_float(high))};
  }

  uint32_t high;
  uint32_t low;
};

// A left operand. A thread's two adjacent columns stand for terms that are 4 apart, and AddProduct
// reads the right operand's rows to match.
template <int kColumns>
struct PackedFragment<DType::kFloat32, kColumns> {
  SplitFloat parts[kColumns / 8][4];

  __device__ __forceinline__ void Pack(const Fragment<kColumns>& source) {
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) {
      parts[i / 4][i % 2 * 2 + i / 2 % 2] = SplitFloat::Of(__float_as_uint(source.values[i]));
    }
  }
};

// sums += left x right, of 16 x 8 and 8 x 8.
__device__ __forceinline__ void AddSplitProduct(float (&sums)[4], const SplitFloat (&left)[4],
                                                SplitFloat first, SplitFloat second) {
#define ATTND_MMA(of_left, of_right)                                                            \
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"                                      \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                        \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                              \
      : "r"(left[0].of_left), "r"(left[1].of_left), "r"(left[2].of_left), "r"(left[3].of_left), \
        "r"(first.of_right), "r"(second.of_right))
  ATTND_MMA(low, high);
  ATTND_MMA(high, low);
  ATTND_MMA(high, high);
#undef ATTND_MMA
}

// sums += left x right^T. A float takes two of a WarpTile's columns.
template <DType kDType, int kStrips, int kColumns, int kRows, int kDepth>
  requires(kDType == DType::kFloat32)
__device__ __forceinline__ void AddProductTransposed(Fragment<kColumns> (&sums)[kStrips],
                                                     const WarpTile<kRows, kDepth>& left,
                                                     int first_row,
                                                     const WarpTile<kColumns, kDepth>& right) {
  // Unrolled, it would have ptxas start more sums at once than there are registers for.
#pragma unroll 1
  for (unsigned term = 0; term < kDepth; term += 32) {
    SplitFloat left_parts[kStrips][2][4];
#pragma unroll
    for (int i = 0; i < 2 * kStrips; ++i) {
      uint32_t words[4];
      left.ReadSquare(words, first_row + i / 2 * 16, term + i % 2 * 16);
#pragma unroll
      for (int word = 0; word < 4; ++word)
        left_parts[i / 2][i % 2][word] = SplitFloat::Of(words[word]);
    }
#pragma unroll
    for (int row = 0; row < kColumns; row += 8) {
      uint32_t words[4];
      LoadMatrices<false>(words, right.Address(row, term, Lane() % 8, Lane() / 8));
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        float few[4] = {};
        AddSplitProduct(few, left_parts[strip][0], SplitFloat::Of(words[0]),
                        SplitFloat::Of(words[1]));
        AddSplitProduct(few, left_parts[strip][1], SplitFloat::Of(words[2]),
                        SplitFloat::Of(words[3]));
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[strip].values[row / 2 + i] += few[i];
      }
    }
  }
}

// sums += left x right
template <int kStrips, int kColumns, int kDepth>
__device__ __forceinline__ void AddProduct(
    Fragment<kColumns> (&sums)[kStrips],
    const PackedFragment<DType::kFloat32, kDepth> (&left)[kStrips],
    const WarpTile<kDepth, 2 * kColumns>& right) {
#pragma unroll
  for (int column = 0; column < kColumns; column += 8) {
    float few[kStrips][4] = {};
#pragma unroll
    for (int term = 0; term < kDepth; term += 8) {
      const auto read = [&](int row) {
        uint32_t bits = 0;
        const uint32_t piece = right.Address(term, 2 * column, Lane() % 4 * 2 + row, Lane() / 16);
        asm volatile("ld.shared.b32 %0, [%1];"
                     : "=r"(bits)
                     : "r"(piece + Lane() / 4 % 4 * 4)
                     : "memory");
        return SplitFloat::Of(bits);
      };
      const SplitFloat first = read(0);
      const SplitFloat second = read(1);
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        AddSplitProduct(few[strip], left[strip].parts[term / 8], first, second);
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * kStrips; ++i)
      sums[i / 4].values[column / 2 + i % 4] += few[i / 4][i % 4];
  }
}

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_AMPERE_FLOAT_PRODUCTS_CUH_
