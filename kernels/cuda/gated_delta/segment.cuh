#ifndef ATTND_KERNELS_CUDA_GATED_DELTA_SEGMENT_CUH_
#define ATTND_KERNELS_CUDA_GATED_DELTA_SEGMENT_CUH_

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/fragment.cuh"
#include "kernels/cuda/gated_delta/launch.h"
#include "kernels/cuda/gated_delta/transition.cuh"

namespace attnd::cuda {

// One head of q, k or v in device memory, from a sequence's first token.
struct HeadRows {
  static constexpr int kElementBytes = 2;

  __device__ const std::byte* Row(int token) const { return start + token * stride; }
  __device__ HeadRows From(int column) const {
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
  HeadRows q;
  HeadRows k;
  HeadRows v;
  // Null for zeros, and for nowhere.
  const float* from;
  float* to;

  __device__ void Plan(const GatedDeltaBatch& batch, const GatedDeltaTile& tile) {
    const GatedDeltaShape& shape = batch.shape;
    sequence = batch.sequences[tile.sequence];
    head = tile.head;
    state_head = shape.HeadOf(head, shape.state_heads());
    first_token = sequence.SegmentStart(tile.segment);
    end_token = sequence.SegmentStart(tile.segment + 1);
    const auto rows_of = [&](const void* tensor, int heads, int pitch) {
      const int bytes = pitch * HeadRows::kElementBytes;
      const int64_t first = int64_t{sequence.row} * heads + shape.HeadOf(head, heads);
      return HeadRows{static_cast<const std::byte*>(tensor) + first * bytes, int64_t{heads} * bytes,
                      bytes};
    };
    q = rows_of(batch.q, shape.q_heads, shape.key_pitch());
    k = rows_of(batch.k, shape.k_heads, shape.key_pitch());
    v = rows_of(batch.v, shape.v_heads, shape.value_pitch());

    float* summary = SummaryOf(shape, sequence, tile.segment, state_head);
    const int64_t own_state = state_head * shape.state_size();
    from = to = nullptr;
    if (batch.phase == GatedDeltaPhase::kSummarise) {
      to = summary;
      return;
    }
    if (tile.segment > 0) {
      from = SummaryOf(shape, sequence, tile.segment - 1, state_head);
    } else if (sequence.initial_state != nullptr) {
      from = sequence.initial_state + own_state;
    }
    if (!shape.OwnsState(head)) return;
    if (tile.segment + 1 == sequence.segments()) {
      to = sequence.final_state + own_state;
    } else if (tile.segment == 0) {
      to = summary;
    }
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
};

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_GATED_DELTA_SEGMENT_CUH_
