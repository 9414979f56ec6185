#ifndef ATTND_KERNELS_CUDA_GATED_DELTA_SEGMENT_CUH_
#define ATTND_KERNELS_CUDA_GATED_DELTA_SEGMENT_CUH_

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/fragment.cuh"
#include "kernels/cuda/gated_delta/gate_rows.cuh"
#include "kernels/cuda/gated_delta/launch.h"
#include "kernels/cuda/gated_delta/sliced_batch.cuh"
#include "kernels/cuda/gated_delta/transition.cuh"
#include "kernels/cuda/l2_cache.cuh"

namespace attnd::cuda {

// One head of q, k or v in device memory, from a sequence's first token.
struct HeadTokens {
  static constexpr int kElementBytes = 2;

  __device__ const std::byte* Row(int token) const { return start + token * stride; }
  __device__ HeadTokens From(int column) const {
    return {start + column * kElementBytes, stride, bytes - column * kElementBytes};
  }

  const std::byte* start;
  int64_t stride;
  int bytes;
};

// The tokens of one tile, and where its state comes from and goes. A segment's N is the state that
// it reaches from zero, and its M the state that it reaches from the identity if V is zero.
struct Segment {
  GatedDeltaSequence sequence;
  int32_t head;
  int32_t state_head;
  int32_t first_token;
  int32_t end_token;
  HeadTokens q;
  HeadTokens k;
  HeadTokens v;
  // Null for zeros, and for nowhere.
  const float* from;
  float* to;

  __device__ __forceinline__ void Plan(const SlicedBatch& batch, int tile_index) {
    const GatedDeltaShape& shape = batch.shape;
    const GatedDeltaTile tile = batch.tiles[tile_index];
    sequence = batch.sequences[tile.sequence];
    head = tile.head;
    state_head = batch.StateHead(head);
    const auto rows_of = [&](const void* tensor, const HeadLayout& layout) {
      return HeadTokens{static_cast<const std::byte*>(tensor) + layout.Offset(sequence.row, head),
                        static_cast<int64_t>(layout.row_bytes()),
                        static_cast<int>(layout.head_bytes)};
    };
    q = rows_of(batch.q, batch.q_layout);
    k = rows_of(batch.k, batch.k_layout);
    v = rows_of(batch.v, batch.v_layout);

    const int64_t own_state = state_head * shape.state_size();
    first_token = 0;
    end_token = sequence.length;
    from = sequence.initial_state == nullptr ? nullptr : sequence.initial_state + own_state;
    to = sequence.final_state + own_state;
    if (sequence.segment_length != 0) Narrow(batch, tile.segment);
    if (!batch.OwnsState(head)) to = nullptr;
  }

  // By one warp: the q, k, v and gates of the first 16 tokens, with two lanes for each.
  __device__ __forceinline__ void PrefetchFirstChunk(const GatedDeltaShape& shape) const {
    const int token = first_token + Lane() / 2;
    if (token >= end_token) return;
    const auto prefetch = [](const std::byte* row, int bytes) {
      PrefetchBytes(row, bytes, Lane() % 2, 2);
    };
    if (sequence.g.data != nullptr) {
      prefetch(GateRow(sequence.g, token, state_head), GateChannels(shape) * GateBytes(sequence.g));
    }
    if (sequence.beta.data != nullptr) prefetch(GateRow(sequence.beta, token, state_head), 1);
    for (const HeadTokens* rows : {&q, &k, &v}) prefetch(rows->Row(token), rows->bytes);
  }

  // `state` is transposed: its rows are M's columns from `first_column`. Past the keys' size, M is
  // diagonal.
  template <int kSize>
  __device__ __forceinline__ void StoreTransition(const GatedDeltaShape& shape, int first_column,
                                                  Fragment<kSize>& state) const {
    const int count = TransitionSquare::Count(shape);
    if (first_column / 16 >= count) return;
    TransitionSquare* squares =
        reinterpret_cast<TransitionSquare*>(to + shape.transition_start()) + first_column / 16;
#pragma unroll
    for (int square = 0; square < kSize / 16; ++square) {
      if (square >= count) continue;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint2 top = SplitPair(state(0, 4 * square + i), state(1, 4 * square + i));
        const uint2 bottom = SplitPair(state(0, 4 * square + 2 + i), state(1, 4 * square + 2 + i));
        const int row = Fragment<kSize>::Column(i);
        const int column = Fragment<kSize>::Row(0);
        squares[square * count].rounded[row][column] = {top.x, bottom.x};
        squares[square * count].rest[row][column] = {top.y, bottom.y};
      }
    }
  }

 private:
  // From the whole sequence to one of its segments.
  __device__ __forceinline__ void Narrow(const GatedDeltaBatch& batch, int segment) {
    first_token = sequence.SegmentStart(segment);
    end_token = sequence.SegmentStart(segment + 1);
    float* summary = SummaryOf(batch.shape, sequence, segment, state_head);
    if (batch.phase == GatedDeltaPhase::kSummarise) {
      from = nullptr;
      to = summary;
      return;
    }
    if (segment > 0) from = SummaryOf(batch.shape, sequence, segment - 1, state_head);
    if (end_token < sequence.length) to = segment == 0 ? summary : nullptr;
  }
};

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_GATED_DELTA_SEGMENT_CUH_
