// Joins the segments of a sequence: the state after each is its M times the state before, plus N.
//
// That is a chain of small products, but the state's columns are independent. A block takes 16 of
// them through the whole chain, and each of its warps 16 rows.
#include <cstdint>

#include "kernels/cuda/ampere/warp_tile.cuh"
#include "kernels/cuda/dependent_launch.cuh"
#include "kernels/cuda/gated_delta/launch.h"
#include "kernels/cuda/gated_delta/square.cuh"
#include "kernels/cuda/gated_delta/transition.cuh"
#include "kernels/cuda/warp.cuh"

namespace attnd::cuda {
namespace {

// A block's columns of the state, as the SplitPair of rows r and r + 8 of each square.
struct JoinedState {
  __device__ uint2* At(int square, int row, int column) {
    return &pairs[column / 2][column % 2 * (kColumnPairs + 8) + 8 * square + row];
  }

  static constexpr int kColumnPairs = kMaxGatedDeltaSize / 2;
  // The gaps keep lanes in different banks.
  alignas(16) uint2 pairs[kSide / 2][2 * kColumnPairs + 12];
};

// As many squares of a warp's rows of M as its registers hold.
class TransitionRun {
 public:
  static constexpr int kSquares = 8;

  // Starts reading those from `first`, in a row that has `count`. The others are zero.
  __device__ __forceinline__ TransitionRun(const TransitionSquare* row, int first, int count)
      : first_(first) {
#pragma unroll
    for (int i = 0; i < kSquares; ++i) {
      if (first + i >= count) continue;
      rounded_[i] = reinterpret_cast<const uint4*>(row[first + i].rounded)[Lane()];
      rest_[i] = reinterpret_cast<const uint4*>(row[first + i].rest)[Lane()];
    }
  }

  // A product's terms may come in any order that both operands share.
  __device__ __forceinline__ void AddProductTo(Sums& sums, JoinedState& state) const {
    const auto add = [](Sums& to, uint4 left, const uint32_t (&right)[4]) {
      const uint32_t pairs[4] = {left.x, left.y, left.z, left.w};
      AddSquareProduct<DType::kBFloat16>(to.values, pairs, right);
    };
    Sums rest_of_state = {};
    Sums rest_of_transition = {};
#pragma unroll
    for (int i = 0; i < kSquares; ++i) {
      const auto column = [&](int index) {
        return *reinterpret_cast<uint4*>(state.At(first_ + i, Lane() % 4 * 2, index));
      };
      const uint4 near = column(Lane() / 4);
      const uint4 far = column(Lane() / 4 + 8);
      add(sums, rounded_[i], {near.x, near.z, far.x, far.z});
      add(rest_of_state, rounded_[i], {near.y, near.w, far.y, far.w});
      add(rest_of_transition, rest_[i], {near.x, near.z, far.x, far.z});
    }
    sums.ForEach([&](float& sum, int half, int i) {
      sum += rest_of_state(half, i) + rest_of_transition(half, i);
    });
  }

 private:
  int first_;
  uint4 rounded_[kSquares] = {};
  uint4 rest_[kSquares] = {};
};

class JoinWarp {
 public:
  __device__ explicit JoinWarp(const GatedDeltaBatch& batch)
      : shape_(batch.shape), index_(FreshWarp()) {
    const GatedDeltaTile tile = batch.tiles[blockIdx.x];
    const GatedDeltaSequence& sequence = batch.sequences[tile.sequence];
    first_ = SummaryOf(shape_, sequence, 0, shape_.HeadOf(tile.head, shape_.state_heads()));
    summaries_ = sequence.segments() - 1;
  }

  // Steps write `states` in turn. A row of M is kRuns runs.
  template <int kRuns>
  __device__ __forceinline__ void Run(JoinedState (&states)[2]) {
    // The first segment has left a state, and no M.
    Sums state = Load(Summary(0));
    TransitionRun run = Fetch(1, 0);
    Sums after = Load(Summary(1));
#pragma unroll 1
    for (int segment = 1; segment < summaries_; ++segment) {
      JoinedState& before = states[segment % 2];
#pragma unroll
      for (int i = 0; i < Sums::kPerRow; ++i) {
        *before.At(index_, Sums::Row(0), Sums::Column(i)) = SplitPair(state(0, i), state(1, i));
      }
      // The last step has no next N, and reads its own again.
      const float* next_summary = Summary(min(segment + 1, summaries_ - 1));
      Sums offset;
      if constexpr (kRuns == 1) {
        // Fetching an M takes longer than multiplying by it, and here there are registers for two.
        const TransitionRun next = Fetch(segment + 1, 0);
        offset = Load(next_summary);
        __syncthreads();
        run.AddProductTo(after, before);
        run = next;
      } else {
        __syncthreads();
        run.AddProductTo(after, before);
        Fetch(segment, TransitionRun::kSquares).AddProductTo(after, before);
        run = Fetch(segment + 1, 0);
        offset = Load(next_summary);
      }
      Store(after, Summary(segment));
      state = after;
      after = offset;
    }
  }

