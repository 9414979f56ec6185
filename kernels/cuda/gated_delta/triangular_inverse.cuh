// The inverse of I - N for a strictly lower-triangular 64 x 64 matrix N, by one warpgroup.
//
// It works by blocks, whose inverse is [[A^-1, 0], [B^-1 C A^-1, B^-1]]. The shorter way, summing
// powers of N, is useless in 16 bits: when keys are alike, its terms reach 1e17 and cancel.
// Operands are float16 whatever the request's dtype, as they are near 1 and need the digits.
#ifndef ATTND_KERNELS_CUDA_GATED_DELTA_TRIANGULAR_INVERSE_CUH_
#define ATTND_KERNELS_CUDA_GATED_DELTA_TRIANGULAR_INVERSE_CUH_

#include <cstdint>

#include "kernels/cuda/fragment.cuh"
#include "kernels/cuda/hopper/sync.cuh"
#include "kernels/cuda/warp.cuh"

namespace attnd::cuda {

// The row of each of a thread's elements XOR its column: how large a diagonal block must be to hold
// it. Passing through a shuffle keeps a dozen masks made from it out of the chunk loop's registers.
class Apartness {
 public:
  __device__ int operator()(int half, int i) const {
    return first_ ^ 8 * half ^ (i / 2 * 8 + i % 2);
  }

 private:
  int first_ = __shfl_sync(kAllLanes, Fragment<16>::Row(0) ^ Fragment<16>::Column(0), Lane());
};

// A warp's 16 x 16 matrix in float16.
class Square {
 public:
  Square() = default;

  __device__ __forceinline__ explicit Square(const float* sums) {
#pragma unroll
    for (int i = 0; i < 4; ++i) pairs_[i] = PackPair<DType::kFloat16>(sums[2 * i], sums[2 * i + 1]);
  }

  __device__ __forceinline__ Square Transposed() const {
    Square result;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;"
          : "=r"(result.pairs_[i % 2 * 2 + i / 2])
          : "r"(pairs_[i]));
    }
    return result;
  }

  // Only the elements that join two neighbouring diagonal blocks of `size`, which is even.
  __device__ __forceinline__ Square Joining(int size, Apartness apart) const {
    Square result;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      result.pairs_[i] = (apart(i % 2, i / 2 * 2) & -size) == size ? pairs_[i] : 0;
    }
    return result;
  }

  // sums += this x other^T
  __device__ __forceinline__ void AddProductTo(float* sums, const Square& other) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float* d = sums + 4 * half;
      asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
          " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
          : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
          : "r"(pairs_[0]), "r"(pairs_[1]), "r"(pairs_[2]), "r"(pairs_[3]), "r"(other.pairs_[half]),
            "r"(other.pairs_[half + 2]));
    }
  }

 private:
  alignas(16) uint32_t pairs_[4];
};

// Where the warps leave their squares for one another, transposed: N's below the diagonal, and the
// inverse's on it.
struct SquareExchange {
  Square squares[10][kWarpSize];

  __device__ Square& At(int row, int column) {
    return squares[row * (row + 1) / 2 + column][Lane()];
  }
};

// Replaces a square of N on the diagonal by the inverse's, doubling the size of solved blocks.
__device__ __forceinline__ void InvertDiagonal(Fragment<16>& square) {
  const Square transposed = Square(square.values).Transposed();
  const Apartness apart;
  square.ForEach([&](float& value, int half, int i) {
    if (apart(half, i) != 1) value = apart(half, i) == 0 ? 1 : 0;
  });
#pragma unroll
  for (int size = 2; size < 16; size *= 2) {
    const Square inverse(square.values);
    float left[8] = {};
    inverse.AddProductTo(left, transposed.Joining(size, apart));
    Square(left).AddProductTo(square.values, inverse.Transposed());
  }
}

// Takes warp `warp`'s rows of N, whose diagonal is ignored, and calls `use(column, square)` on each
// square of its rows of the inverse T, from the right:
//   T[i, j] = (sum over k > j of T[i, k] N[k, j]) T[j, j]
template <typename Use>
__device__ __forceinline__ void InvertTriangular(const Fragment<64>& rows, int warp,
                                                 SquareExchange& exchange, int barrier, Use use) {
  const auto square_of = [&](int column) { return &rows.values[8 * column]; };
  Fragment<16> diagonal = {};
#pragma unroll
  for (int column = 0; column < 4; ++column) {
    if (column < warp) exchange.At(warp, column) = Square(square_of(column)).Transposed();
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (column == warp) diagonal.values[i] = square_of(column)[i];
    }
  }
  InvertDiagonal(diagonal);
  exchange.At(warp, warp) = Square(diagonal.values).Transposed();
  SyncNamed(barrier, kWarpgroupSize);

  Square solved[4];
#pragma unroll
  for (int column = 3; column >= 0; --column) {
    Fragment<16> square = column == warp ? diagonal : Fragment<16>{};
    if (column < 3 && column < warp) {
      float sum[8] = {};
#pragma unroll
      for (int k = 3; k > column; --k) solved[k].AddProductTo(sum, exchange.At(k, column));
      Square(sum).AddProductTo(square.values, exchange.At(column, column));
    }
    solved[column] = Square(square.values);
    use(16 * column, square);
  }
}

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_GATED_DELTA_TRIANGULAR_INVERSE_CUH_
