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

template <int kKeySize>
struct Hopper {
  // One strip each. While the tensor cores have one warpgroup's products, the other can go on.
  static constexpr int kStateWarps = SliceColumns(kKeySize) / kSide;
  // Enough that none need load ahead.
  static constexpr int kSolvers = 8;
  static constexpr int kMostStages = 12;

  // With so little to do, two of the other kernel's smaller blocks on a multiprocessor are faster.
  static constexpr bool Takes(bool per_channel) { return per_channel || kKeySize > 64; }

  __device__ static void StartSolving() { GiveUpRegisters<kStateWarps == 4 ? 128 : 112>(); }
  __device__ static void StartAdvancing() { ClaimRegisters<kStateWarps == 4 ? 248 : 144>(); }
  __device__ static void PublishWrites() { FenceSharedWrites(); }
  __device__ static void Await(Barrier& barrier, uint32_t parity) { barrier.Wait(parity); }

  template <bool kOutputs, DType kDType, bool kPerChannel>
  __device__ __forceinline__ static void Advance(StateStrips<kDType, kKeySize, 1>& state,
                                                 Chunk<kDType, kKeySize, kPerChannel>& chunk,
                                                 const ChunkOutput& output, auto await_next,
                                                 auto release) {
    Fragment<kOutputs ? 2 * kSide : kSide> products[1];
    PackedFragment<kDType, kKeySize> rounded;
    rounded.Pack(state[0]);
    const TileDescriptor keys(chunk.keys.pieces, chunk.keys.kPanelBytes);
    BeginProduct();
#pragma unroll
    for (int key = 0; key < kKeySize; key += kSide) {
      NarrowWgmma<kDType>(products[0].values, &rounded.pairs[key / 4],
                          keys.At(chunk.keys.OffsetOf(key)), key > 0);
    }
    CommitProduct();
    // This waits for nothing. But unless some wait comes between a product and the next use of the
    // state, ptxas adds one that waits for everything.
    asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
    state.Decay(0, chunk);
    Pin(state[0]);
    await_next();
    AwaitProduct<0>(products[0]);

    const Square<kDType> residuals[1] = {state.ValuesOf(chunk).Residual(0, products[0])};
    const TileDescriptor write(chunk.write.pieces, chunk.write.kPanelBytes);
    BeginProduct();
    Wgmma<kDType>(state[0].values, residuals[0].pairs, write.At(0), true);
    CommitProduct();
    if constexpr (kOutputs) state.Output(chunk, products, residuals, output);
    AwaitProduct<0>(state[0]);
    release();
  }
};

}  // namespace

cudaError_t LaunchHopperGatedDelta(const ChunkedLimits& limits, const GatedDeltaBatch& batch,
                                   cudaStream_t stream) {
  return LaunchChunked<Hopper>(limits, batch, stream);
}

}  // namespace attnd::cuda
