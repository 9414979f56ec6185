// Joins the segments of a sequence: the state after each is its M times the state before, plus N.
//
// That is a chain of small products, but the state's columns are independent. A block takes 16 of
// them through the whole chain, and each of its warps 16 rows.
#include <cstddef>
#include <cstdint>

#include "kernels/cuda/ampere/warp_tile.cuh"
#include "kernels/cuda/dependent_launch.cuh"
#include "kernels/cuda/fragment.cuh"
#include "kernels/cuda/gated_delta/launch.h"
#include "kernels/cuda/gated_delta/transition.cuh"
#include "kernels/cuda/hopper/shared_tile.cuh"
#include "kernels/cuda/hopper/sync.cuh"
#include "kernels/cuda/warp.cuh"

namespace attnd::cuda {
namespace {

constexpr int kSide = 16;
constexpr int kSquares = kLargestChunkedHead / kSide;
constexpr int kThreads = kSquares * kWarpSize;
constexpr int kStages = 3;

using Square = Fragment<kSide>;

// A block's columns of the state, as the SplitPair of rows r and r + 8 of each square.
struct State {
  __device__ uint2* At(int square, int row, int column) {
    return &pairs[column / 2][column % 2 * (kColumnPairs + 8) + 8 * square + row];
  }

  static constexpr int kColumnPairs = kLargestChunkedHead / 2;
  // The gaps keep lanes in different banks.
  alignas(16) uint2 pairs[kSide / 2][2 * kColumnPairs + 12];
};

// What a warp reads of the summaries. A multiprocessor takes longer to fetch an M than to multiply
// by it, and only TMA does the one without holding up the other.
struct Parts {
  TransitionSquare transitions[kStages][kSquares];
  // Of N. Each lane copies what it will read itself.
  alignas(16) float offsets[2][2][kWarpSize][Square::kPerRow];
  Barrier loaded[kStages];
};

struct Shared {
  Parts parts[kSquares];
  // A step reads one and writes the other.
  State states[2];
};
static_assert(sizeof(Shared) <= kMaxSharedBytes);

class Warp {
 public:
  __device__ Warp(const GatedDeltaBatch& batch, Shared& shared)
      : shape_(batch.shape), shared_(shared), index_(FreshWarp()) {
    const GatedDeltaTile tile = batch.tiles[blockIdx.x];
    const GatedDeltaSequence& sequence = batch.sequences[tile.sequence];
    first_ = SummaryOf(shape_, sequence, 0, shape_.HeadOf(tile.head, shape_.state_heads()));
    summaries_ = sequence.segments() - 1;
    // What no copy reaches stays zero.
    for (auto& squares : parts().transitions) {
      for (int i = count_; i < kSquares; ++i) {
        reinterpret_cast<uint4*>(squares[i].rounded)[Lane()] = {};
        reinterpret_cast<uint4*>(squares[i].rest)[Lane()] = {};
      }
    }
    if (Lane() < kStages) parts().loaded[Lane()].Init(1);
    FenceSharedWrites();
  }

  __device__ __forceinline__ void Run() {
    for (int segment = 0; segment < 2; ++segment) FetchOffset(segment);
    for (int segment = 1; segment <= kStages; ++segment) FetchTransition(segment);
#pragma unroll 1
    for (int segment = 0; segment < summaries_; ++segment) {
      Square after = {};
      // The first segment has left a state, and no M.
      if (segment > 0 && index_ < count_) {
        parts().loaded[segment % kStages].Wait((segment - 1) / kStages % 2);
        Multiply(parts().transitions[segment % kStages], shared_.states[segment % 2], after);
        FetchTransition(segment + kStages);
      }
      AwaitCopies<1>();
      after.ForEach([&](float& value, int half, int i) {
        value += parts().offsets[segment % 2][half][Lane()][i];
      });
      HandOn(segment, after);
      FetchOffset(segment + 2);
      __syncthreads();
    }
  }

 private:
  __device__ Parts& parts() const { return shared_.parts[index_]; }

  __device__ float* Summary(int segment) const {
    return first_ + int64_t{segment} * shape_.state_heads() * shape_.summary_size();
  }

