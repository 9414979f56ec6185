// Joins the segments of a sequence: the state after each is its M times the state before, plus N.
//
// That is a chain of small products, but the state's columns are independent. A block takes 16 of
// them through the whole chain, and each of its warps 16 rows.
#include <cstdint>

#include "kernels/cuda/ampere/warp_tile.cuh"
#include "kernels/cuda/early_launch.cuh"
#include "kernels/cuda/fragment.cuh"
#include "kernels/cuda/gated_delta/launch.h"
#include "kernels/cuda/gated_delta/transition.cuh"
#include "kernels/cuda/warp.cuh"

namespace attnd::cuda {
namespace {

constexpr int kSide = 16;
constexpr int kSquares = kLargestChunkedHead / kSide;
constexpr int kThreads = kSquares * kWarpSize;

using Square = Fragment<kSide>;

// A lane's share of its warp's rows of one summary.
struct Part {
  uint4 rounded[kSquares] = {};
  uint4 rest[kSquares] = {};
  Square offset = {};
};

// A block's columns of the state, as the SplitPair of rows r and r + 8 of each square.
struct State {
  __device__ uint2* At(int square, int row, int column) {
    return &pairs[column / 2][column % 2 * (kColumnPairs + 8) + 8 * square + row];
  }

  static constexpr int kColumnPairs = kLargestChunkedHead / 2;
  // The gaps keep lanes in different banks.
  alignas(16) uint2 pairs[kSide / 2][2 * kColumnPairs + 12];
};

class Warp {
 public:
  __device__ Warp(const GatedDeltaBatch& batch, State* states)
      : shape_(batch.shape), states_(states), index_(static_cast<int>(threadIdx.x / kWarpSize)) {
    const GatedDeltaTile tile = batch.tiles[blockIdx.x];
    const GatedDeltaSequence& sequence = batch.sequences[tile.sequence];
    first_ = SummaryOf(shape_, sequence, 0, shape_.HeadOf(tile.head, shape_.state_heads()));
    summaries_ = sequence.segments() - 1;
  }

  // One part is on its way while the other is used.
  __device__ __forceinline__ void Run() {
    Part even;
    Part odd;
    Fetch(0, even);
    Fetch(1, odd);
#pragma unroll 1
    for (int segment = 0; segment < summaries_; segment += 2) {
      Step(segment, even);
      if (segment + 1 < summaries_) Step(segment + 1, odd);
    }
  }

 private:
  __device__ float* Summary(int segment) const {
    return first_ + int64_t{segment} * shape_.state_heads() * shape_.summary_size();
  }

  // Calls `function(value, index in the state)` on those that the state has.
  template <typename Function>
  __device__ __forceinline__ void ForEachOwn(Square& square, Function function) const {
    square.ForEach([&](float& value, int half, int i) {
      const int row = index_ * kSide + Square::Row(half);
      const int column = static_cast<int>(blockIdx.y) * kSide + Square::Column(i);
      if (row < shape_.key_size && column < shape_.value_size) {
        function(value, row * shape_.value_size + column);
      }
    });
  }

  // What it does not reach stays zero.
  __device__ __forceinline__ void Fetch(int segment, Part& part) const {
    if (segment >= summaries_) return;
    const float* summary = Summary(segment);
    ForEachOwn(part.offset, [&](float& value, int index) { value = __ldcg(summary + index); });
    const int count = TransitionSquare::Count(shape_);
    if (segment == 0 || index_ >= count) return;
    const auto* squares =
        reinterpret_cast<const TransitionSquare*>(summary + shape_.transition_start()) +
        index_ * count;
#pragma unroll
    for (int i = 0; i < kSquares; ++i) {
      if (i >= count) continue;
      part.rounded[i] = __ldcg(reinterpret_cast<const uint4*>(squares[i].rounded) + Lane());
      part.rest[i] = __ldcg(reinterpret_cast<const uint4*>(squares[i].rest) + Lane());
    }
  }

  // Hands the state to the next step, and replaces the segment's N by it.
  __device__ __forceinline__ void Step(int segment, Part& part) const {
    Square after = {};
    // The first segment has left a state, and no M.
    if (segment > 0) Multiply(part, states_[segment % 2], after);
    after.ForEach([&](float& value, int half, int i) { value += part.offset(half, i); });
#pragma unroll
    for (int i = 0; i < Square::kPerRow; ++i) {
      *states_[(segment + 1) % 2].At(index_, Square::Row(0), Square::Column(i)) =
          SplitPair(after(0, i), after(1, i));
    }
    Fetch(segment + 2, part);
    float* summary = Summary(segment);
    ForEachOwn(after, [&](float& value, int index) { summary[index] = value; });
    __syncthreads();
  }

  // A product's terms may come in any order that both operands share.
  __device__ __forceinline__ static void Multiply(const Part& part, State& state, Square& sums) {
    const auto add = [](Square& to, uint4 left, const uint32_t (&right)[4]) {
      const uint32_t pairs[4] = {left.x, left.y, left.z, left.w};
      AddSquareProduct<DType::kBFloat16>(to.values, pairs, right);
    };
    Square rest_of_state = {};
    Square rest_of_transition = {};
#pragma unroll
    for (int i = 0; i < kSquares; ++i) {
      const uint4 near = *reinterpret_cast<uint4*>(state.At(i, Lane() % 4 * 2, Lane() / 4));
      const uint4 far = *reinterpret_cast<uint4*>(state.At(i, Lane() % 4 * 2, Lane() / 4 + 8));
      add(sums, part.rounded[i], {near.x, near.z, far.x, far.z});
      add(rest_of_state, part.rounded[i], {near.y, near.w, far.y, far.w});
      add(rest_of_transition, part.rest[i], {near.x, near.z, far.x, far.z});
    }
    sums.ForEach([&](float& sum, int half, int i) {
      sum += rest_of_state(half, i) + rest_of_transition(half, i);
    });
  }

  const GatedDeltaShape& shape_;
  State* states_;
  int index_;
  float* first_;
  int summaries_;
};

__global__ void __launch_bounds__(kThreads, 1)
    JoinSegments(const __grid_constant__ GatedDeltaBatch batch) {
  // A step reads one and writes the other.
  __shared__ State states[2];
  // The launches before this one wrote no table.
  Warp warp(batch, states);
  AwaitPreviousKernel();
  AdmitNextKernel();
  warp.Run();
}

}  // namespace

cudaError_t LaunchJoinSegments(const GatedDeltaBatch& batch, cudaStream_t stream) {
  const dim3 blocks(batch.tile_count, CeilDiv(batch.shape.value_size, kSide));
  return LaunchEarly(JoinSegments, blocks, kThreads, 0, stream, batch);
}

}  // namespace attnd::cuda
