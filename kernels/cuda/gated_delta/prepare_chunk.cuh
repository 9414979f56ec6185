#ifndef ATTND_KERNELS_CUDA_GATED_DELTA_PREPARE_CHUNK_CUH_
#define ATTND_KERNELS_CUDA_GATED_DELTA_PREPARE_CHUNK_CUH_

#include <cmath>
#include <cstdint>

#include "kernels/cuda/elements.cuh"
#include "kernels/cuda/gated_delta/chunk.cuh"
#include "kernels/cuda/gated_delta/gates.cuh"
#include "kernels/cuda/warp.cuh"

namespace attnd::cuda {

// One warp's work on a chunk before the tensor cores see it, two tokens to a lane.
class ChunkPreparation {
 public:
  // Reads the gates, which need not wait for the chunk's tiles.
  __device__ __forceinline__ ChunkPreparation(const GatedDeltaSequence& sequence, int state_head,
                                              int first_token)
      : sequence_(sequence) {
    // exp(-50) is nothing beside a float, and a larger sum would cost the differences their digits.
    constexpr float kMinG = -50;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = first_token + Token(i);
      live_[i] = sequence.IsLive(token);
      beta_[i] = live_[i] ? LoadGate(sequence.beta, token, state_head, 0, 1) : 0;
      const float g = live_[i] ? LoadGate(sequence.g, token, state_head, 0, 0) : 0;
      exponent_[i] = fmaxf(g, kMinG) * kLog2E;
    }
    float sum = exponent_[0] + exponent_[1];
#pragma unroll
    for (int step = 1; step < kWarpSize; step *= 2) {
      const float earlier = __shfl_up_sync(kAllLanes, sum, step);
      if (Lane() >= step) sum += earlier;
    }
    exponent_[0] = sum - exponent_[1];
    exponent_[1] = sum;
  }

  // Rows that are not live may hold anything, a neighbour's tokens too, and are replaced by zeros.
  template <DType kDType, int kSize, bool kOutputs>
  __device__ __forceinline__ void Finish(ChunkTiles<kSize, kOutputs>& tiles,
                                         ChunkFactors& factors) const {
    const float total = __shfl_sync(kAllLanes, exponent_[1], kWarpSize - 1);
    if (Lane() == 0) factors.state_decay = FastExp2(total);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int t = Token(i);
      if (!live_[i]) {
        tiles.k.ZeroRow(t);
        tiles.v.ZeroRow(t);
      }
      const float k_factor = sequence_.l2norm ? InverseNorm<kDType>(tiles.k, t) : 1;
      const float recall = sequence_.delta ? -k_factor : 0;
      const float decay = FastExp2(exponent_[i]);
      factors.row_exponent.values[t] = exponent_[i];
      factors.column_exponent.values[t] = exponent_[i] - log2f(k_factor);
      factors.beta.values[t] = beta_[i];
      factors.lower.values[t] = recall * beta_[i];
      factors.recall.values[t] = recall * decay;
      factors.update.values[t] = k_factor * FastExp2(total - exponent_[i]);
      if constexpr (kOutputs) {
        if (!live_[i]) tiles.q.ZeroRow(t);
        const float q_factor =
            sequence_.scale * (sequence_.l2norm ? InverseNorm<kDType>(tiles.q, t) : 1);
        factors.attend.values[t] = q_factor;
        factors.out.values[t] = q_factor * decay;
      }
    }
  }

 private:
  __device__ static int Token(int i) { return 2 * Lane() + i; }

  // 0 for a row of zeros, whose factor of 1000 could push its update out of float16.
  template <DType kDType, int kSize>
  __device__ __forceinline__ static float InverseNorm(const SharedTile<kChunkTokens, kSize>& tile,
                                                      int row) {
    float even = 0;
    float odd = 0;
#pragma unroll 2
    for (int piece = 0; piece < kSize / 8; ++piece) {
      // Each lane starts at another piece, and so in other banks.
      float values[8];
      UnpackVector<kDType>(tile.pieces[piece / 8][row][(piece + Lane()) % 8], values);
#pragma unroll
      for (int i = 0; i < 8; i += 2) {
        even = fmaf(values[i], values[i], even);
        odd = fmaf(values[i + 1], values[i + 1], odd);
      }
    }
    return even + odd == 0 ? 0 : rsqrtf(even + odd + kL2NormEpsilon);
  }

  const GatedDeltaSequence& sequence_;
  bool live_[2] = {};
  float beta_[2] = {};
  // G log2(e)
  float exponent_[2] = {};
};

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_GATED_DELTA_PREPARE_CHUNK_CUH_
