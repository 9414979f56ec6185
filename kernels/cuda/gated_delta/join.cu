// Joins the segments of a sequence: the state after each is its M times the state before, plus N.
//
// That is a chain of small products, but the state's columns are independent. A block takes a few
// of them through the whole chain, and each of its warps 16 rows. The tensor cores get every float
// as the sum of two bfloat16, which keeps 16 of its bits.
#include <cstdint>

#include "kernels/cuda/ampere/async_copy.cuh"
#include "kernels/cuda/ampere/warp_tile.cuh"
#include "kernels/cuda/early_launch.cuh"
#include "kernels/cuda/elements.cuh"
#include "kernels/cuda/gated_delta/launch.h"
#include "kernels/cuda/warp.cuh"

namespace attnd::cuda {
namespace {

constexpr int kRows = kLargestChunkedHead;
// One product's width. Every block reads all of each M, so with fewer L2 would set the pace.
constexpr int kColumns = 16;
constexpr int kOwnRows = 16;
constexpr int kWarps = kRows / kOwnRows;
constexpr int kOwnElements = kOwnRows * kColumns / kWarpSize;
constexpr int kStages = 2;

// Two floats: x has them rounded, and y what that left.
__device__ __forceinline__ uint2 Split(float first, float second) {
  const uint32_t rounded = PackPair<DType::kBFloat16>(first, second);
  const float2 taken = UnpackPair(DType::kBFloat16, rounded);
  return {rounded, PackPair<DType::kBFloat16>(first - taken.x, second - taken.y)};
}

// A lane's share of a 16 x 16 matrix.
struct Operand {
  __device__ Operand(uint2 a, uint2 b, uint2 c, uint2 d)
      : rounded{a.x, b.x, c.x, d.x}, rest{a.y, b.y, c.y, d.y} {}

  uint32_t rounded[4];
  uint32_t rest[4];
};

// A warp's rows of one summary.
struct Part {
  // Permuted, so that the four lanes of a quad read different banks.
  __device__ float* Transition(int term, int row) {
    return &transition[(term * kOwnRows + row) ^ (term / 4 % 4 * 8)];
  }

  alignas(128) float transition[kRows * kOwnRows];
  float offset[kOwnElements][kWarpSize];
};

// A block's columns, each as Split pairs of rows. The gaps keep lanes in different banks.
struct State {
  __device__ uint2* At(int row, int column) {
    return &pairs[column / 2][column % 2 * (kRows / 2 + 8) + row / 2];
  }

  alignas(16) uint2 pairs[kColumns / 2][kRows + 12];
};

struct Shared {
  Part parts[kWarps][kStages];
  // A step reads one and writes the other.
  State states[2];
};

// The tensor cores give a lane rows 8 apart and terms in two pairs. Any order will do that both
// operands share, so here its two rows are adjacent, as are its four terms.
class Warp {
 public:
  __device__ Warp(const GatedDeltaBatch& batch, Shared& shared)
      : shape_(batch.shape),
        shared_(shared),
        index_(static_cast<int>(threadIdx.x / kWarpSize)),
        sequence_(batch.sequences[batch.tiles[blockIdx.x].sequence]),
        head_(shape_.HeadOf(batch.tiles[blockIdx.x].head, shape_.state_heads())),
        summaries_(sequence_.segments() - 1) {}

  __device__ __forceinline__ void Run() {
#pragma unroll 1
    for (int segment = 0; segment < kStages; ++segment) Fetch(segment);
#pragma unroll 1
    for (int segment = 0; segment < summaries_; ++segment) {
      Part& part = PartOf(segment);
      float after[kOwnElements] = {};
      AwaitCopies<kStages - 1>();
      // The first segment's N started from the initial state, so it has no M.
      if (segment > 0) Multiply(part, shared_.states[segment % 2], after);
#pragma unroll
      for (int i = 0; i < kOwnElements; ++i) {
        after[i] = Exists(i) ? after[i] + part.offset[i][Lane()] : 0;
      }
      Keep(after, segment);
      __syncthreads();
      Fetch(segment + kStages);
    }
  }

