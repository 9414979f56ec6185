// A warp's 16 x 16 matrices, in registers, and their products by mma.sync.
#ifndef ATTND_KERNELS_CUDA_GATED_DELTA_SQUARE_CUH_
#define ATTND_KERNELS_CUDA_GATED_DELTA_SQUARE_CUH_

#include <cstdint>

#include "kernels/cuda/ampere/warp_tile.cuh"
#include "kernels/cuda/fragment.cuh"

namespace attnd::cuda {

inline constexpr int kSide = 16;

// Sums in float32.
using Sums = Fragment<kSide>;

// The sums of the square of `matrix` that starts at `column`.
template <int kColumns>
__device__ __forceinline__ float* SquareOf(Fragment<kColumns>& matrix, int column) {
  return &matrix.values[column / 2];
}

// A number for each of a lane's rows of a square, and for each of its columns.
struct PerRow {
  float at[2];
};

struct alignas(16) PerColumn {
  __device__ __forceinline__ void Scale(float* sums) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i] *= at[i / 4 * 2 + i % 2];
  }

  float at[4];
};

// The row of each of a lane's elements XOR its column: how large a diagonal block must be to hold
// it. Passing through a shuffle keeps a dozen masks made from it out of the chunk loop's registers.
class Apartness {
 public:
  __device__ int operator()(int half, int i) const {
    return first_ ^ 8 * half ^ (i / 2 * 8 + i % 2);
  }

 private:
  int first_ = __shfl_sync(kAllLanes, Sums::Row(0) ^ Sums::Column(0), Lane());
};

// Half of an AddSquareProduct, for 8 columns.
template <DType kDType>
__device__ __forceinline__ void AddHalfProduct(float (&sums)[4], const uint32_t (&left)[4],
                                               uint32_t first_terms, uint32_t last_terms) {
  // The compiler drops the other half, which nothing reads.
  float both[8] = {sums[0], sums[1], sums[2], sums[3]};
  AddSquareProduct<kDType>(both, left, {first_terms, last_terms, 0, 0});
#pragma unroll
  for (int i = 0; i < 4; ++i) sums[i] = both[i];
}

// An operand in 16 bits.
template <DType kDType>
struct Square : PackedFragment<kDType, kSide> {
  using PackedFragment<kDType, kSide>::pairs;

  Square() = default;

  // Rounds one square of a Fragment.
  __device__ __forceinline__ explicit Square(const float* sums) {
#pragma unroll
    for (int i = 0; i < 4; ++i) pairs[i] = PackPair<kDType>(sums[2 * i], sums[2 * i + 1]);
  }

  __device__ __forceinline__ static Square Of(Sums exact) { return Square(exact.values); }

  // A right operand wants its registers in another order, in which it is best kept in memory.
  __device__ __forceinline__ static Square FromRight(uint4 words) {
    Square result;
    result.pairs[0] = words.x;
    result.pairs[1] = words.z;
    result.pairs[2] = words.y;
    result.pairs[3] = words.w;
    return result;
  }
  __device__ uint4 AsRight() const { return {pairs[0], pairs[2], pairs[1], pairs[3]}; }

  __device__ __forceinline__ Square Transposed() const {
    Square result;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;"
          : "=r"(result.pairs[i % 2 * 2 + i / 2])
          : "r"(pairs[i]));
    }
    return result;
  }

  // sums += this x right^T
  __device__ __forceinline__ void AddProductTo(float* sums, const Square& right) const {
    const uint4 words = right.AsRight();
    AddSquareProduct<kDType>(sums, pairs, {words.x, words.y, words.z, words.w});
  }
};

// An operand with twice the digits: a Square, and what rounding it left out.
template <DType kDType>
struct SplitSquare {
  __device__ __forceinline__ static SplitSquare Of(Sums exact) {
    const Square<kDType> rounded(exact.values);
    exact.ForEach([&](float& value, int half, int i) { value -= rounded(half, i); });
    return {rounded, Square<kDType>(exact.values)};
  }

  __device__ __forceinline__ void AddProductTo(float* sums, const SplitSquare& right) const {
    rounded.AddProductTo(sums, right.rest);
    AddProductTo(sums, right.rounded);
  }

  __device__ __forceinline__ void AddProductTo(float* sums, const Square<kDType>& right) const {
    rest.AddProductTo(sums, right);
    rounded.AddProductTo(sums, right);
  }

  Square<kDType> rounded;
  Square<kDType> rest;
};

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_GATED_DELTA_SQUARE_CUH_
