#ifndef ATTND_KERNELS_CUDA_GATED_DELTA_TOKEN_TILE_CUH_
#define ATTND_KERNELS_CUDA_GATED_DELTA_TOKEN_TILE_CUH_

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/ampere/async_copy.cuh"
#include "kernels/cuda/ampere/warp_tile.cuh"
#include "kernels/cuda/gated_delta/segment.cuh"
#include "kernels/cuda/gated_delta/square.cuh"
#include "kernels/cuda/hopper/shared_tile.cuh"

namespace attnd::cuda {

// kParts matrices in shared memory, one under another, that have a row for each of 16 tokens. A
// warp moves them by squares, each named by its first column.
template <DType kDType, int kColumns, int kParts = 1>
struct TokenTile : SharedTile<kParts * kSide, kColumns> {
  // Starts copying tokens from `first_token`. Those whose bit of `live` is 0, and what lies past a
  // head's end, become zeros without being read.
  __device__ __forceinline__ void Fill(HeadTokens rows, int first_token, uint32_t live,
                                       int part = 0) {
    const int token = Lane() / 8;
    const int column = Lane() % 8 * 8;
    const std::byte* from = rows.Row(first_token + token) + 2 * column;
    const auto copy = [&](auto wanted) {
#pragma unroll
      for (int first = 0; first < kSide; first += 4, from += 4 * rows.stride) {
#pragma unroll
        for (int panel = 0; panel < kColumns; panel += kPanelColumns) {
          StartCopy<16>(Address(part * kSide + (first & 8), panel, token + first % 8, column),
                        from + 2 * panel, wanted(first, panel));
        }
      }
    };
    // The usual case takes half the instructions.
    if (live == kAllLanes && rows.bytes >= 2 * kColumns) return copy([](int, int) { return true; });
    copy([&](int first, int panel) {
      return 2 * panel < ((live >> token & 1 << first) != 0 ? rows.bytes - 2 * column : 0);
    });
  }

  // These two are the same square, with its registers in the order that each operand wants.
  __device__ __forceinline__ Square<kDType> Left(int column, int part = 0) const {
    Square<kDType> square;
    LoadMatrices<false>(square.pairs, DownThenAcross(column, part));
    return square;
  }
  __device__ __forceinline__ Square<kDType> Right(int column, int part = 0) const {
    return AsRight<false>(Address(part * kSide, column, Lane() % 8 + Lane() / 16 * 8, Lane() & 8));
  }

  __device__ __forceinline__ Square<kDType> RightTransposed(int column, int part = 0) const {
    return AsRight<true>(DownThenAcross(column, part));
  }

  __device__ __forceinline__ void Write(const Square<kDType>& square, int column, int part = 0) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     DownThenAcross(column, part)),
                 "r"(square.pairs[0]), "r"(square.pairs[1]), "r"(square.pairs[2]),
                 "r"(square.pairs[3])
                 : "memory");
#else
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      At<uint32_t>(part * kSide + i % 2 * 8, column + i / 2 * 8, Sums::Row(0), Sums::Column(0)) =
          square.pairs[i];
    }
#endif
  }

  // What lies `row` rows and `column` columns past [first_row, first_column]. The first row is a
  // multiple of 8, and the two columns have no bit in common. They are kept apart so that the first
  // become part of the instruction.
  template <typename T>
  __device__ T& At(int first_row, int first_column, int row, int column) {
    return *reinterpret_cast<T*>(reinterpret_cast<std::byte*>(this) +
                                 Offset(first_row, first_column, row, column));
  }

 private:
  __device__ static uint32_t Offset(unsigned first_row, unsigned first_column, unsigned row,
                                    unsigned column) {
    constexpr unsigned kPanelBytes = kParts * kSide * kLineBytes;
    const uint32_t own = column / kPanelColumns * kPanelBytes + row * kLineBytes +
                         (column % kPanelColumns * 2 ^ row % 8 * 16);
    return first_column / kPanelColumns * kPanelBytes + first_row * kLineBytes +
           (own ^ first_column % kPanelColumns * 2);
  }

  __device__ uint32_t Address(int first_row, int first_column, int row, int column) const {
    return SharedAddress(this) + Offset(first_row, first_column, row, column);
  }

  __device__ uint32_t DownThenAcross(int column, int part) const {
    return Address(part * kSide, column, Lane() % 16, Lane() / 16 * 8);
  }

  template <bool kTransposed>
  __device__ __forceinline__ static Square<kDType> AsRight(uint32_t address) {
    uint32_t words[4];
    LoadMatrices<kTransposed>(words, address);
    return Square<kDType>::FromRight({words[0], words[1], words[2], words[3]});
  }
};

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_GATED_DELTA_TOKEN_TILE_CUH_
