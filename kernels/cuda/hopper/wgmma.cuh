// Matrix products on a warpgroup's tensor cores: 64 rows, 16 in each warp. They run in the
// background and finish in the order they were started.
#ifndef ATTND_KERNELS_CUDA_HOPPER_WGMMA_CUH_
#define ATTND_KERNELS_CUDA_HOPPER_WGMMA_CUH_

#include <cstdint>

#include "kernels/cuda/fragment.cuh"
#include "kernels/cuda/hopper/shared_tile.cuh"
#include "kernels/cuda/hopper/wgmma_instructions.cuh"

namespace attnd::cuda {

inline constexpr int kWarpgroupRows = 64;
inline constexpr int kTermsPerWgmma = 16;

// Where an operand lies in a SharedTile. Addresses and strides are in units of 16 bytes.
class TileDescriptor {
 public:
  __device__ TileDescriptor(const void* start, int panel_bytes)
      : low_((SharedAddress(start) & 0x3ffff) >> 4 | panel_bytes >> 4 << 16) {}

  __device__ uint64_t At(int byte_offset) const {
    constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
    constexpr uint64_t kEightRowStride = uint64_t{kSwizzleBytes >> 4} << 32;
    return kSwizzle128 | kEightRowStride | (low_ + (byte_offset >> 4));
  }

 private:
  uint32_t low_;
};

// Stops the compiler from moving a use of these registers across this point.
template <int kColumns>
__device__ __forceinline__ void Pin(Fragment<kColumns>& sums) {
#pragma unroll
  for (int i = 0; i < kColumns / 2; ++i) asm volatile("" : "+f"(sums.values[i])::"memory");
}

__device__ __forceinline__ void BeginProduct() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void CommitProduct() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for the product into `sums`, leaving the kLater products started after it under way.
template <int kLater, int kColumns>
__device__ __forceinline__ void AwaitProduct(Fragment<kColumns>& sums) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kLater) : "memory");
  Pin(sums);
}

// Starts sums = a b^T for the 64 rows of `a` from `first_row`. Their first kHeld columns are read
// from `held` instead. `before(term)` runs before each instruction. A real branch in it would
// have ptxas wait for each.
template <int kHeld, DType kDType, int kRoom, int kRowsOfA, int kRowsOfB, int kTerms>
__device__ __forceinline__ void StartProductTransposed(Fragment<kRowsOfB>& sums,
                                                       const PackedFragment<kDType, kRoom>& held,
                                                       const SharedTile<kRowsOfA, kTerms>& a,
                                                       int first_row,
                                                       const SharedTile<kRowsOfB, kTerms>& b,
                                                       auto before) {
  static_assert(kHeld <= kRoom);
  const TileDescriptor left(a.pieces[0][first_row], a.kPanelBytes);
  const TileDescriptor right(b.pieces, b.kPanelBytes);
  BeginProduct();
#pragma unroll
  for (int term = 0; term < kTerms; term += kTermsPerWgmma) {
    before(term);
    const uint64_t of_b = right.At(b.OffsetOf(term));
    if (term >= kHeld) {
      WgmmaTransposed<kDType>(sums.values, left.At(a.OffsetOf(term)), of_b, term > 0);
    } else if constexpr (kHeld > 0) {
      WgmmaTransposed<kDType>(sums.values, &held.pairs[term / 4], of_b, term > 0);
    }
  }
  CommitProduct();
}

// Starts sums += a b, for the columns of `b` from panel `first_panel`.
template <DType kDType, int kTerms, int kColumns, int kColumnsOfB>
__device__ __forceinline__ void StartAddingProduct(Fragment<kColumns>& sums,
                                                   const PackedFragment<kDType, kTerms>& a,
                                                   const SharedTile<kTerms, kColumnsOfB>& b,
                                                   int first_panel = 0) {
  const TileDescriptor right(b.pieces[first_panel], b.kPanelBytes);
  Pin(sums);
  BeginProduct();
#pragma unroll
  for (int term = 0; term < kTerms; term += kTermsPerWgmma) {
    Wgmma<kDType>(sums.values, &a.pairs[term / 4], right.At(term * kLineBytes), true);
  }
  CommitProduct();
}

// The same, with the terms of `a` in one panel of shared memory.
template <DType kDType, int kTerms, int kColumns, int kColumnsOfB>
__device__ __forceinline__ void StartAddingProduct(Fragment<kColumns>& sums, TileDescriptor a,
                                                   const SharedTile<kTerms, kColumnsOfB>& b,
                                                   int first_panel) {
  // ptxas refuses more in a block of four warpgroups, whatever registers they claim.
  constexpr int kAtOnce = 128;
  const TileDescriptor right(b.pieces[first_panel], b.kPanelBytes);
  Pin(sums);
  BeginProduct();
#pragma unroll
  for (int term = 0; term < kTerms; term += kTermsPerWgmma) {
#pragma unroll
    for (int column = 0; column < kColumns; column += kAtOnce) {
      Wgmma<kDType>(reinterpret_cast<Fragment<kAtOnce>&>(sums.values[column / 2]).values,
                    a.At(2 * term), right.At(b.OffsetOf(column) + term * kLineBytes), true);
    }
  }
  CommitProduct();
}

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_HOPPER_WGMMA_CUH_
