// The chunked gated delta kernel for sm_90, whose state's products are wgmma. block.cuh has the
// rest.
#include <cstdint>

#include "kernels/cuda/gated_delta/block.cuh"
#include "kernels/cuda/hopper/wgmma.cuh"

namespace attnd::cuda {
namespace {

// d = a b^T, for the 16 or 32 rows of b.
template <DType kDType, int kCount>
__device__ __forceinline__ void NarrowWgmma(float (&d)[kCount], const uint32_t* a, uint64_t b,
                                            bool add) {
#define ATTND_SLOTS_8 "%0,%1,%2,%3,%4,%5,%6,%7"
  if constexpr (kCount == 8) {
    ATTND_WGMMA(16, 8, "{%8, %9, %10, %11}, %12, add, 1, 1, 0", ATTND_REGISTERS_OF_A, "l"(b))
  } else {
    static_assert(kCount == 16);
    ATTND_WGMMA(32, 16, "{%16, %17, %18, %19}, %20, add, 1, 1, 0", ATTND_REGISTERS_OF_A, "l"(b))
  }
#undef ATTND_SLOTS_8
}

template <int kKeySize, bool kOutputs>
struct Hopper {
  static constexpr bool kPaired = !kOutputs && HopperPairsSummaries(kKeySize);
  // One strip each, or two if paired. While the tensor cores have one warpgroup's products, the
  // other can go on.
  static constexpr int kStateWarps = SliceColumns(kKeySize) / kSide;
  // Enough that none need load ahead, unless the state needs their registers.
  static constexpr int kSolvers = kPaired ? 4 : 8;
  static constexpr int kMaxStages = 12;

  // With so little to do, two of the other kernel's smaller blocks on a multiprocessor are faster.
  static constexpr bool Takes(bool per_channel) { return per_channel || kKeySize > 64; }

  static constexpr int kSolverRegisters = kStateWarps == 4 ? 128 : 112;
  static constexpr int kStateRegisters = kStateWarps == 4 ? 248 : 144;
  __device__ static void StartSolving() { GiveUpRegisters<kPaired ? 104 : kSolverRegisters>(); }
  __device__ static void StartAdvancing() { ClaimRegisters<kPaired ? 200 : kStateRegisters>(); }
  __device__ static void PublishWrites() { FenceSharedWrites(); }
  __device__ static void Await(Barrier& barrier, uint32_t parity) { barrier.Wait(parity); }

  template <DType kDType, int kStrips, bool kPerChannel>
  __device__ __forceinline__ static void Advance(StateStrips<kDType, kKeySize, kStrips>& state,
                                                 Chunk<kDType, kKeySize, kPerChannel>& chunk,
                                                 const ChunkOutput& output, auto await_next,
                                                 auto release) {
    const TileDescriptor keys(chunk.keys.pieces, chunk.keys.kPanelBytes);
    const TileDescriptor write(chunk.write.pieces, chunk.write.kPanelBytes);
    Fragment<kOutputs ? 2 * kSide : kSide> products[kStrips];
    Square<kDType> residuals[kStrips];
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      PackedFragment<kDType, kKeySize> rounded;
      rounded.Pack(state[strip]);
      BeginProduct();
#pragma unroll
      for (int key = 0; key < kKeySize; key += kSide) {
        NarrowWgmma<kDType>(products[strip].values, &rounded.pairs[key / 4],
                            keys.At(chunk.keys.OffsetOf(key)), key > 0);
      }
      CommitProduct();
      // This strip needs no wait. But unless one comes between a product and the next use of the
      // state, ptxas adds one that waits for everything.
      asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
      state.Decay(strip, chunk);
      Pin(state[strip]);
      if (strip + 1 == kStrips) await_next();
      AwaitProduct<0>(products[strip]);

      residuals[strip] = state.ValuesOf(chunk).Residual(strip, products[strip]);
      BeginProduct();
      Wgmma<kDType>(state[strip].values, residuals[strip].pairs, write.At(0), true);
      CommitProduct();
    }
    if constexpr (kOutputs) state.Output(chunk, products, residuals, output);
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) AwaitProduct<0>(state[strip]);
    release();
  }
};

}  // namespace

cudaError_t LaunchHopperGatedDelta(const ChunkedLimits& limits, const GatedDeltaBatch& batch,
                                   cudaStream_t stream) {
  return LaunchChunked<Hopper>(limits, batch, stream);
}

}  // namespace attnd::cuda
