// One chunk of 16 tokens in shared memory, and the algebra that the chunked kernels do on it.
//
// Let G[t] be the sum of g up to token t of the chunk, D[t, j] = exp(G[t] - G[j]), and S the state
// before it. With tokens as rows, the chunk's updates U solve a unit lower-triangular system:
//
//   (I + L) U = R                       R = beta (V - exp(G) K S)
//   out = exp(G) Q S + A U              L[t, j] = beta[t] D[t, j] k[t].k[j]   for j < t
//   S'  = exp(G[15]) S + F^T U          A[t, j] = D[t, j] q[t].k[j]           for j <= t
//                                       F = D[15, :] K
//
// U itself is never made. With T = (I + L)^-1, the matrices P = A T and W = T^T F do not depend on
// the state, which is left with two products in a row: K S and Q S, and then P R and W^T R. And
// when keys are alike, the updates nearly cancel but their rounding errors would not. Here they
// cancel in the sums that make P and W, whose operands have twice the digits.
//
// With a gate per head, only differences of G that are at most 0 are exponentiated, so nothing
// overflows. The scale and the L2 norms are factors on rows and columns, and never touch Q and K.
#ifndef ATTND_KERNELS_CUDA_GATED_DELTA_CHUNK_CUH_
#define ATTND_KERNELS_CUDA_GATED_DELTA_CHUNK_CUH_

#include <cstdint>

#include "kernels/cuda/gated_delta/launch.h"
#include "kernels/cuda/gated_delta/square.cuh"
#include "kernels/cuda/gated_delta/token_tile.cuh"
#include "kernels/cuda/warp.cuh"

namespace attnd::cuda {

// A number for each column of a Fragment, in an order in which a lane reads its four at once.
template <int kColumns>
class ColumnFactors {
 public:
  __device__ void Set(unsigned column, float value) {
    fours_[column / kSide][column % 8 / 2].at[column % kSide / 8 * 2 + column % 2] = value;
  }

  __device__ PerColumn Own(int square = 0) const { return fours_[square][Lane() % 4]; }

 private:
  PerColumn fours_[kColumns / kSide][4];
};

// The parts of Chunk::keys.
inline constexpr int kK = 0;
inline constexpr int kQ = 1;

// A token that is not live has g = 0, beta = 0 and zeros for its q, k and v.
template <DType kDType, int kKeySize, bool kPerChannel>
struct Chunk {
  // With gates per channel, both are multiplied by exp(G) where they lie.
  TokenTile<kDType, kKeySize, 2> keys;
  TokenTile<kDType, SliceColumns(kKeySize)> v;
  // W. With gates per channel, channel_gates.cuh first uses it and a second part.
  TokenTile<kDType, kKeySize, kPerChannel ? 2 : 1> write;
  // P, as a right operand.
  uint4 attend[kWarpSize];
  // On V, on K S and on Q S.
  ColumnFactors<kSide> beta;
  ColumnFactors<kSide> recall;
  ColumnFactors<kSide> out;
  // exp(G[15]). With a gate per head, it is the same in every column.
  ColumnFactors<kPerChannel ? kKeySize : kSide> state_decay;
};

// Calls `launch` with the template arguments of the Chunk that holds `shape`.
cudaError_t DispatchChunk(const GatedDeltaShape& shape, auto launch) {
  const auto for_gates = [&]<int kKeySize, bool kPerChannel>() {
    return shape.dtype == DType::kFloat16
               ? launch.template operator()<DType::kFloat16, kKeySize, kPerChannel>()
               : launch.template operator()<DType::kBFloat16, kKeySize, kPerChannel>();
  };
  const auto for_size = [&]<int kKeySize>() {
    return shape.gate_per_channel ? for_gates.template operator()<kKeySize, true>()
                                  : for_gates.template operator()<kKeySize, false>();
  };
  if (PaddedKeySize(shape) == 64) return for_size.template operator()<64>();
  if (PaddedKeySize(shape) == 128) return for_size.template operator()<128>();
  return for_size.template operator()<kMaxGatedDeltaSize>();
}

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_GATED_DELTA_CHUNK_CUH_
