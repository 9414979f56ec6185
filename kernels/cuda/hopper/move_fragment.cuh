// Moves a warp's PackedFragment between its registers and a SharedTile, 16 x 16 at a time.
#ifndef ATTND_KERNELS_CUDA_HOPPER_MOVE_FRAGMENT_CUH_
#define ATTND_KERNELS_CUDA_HOPPER_MOVE_FRAGMENT_CUH_

#include <cstdint>

#include "kernels/cuda/fragment.cuh"
#include "kernels/cuda/hopper/shared_tile.cuh"

namespace attnd::cuda {

template <DType kDType, int kColumns, typename Tile>
__device__ __forceinline__ void StoreFragment(const PackedFragment<kDType, kColumns>& fragment,
                                              Tile& tile, int first_row, int first_column,
                                              unsigned lane = Lane()) {
#pragma unroll
  for (int column = 0; column < kColumns; column += 16) {
    const uint32_t* pairs = &fragment.pairs[column / 4];
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     tile.SquareAddress(first_row, first_column + column, lane)),
                 "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
                 : "memory");
  }
}

template <DType kDType, int kColumns, typename Tile>
__device__ __forceinline__ void LoadFragment(PackedFragment<kDType, kColumns>& fragment, Tile& tile,
                                             int first_row, unsigned lane) {
#pragma unroll
  for (int column = 0; column < kColumns; column += 16) {
    uint32_t* pairs = &fragment.pairs[column / 4];
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(tile.SquareAddress(first_row, column, lane))
                 : "memory");
  }
}

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_HOPPER_MOVE_FRAGMENT_CUH_
