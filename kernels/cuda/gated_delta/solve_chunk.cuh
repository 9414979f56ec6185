// One warp's work on a chunk that does not depend on the state: P, W and the factors.
#ifndef ATTND_KERNELS_CUDA_GATED_DELTA_SOLVE_CHUNK_CUH_
#define ATTND_KERNELS_CUDA_GATED_DELTA_SOLVE_CHUNK_CUH_

#include <cmath>
#include <cstdint>

#include "kernels/cuda/ampere/async_copy.cuh"
#include "kernels/cuda/elements.cuh"
#include "kernels/cuda/gated_delta/channel_gates.cuh"
#include "kernels/cuda/gated_delta/chunk.cuh"
#include "kernels/cuda/gated_delta/gate_rows.cuh"
#include "kernels/cuda/gated_delta/segment.cuh"
#include "kernels/cuda/gated_delta/triangular_inverse.cuh"
#include "kernels/cuda/l2_cache.cuh"
#include "kernels/cuda/warp.cuh"

namespace attnd::cuda {

// A lane looks after one token's numbers, as does the lane 16 away.
__device__ __forceinline__ int OwnToken() { return Lane() % kSide; }

// These two hand such numbers to the lanes that have the token as a row, or as a column, of Sums.
__device__ __forceinline__ PerRow ToRows(float own) {
  return {{__shfl_sync(kAllLanes, own, Sums::Row(0)), __shfl_sync(kAllLanes, own, Sums::Row(1))}};
}

__device__ __forceinline__ PerColumn ToColumns(float own) {
  PerColumn columns;
#pragma unroll
  for (int i = 0; i < 4; ++i) columns.at[i] = __shfl_sync(kAllLanes, own, Sums::Column(i));
  return columns;
}

// G log2(e) at the lane's token.
__device__ __forceinline__ float ExponentOf(float g) {
  // exp(-50) is nothing beside a float, and a larger sum would cost the differences their digits.
  float sum = fmaxf(g, -50) * kLog2E;
#pragma unroll
  for (int step = 1; step < kSide; step *= 2) {
    const float earlier = __shfl_up_sync(kAllLanes, sum, step, kSide);
    if (OwnToken() >= step) sum += earlier;
  }
  return sum;
}

// 1 / |x| for the lane's token, from X X^T. It is 0 for a row of zeros, whose factor of 1000 could
// push its update out of float16.
__device__ __forceinline__ float InverseNorm(Sums products) {
  const bool odd = Sums::Row(0) % 2 != 0;
  const int holder = Lane() % 8 * 4 + Lane() % 8 / 2;
  const float top = __shfl_sync(kAllLanes, odd ? products(0, 1) : products(0, 0), holder);
  const float bottom = __shfl_sync(kAllLanes, odd ? products(1, 3) : products(1, 2), holder);
  const float squares = OwnToken() < 8 ? top : bottom;
  return squares == 0 ? 0 : rsqrtf(squares + kL2NormEpsilon);
}

template <DType kDType, int kKeySize>
__device__ __forceinline__ Sums MultiplyQueries(const TokenTile<kDType, kKeySize, 2>& keys) {
  Sums products = {};
#pragma unroll 8
  for (int column = 0; column < kKeySize; column += kSide) {
    const Square<kDType> q = keys.Left(column, kQ);
    q.AddProductTo(products.values, q);
  }
  return products;
}

// K K^T and Q K^T.
template <bool kOutputs, DType kDType, int kKeySize>
__device__ __forceinline__ void MultiplyTokens(const Chunk<kDType, kKeySize, false>& chunk,
                                               Sums& keys, Sums& attend) {
#pragma unroll 8
  for (int column = 0; column < kKeySize; column += kSide) {
    const Square<kDType> k = chunk.keys.Right(column, kK);
    chunk.keys.Left(column, kK).AddProductTo(keys.values, k);
    if constexpr (kOutputs) chunk.keys.Left(column, kQ).AddProductTo(attend.values, k);
  }
}

// W = `left` F, where with a gate per head the decay is in `left` and F is K.
template <DType kDType, int kKeySize, bool kPerChannel>
__device__ __forceinline__ void FindWrite(const SplitSquare<kDType>& left,
                                          Chunk<kDType, kKeySize, kPerChannel>& chunk) {
  // No load passes a store, so it takes several squares at a time to overlap their work.
  constexpr int kTogether = 4;
#pragma unroll 2
  for (int first = 0; first < kKeySize; first += kTogether * kSide) {
    Sums write[kTogether] = {};
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      const int column = first + i * kSide;
      if constexpr (kPerChannel) {
        left.AddProductTo(write[i].values, {chunk.write.RightTransposed(column, 0),
                                            chunk.write.RightTransposed(column, 1)});
      } else {
        left.AddProductTo(write[i].values, chunk.keys.RightTransposed(column, kK));
      }
    }
    if constexpr (kPerChannel) __syncwarp();
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      chunk.write.Write(Square<kDType>(write[i].values), first + i * kSide);
    }
  }
}

