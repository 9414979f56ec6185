// The chunked gated delta kernel for any GPU from sm_80, with mma.sync. block.cuh has the rest.
#include <cstdint>

#include "kernels/cuda/gated_delta/block.cuh"

namespace attnd::cuda {
namespace {

template <int kKeySize>
struct Ampere {
  // Strips share each read of shared memory, so a warp takes as many as its registers hold.
  static constexpr int kStateWarps = 4;
  static constexpr int kSolvers = 4;
  static constexpr int kMostStages = 6;

  static constexpr bool Takes(bool /*per_channel*/) { return true; }

  __device__ static void StartSolving() {}
  __device__ static void StartAdvancing() {}
  __device__ static void PublishWrites() {}

  // Barrier::Wait, whose instruction sleeps by itself, came with sm_90.
  __device__ __forceinline__ static void Await(Barrier& barrier, uint32_t parity) {
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.test_wait.parity.shared.b64 done, [%0], %1;\n"
        "@done bra end; nanosleep.u32 20; bra again; end: }" ::"r"(barrier.address()),
        "r"(parity)
        : "memory");
  }

  template <bool kOutputs, DType kDType, int kStrips, bool kPerChannel>
  __device__ __forceinline__ static void Advance(StateStrips<kDType, kKeySize, kStrips>& state,
                                                 Chunk<kDType, kKeySize, kPerChannel>& chunk,
                                                 const ChunkOutput& output, auto await_next,
                                                 auto release) {
    using Operand = Square<kDType>;
    Fragment<2 * kSide> products[kStrips] = {};
#pragma unroll
    for (int key = 0; key < kKeySize; key += kSide) {
      const Operand k = chunk.keys.Right(key, kK);
      const Operand q = kOutputs ? chunk.keys.Right(key, kQ) : k;
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        const Operand rounded(SquareOf(state[strip], key));
        rounded.AddProductTo(SquareOf(products[strip], kK * kSide), k);
        if (kOutputs) rounded.AddProductTo(SquareOf(products[strip], kQ * kSide), q);
      }
    }
    const auto values = state.ValuesOf(chunk);
    Operand residuals[kStrips];
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      residuals[strip] = values.Residual(strip, products[strip]);
      state.Decay(strip, chunk);
    }
    if constexpr (kOutputs) state.Output(chunk, products, residuals, output);
#pragma unroll
    for (int key = 0; key < kKeySize; key += kSide) {
      const Operand write = chunk.write.RightTransposed(key);
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        residuals[strip].AddProductTo(SquareOf(state[strip], key), write);
      }
    }
    release();
    await_next();
  }
};

}  // namespace

cudaError_t LaunchAmpereGatedDelta(const ChunkedLimits& limits, const GatedDeltaBatch& batch,
                                   cudaStream_t stream) {
  return LaunchChunked<Ampere>(limits, batch, stream);
}

}  // namespace attnd::cuda
