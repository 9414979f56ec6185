// The chunked gated delta kernel for any GPU from sm_80, with mma.sync. block.cuh has the rest.
#include <cstdint>

#include "kernels/cuda/gated_delta/advance.cuh"
#include "kernels/cuda/gated_delta/block.cuh"

namespace attnd::cuda {
namespace {

template <int kKeySize, bool kOutputs>
struct Ampere {
  static constexpr bool kPaired = false;
  // Strips share each read of shared memory, so a warp takes as many as its registers hold.
  static constexpr int kStateWarps = 4;
  static constexpr int kSolvers = 4;
  static constexpr int kMaxStages = 6;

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

  template <DType kDType, int kStrips, bool kPerChannel>
  __device__ __forceinline__ static void Advance(StateStrips<kDType, kKeySize, kStrips>& state,
                                                 Chunk<kDType, kKeySize, kPerChannel>& chunk,
                                                 const ChunkOutput& output, auto await_next,
                                                 auto release) {
    AdvanceWarp<kOutputs>(state, chunk, output);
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