// `g` and `beta` are those of the lane's token. Gates per channel are already in the chunk, and
// `steep` is what FillChannelDecays returned.
template <bool kOutputs, DType kDType, int kKeySize, bool kPerChannel>
__device__ __forceinline__ void SolveChunk(const GatedDeltaSequence& sequence, float g, float beta,
                                           uint32_t steep,
                                           Chunk<kDType, kKeySize, kPerChannel>& chunk) {
  const bool l2norm = sequence.l2norm;
  float q_factor = sequence.scale;
  if (kOutputs && l2norm) q_factor *= InverseNorm(MultiplyQueries(chunk.keys));
  Sums keys = {};
  Sums attend = {};
  if constexpr (kPerChannel) {
    MultiplyTokens<kOutputs>(chunk, steep, keys, attend);
  } else {
    MultiplyTokens<kOutputs>(chunk, keys, attend);
  }
  const float k_factor = l2norm ? InverseNorm(keys) : 1;
  const float recall = sequence.delta ? -k_factor * beta : 0;

  // exp(G), D[15, :], and D on both sides of the diagonal.
  float decay_before = 1;
  float decay_after = 1;
  if constexpr (!kPerChannel) {
    const float exponent = ExponentOf(g);
    const float total = __shfl_sync(kAllLanes, exponent, kSide - 1);
    decay_before = FastExp2(exponent);
    decay_after = FastExp2(total - exponent);
    if (Lane() < kSide) chunk.state_decay.Set(OwnToken(), FastExp2(total));
    const PerRow rows = ToRows(exponent);
    const PerColumn columns = ToColumns(exponent);
    keys.ForEach([&](float& value, int half, int i) {
      const float decay = FastExp2(-fabsf(rows.at[half] - columns.at[i]));
      value *= decay;
      attend(half, i) *= decay;
    });
  }
  if (Lane() < kSide) {
    chunk.beta.Set(OwnToken(), beta);
    chunk.recall.Set(OwnToken(), recall * decay_before);
    chunk.out.Set(OwnToken(), q_factor * decay_before);
  }

  const auto keep_and_scale = [](Sums matrix, auto keeps, PerRow rows, PerColumn columns) {
    matrix.ForEach([&](float& value, int half, int i) {
      value = keeps(Sums::Row(half), Sums::Column(i)) ? value * rows.at[half] * columns.at[i] : 0;
    });
    return matrix;
  };
  // Both of its products want T transposed, so it is found from -L^T.
  Sums solve =
      keep_and_scale(keys, [](int j, int t) { return j < t; }, ToRows(k_factor), ToColumns(recall));
  InvertTriangular(solve);
  if constexpr (kOutputs) {
    const auto left = SplitSquare<kDType>::Of(keep_and_scale(
        attend, [](int t, int j) { return j <= t; }, ToRows(q_factor), ToColumns(k_factor)));
    Sums product = {};
    left.AddProductTo(product.values, SplitSquare<kDType>::Of(solve));
    chunk.attend[Lane()] = Square<kDType>(product.values).AsRight();
  }
  ToColumns(k_factor * decay_after).Scale(solve.values);
  FindWrite(SplitSquare<kDType>::Of(solve), chunk);
}

// `absent` stands in for a gate that the caller left out.
__device__ __forceinline__ float LoadGate(const Gate& gate, int32_t token, int32_t state_head,
                                          float absent) {
  if (gate.data == nullptr) return absent;
  return LoadOne(gate.dtype, gate.data, gate.Index(token, state_head));
}

// Fills `chunk` with the tokens from `first`, and their `values`, once `await_room` has returned.
template <bool kOutputs, DType kDType, int kKeySize, bool kPerChannel>
__device__ __forceinline__ void LoadAndSolveChunk(const Segment& segment, int key_size, int first,
                                                  HeadTokens values, auto await_room,
                                                  Chunk<kDType, kKeySize, kPerChannel>& chunk) {
  const GatedDeltaSequence& sequence = segment.sequence;
  const int head = segment.state_head;
  const int token = first + OwnToken();
  const bool live = sequence.IsLive(token);
  const uint32_t live_bits = __ballot_sync(kAllLanes, live);
  await_room();
  chunk.keys.Fill(segment.k, first, live_bits, kK);
  if constexpr (kOutputs) chunk.keys.Fill(segment.q, first, live_bits, kQ);
  if (kOutputs || values.bytes > 0) chunk.v.Fill(values, first, live_bits);
  uint32_t steep = 0;
  if constexpr (kPerChannel) {
    // There is no register for it while the gates are read.
    if (live && sequence.beta.data != nullptr) PrefetchToL2(GateRow(sequence.beta, token, head));
    steep =
        FillChannelDecays(sequence.g, sequence.g.Index(first, head), key_size, live_bits, chunk);
  }
  const float beta = live ? LoadGate(sequence.beta, token, head, 1) : 0;
  const float g = live && !kPerChannel ? LoadGate(sequence.g, token, head, 0) : 0;
  AwaitOwnCopies();
  __syncwarp();
  SolveChunk<kOutputs>(sequence, g, beta, steep, chunk);
}

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_GATED_DELTA_SOLVE_CHUNK_CUH_