  // Any order of the columns will do, so a lane's four in a Square stand for four adjacent ones.
  __device__ static int FirstColumn() {
    return static_cast<int>(blockIdx.y) * kSide + Lane() % 4 * 4;
  }
  __device__ int Row(int half) const { return index_ * kSide + Square::Row(half); }
  __device__ float* OwnValues(int segment, int half) const {
    return Summary(segment) + (Row(half) * shape_.value_size + FirstColumn());
  }
  // How many of them the state has, or more.
  __device__ int OwnCount(int half) const {
    return Row(half) < shape_.key_size ? shape_.value_size - FirstColumn() : 0;
  }
  __device__ bool RowsAreAligned() const { return shape_.value_size % 4 == 0; }

  __device__ __forceinline__ void FetchOffset(int segment) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float* own = parts().offsets[segment % 2][half][Lane()];
      const float* values = OwnValues(segment, half);
      const int count = segment < summaries_ ? OwnCount(half) : 0;
      if (RowsAreAligned()) {
        StartCopy<sizeof(float4)>(SharedAddress(own), values, count > 0);
        continue;
      }
#pragma unroll 1
      for (int i = 0; i < 4; ++i)
        StartCopy<sizeof(float)>(SharedAddress(own + i), values + i, i < count);
    }
    EndCopyGroup();
  }

  __device__ __forceinline__ void FetchTransition(int segment) const {
    __syncwarp();
    if (segment >= summaries_ || index_ >= count_ || !ElectOne()) return;
    const auto* squares =
        reinterpret_cast<const TransitionSquare*>(Summary(segment) + shape_.transition_start());
    StartBulkCopy(parts().transitions[segment % kStages], squares + index_ * count_,
                  count_ * static_cast<int>(sizeof(TransitionSquare)),
                  parts().loaded[segment % kStages]);
  }

  // Gives the state to the next step, and replaces the segment's N by it.
  __device__ __forceinline__ void HandOn(int segment, Square& state) const {
#pragma unroll
    for (int i = 0; i < Square::kPerRow; ++i) {
      *shared_.states[(segment + 1) % 2].At(index_, Square::Row(0), Square::Column(i)) =
          SplitPair(state(0, i), state(1, i));
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float* values = OwnValues(segment, half);
      if (RowsAreAligned()) {
        const float4 four = {state(half, 0), state(half, 1), state(half, 2), state(half, 3)};
        if (OwnCount(half) > 0) *reinterpret_cast<float4*>(values) = four;
        continue;
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (i < OwnCount(half)) values[i] = state(half, i);
      }
    }
  }

  // A product's terms may come in any order that both operands share.
  __device__ __forceinline__ static void Multiply(const TransitionSquare* squares, State& state,
                                                  Square& sums) {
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
      const uint4 rounded = reinterpret_cast<const uint4*>(squares[i].rounded)[Lane()];
      const uint4 rest = reinterpret_cast<const uint4*>(squares[i].rest)[Lane()];
      add(sums, rounded, {near.x, near.z, far.x, far.z});
      add(rest_of_state, rounded, {near.y, near.w, far.y, far.w});
      add(rest_of_transition, rest, {near.x, near.z, far.x, far.z});
    }
    sums.ForEach([&](float& sum, int half, int i) {
      sum += rest_of_state(half, i) + rest_of_transition(half, i);
    });
  }

  const GatedDeltaShape& shape_;
  Shared& shared_;
  int index_;
  int count_ = TransitionSquare::Count(shape_);
  float* first_;
  int summaries_;
};

__global__ void __launch_bounds__(kThreads, 1)
    JoinSegments(const __grid_constant__ GatedDeltaBatch batch) {
  extern __shared__ __align__(16) std::byte memory[];
  // The launches before this one wrote no table.
  Warp warp(batch, *reinterpret_cast<Shared*>(memory));
  AwaitPreviousKernel();
  AllowDependentLaunch();
  warp.Run();
}

}  // namespace

cudaError_t LaunchJoinSegments(const GatedDeltaBatch& batch, cudaStream_t stream) {
  const dim3 blocks(batch.tile_count, CeilDiv(batch.shape.value_size, kSide));
  return LaunchDependent(JoinSegments, blocks, kThreads, sizeof(Shared), stream, batch);
}

}  // namespace attnd::cuda
