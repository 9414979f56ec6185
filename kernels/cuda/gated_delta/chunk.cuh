// One chunk of 64 tokens in shared memory, and the algebra that the chunked kernel does on it.
//
// Let G[t] be the sum of g up to token t of the chunk, D[t, j] = exp(G[t] - G[j]), and S the state
// before it. With tokens as rows, the chunk's updates U solve a unit lower-triangular system:
//
//   (I + L) U = beta (V - exp(G) K S)     L[t, j] = beta[t] D[t, j] k[t].k[j]   for j < t
//   out = exp(G) Q S + A U                A[t, j] = D[t, j] q[t].k[j]           for j <= t
//   S'  = exp(G[63]) S + K^T (D[63, :] U)
//
// Only differences of G that are at most 0 are exponentiated, so nothing overflows. The scale and
// the L2 norms are factors on rows and columns, and never touch Q and K themselves.
#ifndef ATTND_KERNELS_CUDA_GATED_DELTA_CHUNK_CUH_
#define ATTND_KERNELS_CUDA_GATED_DELTA_CHUNK_CUH_

#include "kernels/cuda/fragment.cuh"
#include "kernels/cuda/gated_delta/launch.h"
#include "kernels/cuda/hopper/shared_tile.cuh"
#include "kernels/cuda/warp.cuh"

namespace attnd::cuda {

template <int kSize>
struct StateTiles {
  SharedTile<kChunkTokens, kSize> k;
  SharedTile<kChunkTokens, kSize> v;
  // (I + L)^-1 beta
  SharedTile<kChunkTokens, kChunkTokens> solve;
};

// Summarising a segment needs neither Q nor A.
template <int kSize, bool kOutputs>
struct ChunkTiles : StateTiles<kSize> {};

template <int kSize>
struct ChunkTiles<kSize, true> : StateTiles<kSize> {
  SharedTile<kChunkTokens, kSize> q;
  SharedTile<kChunkTokens, kChunkTokens> attend;
};

// A number for each token of a chunk.
struct alignas(8) PerToken {
  float values[kChunkTokens];
};

// Those of them that a thread needs for a Fragment whose columns are tokens. Shared memory is slow
// to answer while the tensor cores read it, so they are fetched together and ahead of their use.
template <int kColumns = kChunkTokens>
class PerColumn {
 public:
  __device__ __forceinline__ explicit PerColumn(const PerToken& tokens, int first_token = 0) {
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      const float2 pair =
          reinterpret_cast<const float2*>(tokens.values + first_token)[2 * i + Lane() % 4];
      values_[i] = pair.x;
      values_[i + 1] = pair.y;
    }
  }

  __device__ float operator[](int i) const { return values_[i]; }

  __device__ __forceinline__ void Scale(Fragment<kColumns>& matrix) const {
    matrix.ForEach([&](float& value, int /*half*/, int i) { value *= values_[i]; });
  }

 private:
  static constexpr int kCount = Fragment<kColumns>::kPerRow;

  float values_[kCount];
};

// Below, |q| and |k| are 1 without l2norm. A token that is not live has g = 0, beta = 0 and zeros
// for its q, k and v.
struct ChunkFactors {
  // exp2(row_exponent[t] - column_exponent[j]) is D[t, j] / |k[j]|.
  PerToken row_exponent;
  PerToken column_exponent;
  PerToken beta;
  // On the rows of -L and of A: -beta / |k|, and scale / |q|.
  PerToken lower;
  PerToken attend;
  // On K S and Q S: -exp(G) / |k|, and scale exp(G) / |q|. Without delta, `lower` and `recall` are
  // 0.
  PerToken recall;
  PerToken out;
  // On U in the new state: D[63, :] / |k|.
  PerToken update;
  float state_decay;
};

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_GATED_DELTA_CHUNK_CUH_
