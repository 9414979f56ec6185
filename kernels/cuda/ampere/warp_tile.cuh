// Tiles that one warp copies into shared memory and multiplies, with the instructions of sm_80.
#ifndef ATTND_KERNELS_CUDA_AMPERE_WARP_TILE_CUH_
#define ATTND_KERNELS_CUDA_AMPERE_WARP_TILE_CUH_

#include <cstdint>

#include "kernels/cuda/fragment.cuh"
#include "kernels/cuda/warp.cuh"

namespace attnd::cuda {

// A matrix of 16-bit elements. Each row's 16-byte pieces are permuted, so that a column of eight
// lies in all 32 banks.
template <int kRows, int kColumns>
struct alignas(128) WarpTile {
  static_assert(kRows % 16 == 0 && kColumns % 64 == 0);
  static constexpr int kPieces = kColumns / 8;

  uint4 pieces[kRows][kPieces];

  // Starts copying each row from `row_of(row)`, as far as `bytes`. Rows whose bit is not in `rows`,
  // and what lies past `bytes`, become zeros without being read.
  template <typename RowOf>
  __device__ __forceinline__ void Load(uint32_t rows, int bytes, RowOf row_of) {
    const int piece = Lane() % kPieces;
    if (16 * piece >= bytes) rows = 0;
#pragma unroll
    for (int first = 0; first < kRows; first += kWarpSize / kPieces) {
      const int row = first + Lane() / kPieces;
      asm volatile(
          "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(Address(row, piece)),
          "l"(row_of(row) + 16 * piece), "r"((rows >> row & 1) * 16)
          : "memory");
    }
  }

  __device__ uint32_t Address(int row, int piece) const {
    return SharedAddress(&pieces[row][piece ^ (row & 7)]);
  }
};

// Makes one group of this thread's copies since the last.
__device__ __forceinline__ void EndCopyGroup() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until the warp's copies have landed, but for the latest kPending groups.
template <int kPending>
__device__ __forceinline__ void AwaitCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
  __syncwarp();
}

// Four 8 x 8 matrices. Each lane gives the address of one of their rows.
template <bool kTransposed>
__device__ __forceinline__ void LoadMatrices(uint32_t (&pairs)[4], uint32_t address) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(address)
                 : "memory");
  }
}

// sums += left x right, all 16 x 16.
template <DType kDType>
// NOLINTNEXTLINE(readability-non-const-parameter): the assembly writes to it.
__device__ __forceinline__ void AddSquareProduct(float* sums, const uint32_t* left,
                                                 const uint32_t (&right)[4]) {
#define ATTND_MMA(type)                                                            \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                       \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"       \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                 \
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[first]), \
        "r"(right[first + 1]))
#pragma unroll
  for (int first = 0; first < 4; first += 2, sums += 4) {
    if constexpr (kDType == DType::kFloat16) {
      ATTND_MMA("f16");
    } else {
      ATTND_MMA("bf16");
    }
  }
#undef ATTND_MMA
}

// sums += left x right^T
template <DType kDType, int kColumns, int kDepth>
__device__ __forceinline__ void AddProductTransposed(Fragment<kColumns>& sums,
                                                     const WarpTile<16, kDepth>& left,
                                                     const WarpTile<kColumns, kDepth>& right) {
#pragma unroll
  for (int piece = 0; piece < kDepth / 8; piece += 2) {
    uint32_t left_pairs[4];
    LoadMatrices<false>(left_pairs, left.Address(Lane() % 16, piece + Lane() / 16));
#pragma unroll
    for (int column = 0; column < kColumns; column += 16) {
      uint32_t right_pairs[4];
      LoadMatrices<false>(right_pairs, right.Address(column + Lane() % 8 + Lane() / 16 * 8,
                                                     piece + Lane() / 8 % 2));
      AddSquareProduct<kDType>(&sums.values[column / 2], left_pairs, right_pairs);
    }
  }
}

// sums += left x right
template <DType kDType, int kColumns, int kDepth>
__device__ __forceinline__ void AddProduct(Fragment<kColumns>& sums,
                                           const PackedFragment<kDType, kDepth>& left,
                                           const WarpTile<kDepth, kColumns>& right) {
#pragma unroll
  for (int row = 0; row < kDepth; row += 16) {
#pragma unroll
    for (int column = 0; column < kColumns; column += 16) {
      uint32_t right_pairs[4];
      LoadMatrices<true>(right_pairs, right.Address(row + Lane() % 16, column / 8 + Lane() / 16));
      AddSquareProduct<kDType>(&sums.values[column / 2], &left.pairs[row / 4], right_pairs);
    }
  }
}

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_AMPERE_WARP_TILE_CUH_