 private:
  __device__ int Row(int i) const { return index_ * kOwnRows + Lane() / 4 * 2 + i / 2 % 2; }
  __device__ static int OwnColumn(int i) { return i / 4 * 8 + Lane() % 4 * 2 + i % 2; }
  __device__ static int Column(int i) {
    return static_cast<int>(blockIdx.y) * kColumns + OwnColumn(i);
  }
  __device__ bool Exists(int i) const {
    return Row(i) < shape_.key_size && Column(i) < shape_.value_size;
  }
  __device__ int Index(int i) const { return Row(i) * shape_.value_size + Column(i); }
  __device__ Part& PartOf(int segment) const { return shared_.parts[index_][segment % kStages]; }

  // Always ends a group of copies, so that a count of groups is a count of segments.
  __device__ __forceinline__ void Fetch(int segment) {
    if (segment < summaries_) {
      Part& part = PartOf(segment);
      const float* summary = SummaryOf(shape_, sequence_, segment, head_);
      const int pitch = shape_.transition_pitch();
      const int row = Lane() % 4 * 4;
      const int terms = segment > 0 && index_ * kOwnRows + row < pitch ? shape_.key_size : 0;
      const float* rows = summary + shape_.transition_start() + index_ * kOwnRows + row;
#pragma unroll
      for (int first = 0; first < kRows; first += kWarpSize / 4) {
        const int term = first + Lane() / 4;
        StartCopy<16>(part.Transition(term, row), rows + term * pitch, term < terms);
      }
#pragma unroll
      for (int i = 0; i < kOwnElements; ++i) {
        StartCopy<4>(&part.offset[i][Lane()], summary + Index(i), Exists(i));
      }
    }
    EndCopyGroup();
  }

  __device__ __forceinline__ static void Multiply(Part& part, State& state,
                                                  float (&sums)[kOwnElements]) {
    float corrections[2][kOwnElements] = {};
#pragma unroll
    for (int first = 0; first < kRows; first += 16) {
      const int term = first + Lane() % 4 * 4;
      const auto rows = [&](int i) {
        return *reinterpret_cast<float2*>(part.Transition(term + i, Lane() / 4 * 2));
      };
      const auto column = [&](int i) { return state.At(term, 8 * i + Lane() / 4); };
      const Operand left(Split(rows(0).x, rows(1).x), Split(rows(0).y, rows(1).y),
                         Split(rows(2).x, rows(3).x), Split(rows(2).y, rows(3).y));
      const uint4 near = *reinterpret_cast<uint4*>(column(0));
      const uint4 far = *reinterpret_cast<uint4*>(column(1));
      const Operand right({near.x, near.y}, {near.z, near.w}, {far.x, far.y}, {far.z, far.w});
      AddSquareProduct<DType::kBFloat16>(sums, left.rounded, right.rounded);
      AddSquareProduct<DType::kBFloat16>(corrections[0], left.rounded, right.rest);
      AddSquareProduct<DType::kBFloat16>(corrections[1], left.rest, right.rounded);
    }
#pragma unroll
    for (int i = 0; i < kOwnElements; ++i) sums[i] += corrections[0][i] + corrections[1][i];
  }

  // Hands the state to the next step, and replaces the segment's N by it.
  __device__ __forceinline__ void Keep(const float (&after)[kOwnElements], int segment) {
    State& state = shared_.states[(segment + 1) % 2];
    float* summary = SummaryOf(shape_, sequence_, segment, head_);
#pragma unroll
    for (int i = 0; i < kOwnElements; ++i) {
      if (i / 2 % 2 == 0) *state.At(Row(i), OwnColumn(i)) = Split(after[i], after[i + 2]);
      if (Exists(i)) summary[Index(i)] = after[i];
    }
  }

  const GatedDeltaShape& shape_;
  Shared& shared_;
  int index_;
  GatedDeltaSequence sequence_;
  int head_;
  int summaries_;
};

__global__ void __launch_bounds__(kWarps* kWarpSize, 1)
    JoinSegments(const __grid_constant__ GatedDeltaBatch batch) {
  extern __shared__ __align__(128) std::byte memory[];
  // The launch before this one wrote nothing but summaries.
  Warp warp(batch, *reinterpret_cast<Shared*>(memory));
  AwaitPreviousKernel();
  AdmitNextKernel();
  warp.Run();
}

}  // namespace

cudaError_t LaunchJoinSegments(const GatedDeltaBatch& batch, cudaStream_t stream) {
  const dim3 blocks(batch.tile_count, CeilDiv(batch.shape.value_size, kColumns));
  return LaunchEarly(JoinSegments, blocks, kWarps * kWarpSize, sizeof(Shared), stream, batch);
}

}  // namespace attnd::cuda
