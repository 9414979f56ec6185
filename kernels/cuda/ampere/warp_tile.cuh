// Tiles in shared memory, and one warp's products of them, with the instructions of sm_80.
#ifndef ATTND_KERNELS_CUDA_AMPERE_WARP_TILE_CUH_
#define ATTND_KERNELS_CUDA_AMPERE_WARP_TILE_CUH_

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/ampere/async_copy.cuh"
#include "kernels/cuda/fragment.cuh"
#include "kernels/cuda/warp.cuh"
#include "kernels/integer_math.h"

namespace attnd::cuda {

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

// A matrix of 16-bit elements, in panels of 64 columns. The 16-byte pieces of each panel's rows are
// permuted, so that a column of eight lies in all 32 banks.
template <int kRows, int kColumns>
struct alignas(128) WarpTile {
  static_assert(kRows % 16 == 0 && kColumns % 16 == 0);
  static constexpr int kPanels = CeilDiv(kColumns, 64);

  uint4 pieces[kPanels][kRows][8];

  // kThreads threads start copying each row from `row_of(row)`, in order, as far as `bytes`. Rows
  // that are not `live(row)`, and what lies past `bytes`, become zeros without being read.
  // A cache policy may follow.
  template <int kThreads, typename Live, typename RowOf>
  __device__ __forceinline__ void Load(int thread, int bytes, Live live, RowOf row_of,
                                       auto... policy) {
    const int piece = thread & 7;
#pragma unroll
    for (int first = 0; first < kRows; first += kThreads / 8) {
      const int row = first + (thread >> 3);
      const std::byte* from = row_of(row) + 16 * piece;
      const bool wanted = live(row);
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        StartCopy<16>(Address(first & ~7, 64 * panel, (first & 7) + (thread >> 3), piece),
                      from + 128 * panel, wanted && 16 * piece < bytes - 128 * panel, policy...);
      }
    }
  }

  // Of the piece that lies `row` rows and `piece` pieces past [first_row, first_column]. Those are
  // multiples of 8 and 16, and kept apart so that they become part of the instruction.
  __device__ uint32_t Address(int first_row, int first_column, int row, int piece) const {
    const uint32_t own = row * 128 + (piece ^ (row & 7)) * 16;
    return SharedAddress(pieces[first_column / 64][first_row]) + (own ^ first_column % 64 * 2);
  }

  // A 16 x 16 square, as a Fragment's pairs or, with kTransposed, as a right operand.
  template <bool kTransposed = false>
  __device__ __forceinline__ void ReadSquare(uint32_t (&pairs)[4], int first_row,
                                             int first_column) const {
    LoadMatrices<kTransposed>(pairs, Address(first_row, first_column, Lane() % 16, Lane() / 16));
  }
};

// One for elements of any float dtype.
template <DType kDType, int kRows, int kColumns>
using WarpTileOf = WarpTile<kRows, kColumns * BitsPerElement(kDType) / 16>;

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

// In both of these, kStrips strips of 16 rows share each read of `right`.

// sums += left x right^T, for the rows of `left` from `first_row`.
template <DType kDType, int kStrips, int kColumns, int kRows, int kDepth>
  requires(kDType != DType::kFloat32)
__device__ __forceinline__ void AddProductTransposed(Fragment<kColumns> (&sums)[kStrips],
                                                     const WarpTile<kRows, kDepth>& left,
                                                     int first_row,
                                                     const WarpTile<kColumns, kDepth>& right) {
#pragma unroll
  for (int term = 0; term < kDepth; term += 16) {
    uint32_t left_pairs[kStrips][4];
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      left.ReadSquare(left_pairs[strip], first_row + 16 * strip, term);
    }
#pragma unroll
    for (int row = 0; row < kColumns; row += 16) {
      uint32_t right_pairs[4];
      LoadMatrices<false>(right_pairs,
                          right.Address(row, term, Lane() % 8 + Lane() / 16 * 8, Lane() / 8 % 2));
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        AddSquareProduct<kDType>(&sums[strip].values[row / 2], left_pairs[strip], right_pairs);
      }
    }
  }
}

// sums += left x right
template <DType kDType, int kStrips, int kColumns, int kDepth>
  requires(kDType != DType::kFloat32)
__device__ __forceinline__ void AddProduct(Fragment<kColumns> (&sums)[kStrips],
                                           const PackedFragment<kDType, kDepth> (&left)[kStrips],
                                           const WarpTile<kDepth, kColumns>& right) {
#pragma unroll
  for (int term = 0; term < kDepth; term += 16) {
#pragma unroll
    for (int column = 0; column < kColumns; column += 16) {
      uint32_t right_pairs[4];
      right.template ReadSquare<true>(right_pairs, term, column);
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        AddSquareProduct<kDType>(&sums[strip].values[column / 2], &left[strip].pairs[term / 4],
                                 right_pairs);
      }
    }
  }
}

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_AMPERE_WARP_TILE_CUH_