 private:
  __device__ float* Summary(int segment) const {
    return first_ + int64_t{segment} * shape_.state_heads() * shape_.summary_size();
  }

  // Past the last summary, it reads nothing.
  __device__ __forceinline__ TransitionRun Fetch(int segment, int first_square) const {
    const int count = TransitionSquare::Count(shape_);
    const auto* squares =
        reinterpret_cast<const TransitionSquare*>(Summary(segment) + shape_.transition_start());
    return {squares + index_ * count, first_square,
            segment < summaries_ && index_ < count ? count : 0};
  }

  // Any order of the columns will do, so a lane's four in Sums stand for four adjacent ones.
  __device__ static int FirstColumn() {
    return static_cast<int>(blockIdx.y) * kSide + Lane() % 4 * 4;
  }

  // Calls `vector(half, offset)` on the lane's part of each of its rows of a state if they are
  // aligned, and otherwise `element(half, i, offset)` on each of its elements.
  template <typename Vector, typename Element>
  __device__ __forceinline__ void Visit(Vector vector, Element element) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = index_ * kSide + Sums::Row(half);
      const int offset = row * shape_.value_size + FirstColumn();
      const int count = row < shape_.key_size ? shape_.value_size - FirstColumn() : 0;
      if (shape_.value_size % 4 == 0) {
        if (count > 0) vector(half, offset);
        continue;
      }
#pragma unroll
      for (int i = 0; i < Sums::kPerRow; ++i) {
        if (i < count) element(half, i, offset + i);
      }
    }
  }

  __device__ __forceinline__ Sums Load(const float* state) const {
    Sums own = {};
    Visit(
        [&](int half, int offset) {
          const float4 four = *reinterpret_cast<const float4*>(state + offset);
          own(half, 0) = four.x;
          own(half, 1) = four.y;
          own(half, 2) = four.z;
          own(half, 3) = four.w;
        },
        [&](int half, int i, int offset) { own(half, i) = state[offset]; });
    return own;
  }

  __device__ __forceinline__ void Store(Sums own, float* state) const {
    Visit(
        [&](int half, int offset) {
          *reinterpret_cast<float4*>(state + offset) = {own(half, 0), own(half, 1), own(half, 2),
                                                        own(half, 3)};
        },
        [&](int half, int i, int offset) { state[offset] = own(half, i); });
  }

  const GatedDeltaShape& shape_;
  int index_;
  float* first_;
  int summaries_;
};

template <int kRuns>
constexpr int kJoinThreads = kRuns * TransitionRun::kSquares * kWarpSize;

template <int kRuns>
__global__ void __launch_bounds__(kJoinThreads<kRuns>, 1)
    JoinSegments(const __grid_constant__ GatedDeltaBatch batch) {
  __shared__ JoinedState states[2];
  // The launches before this one wrote no table.
  JoinWarp warp(batch);
  AwaitPreviousKernel();
  AllowDependentLaunch();
  warp.Run<kRuns>(states);
}

}  // namespace

cudaError_t LaunchJoinSegments(const ChunkedLimits& limits, const GatedDeltaBatch& batch,
                               cudaStream_t stream) {
  const dim3 blocks(batch.tile_count, CeilDiv(batch.shape.value_size, kSide));
  const bool small = batch.shape.key_size <= TransitionRun::kSquares * kSide;
  return LaunchKernel(small ? JoinSegments<1> : JoinSegments<2>,
                      {.blocks = blocks,
                       .threads = dim3(small ? kJoinThreads<1> : kJoinThreads<2>),
                       .dependent = limits.dependent},
                      stream, batch);
}

}  // namespace attnd::cuda
