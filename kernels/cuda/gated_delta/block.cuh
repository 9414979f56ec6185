// The gated delta rule on tensor cores, 16 tokens at a time. chunk.cuh has the algebra.
//
// A block takes a slice of the columns of one head of one segment, or in a summary a slice of its
// N, its M or both. Chunks pass through a ring in shared memory, as long as the GPU has room for,
// and nothing but the outputs and the last state is written to device memory.
//   state warps  a share of the slice each, in registers from the first chunk to the last
//   the solvers  a chunk each in turn: they load it, and work out what does not depend on the state
//
// `Isa` is what ampere.cu and hopper.cu do in their own ways: mainly Advance, which takes the state
// through a chunk. Where it suits them, they wait for the next chunk and release this one.
#ifndef ATTND_KERNELS_CUDA_GATED_DELTA_BLOCK_CUH_
#define ATTND_KERNELS_CUDA_GATED_DELTA_BLOCK_CUH_

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "kernels/cuda/ampere/async_copy.cuh"
#include "kernels/cuda/dependent_launch.cuh"
#include "kernels/cuda/gated_delta/chunk.cuh"
#include "kernels/cuda/gated_delta/launch.h"
#include "kernels/cuda/gated_delta/segment.cuh"
#include "kernels/cuda/gated_delta/solve_chunk.cuh"
#include "kernels/cuda/gated_delta/state_strips.cuh"
#include "kernels/cuda/hopper/sync.cuh"

namespace attnd::cuda {

struct ChunkedArguments {
  GatedDeltaBatch batch;
  // Blocks for each tile.
  uint32_t slices;
  int32_t stages;
  uint32_t multiprocessors;
};

// The ring's chunks follow it in shared memory.
template <int kMaxStages>
struct alignas(kSwizzleBytes) RingHeader {
  Segment segment;
  // Of the block's slice.
  int first_column;
  Barrier solved[kMaxStages];
  Barrier used[kMaxStages];
};

// A chunk's place in the ring.
struct RingTurn {
  __device__ void Skip(int chunks, int stages) {
    stage += chunks;
    if (stage < stages) return;
    stage -= stages;
    parity ^= 1;
  }

  int stage = 0;
  uint32_t parity = 0;
};

template <typename Isa, DType kDType, int kKeySize, bool kPerChannel, bool kOutputs>
class ChunkedBlock {
 public:
  using Header = RingHeader<Isa::kMaxStages>;
  using Stage = Chunk<kDType, kKeySize, kPerChannel>;

  __device__ ChunkedBlock(const ChunkedArguments& arguments, Header& header)
      : arguments_(arguments),
        shape_(arguments.batch.shape),
        header_(header),
        segment_(header.segment) {}

  __device__ __forceinline__ void Solve(int solver) {
    const int solvers = min(Isa::kSolvers, arguments_.stages);
    const int end = segment_.end_token;
    int first = solver < solvers ? segment_.first_token + solver * kSide : end;
    const HeadRows values = segment_.v.From(header_.first_column);
    for (RingTurn turn = {solver}; first < end; first += solvers * kSide) {
      LoadAndSolveChunk<kOutputs>(
          segment_, shape_.key_size, first, values,
          [&] { Isa::Await(header_.used[turn.stage], turn.parity ^ 1); }, StageOf(turn));
      Isa::PublishWrites();
      Announce(header_.solved[turn.stage]);
      turn.Skip(solvers, arguments_.stages);
    }
    if (kOutputs && solver + 1 == Isa::kSolvers) PrefetchSuccessor();
  }

  __device__ __forceinline__ void Advance() {
    StateStrips<kDType, kKeySize, kColumns / kSliceWarps / kSide> state(shape_, FirstColumn(),
                                                                        HasTransition());
    if constexpr (kOutputs) {
      state.Load(segment_.from);
    } else if (state.of_transition()) {
      state.SetIdentity();
    }
    ChunkOutput output(arguments_.batch, segment_, state.column());
    RingTurn turn;
    const auto await_chunk = [&] {
      if (output.tokens_left() > 0) Isa::Await(header_.solved[turn.stage], turn.parity);
    };
    await_chunk();
    while (output.tokens_left() > 0) {
      const RingTurn current = turn;
      const ChunkOutput own = output;
      turn.Skip(1, arguments_.stages);
      output.Next();
      Isa::Advance(state, StageOf(current), own, await_chunk,
                   [&] { Announce(header_.used[current.stage]); });
    }
    state.of_transition() ? state.StoreTransition(segment_) : state.Store(segment_.to);
  }

 private:
  static constexpr int kColumns = SliceColumns(kKeySize);
  static constexpr int kSliceWarps = Isa::kStateWarps / (Isa::kPaired ? 2 : 1);

  // Whether a state warp's columns are of M, whose blocks or warps come after those of N.
  __device__ bool HasTransition() const {
    if constexpr (Isa::kPaired) return FreshWarp() >= kSliceWarps;
    return !kOutputs && header_.first_column >= shape_.value_size;
  }

  __device__ int FirstColumn() const {
    const int before = !Isa::kPaired && HasTransition() ? RoundUp(shape_.value_size, kColumns) : 0;
    return header_.first_column - before +
           (FreshWarp() & (kSliceWarps - 1)) * (kColumns / kSliceWarps);
  }

  __device__ Stage& StageOf(RingTurn turn) const {
    return reinterpret_cast<Stage*>(&header_ + 1)[turn.stage];
  }

  __device__ __forceinline__ static void Announce(Barrier& barrier) {
    __syncwarp();
    if (Lane() == 0) barrier.Arrive();
  }

  // A block starts by waiting for memory. So a solver with no chunk left brings to L2 what is first
  // read by the block that will take this one's place, or a neighbour's.
  __device__ __forceinline__ void PrefetchSuccessor() const {
    const GatedDeltaBatch& batch = arguments_.batch;
    const uint32_t block = blockIdx.x + arguments_.multiprocessors;
    if (block >= gridDim.x || block % arguments_.slices != 0) return;
    Segment next;
    next.Plan(batch, batch.tiles[block / arguments_.slices]);
    const auto prefetch = [](const void* start, int64_t bytes, int lane, int lanes) {
      if (start == nullptr) return;
#pragma unroll 1
      for (int at = lane * kLineBytes; at < bytes; at += lanes * kLineBytes) {
        PrefetchToL2(static_cast<const std::byte*>(start) + at);
      }
    };
    prefetch(next.from, ByteCount(DType::kFloat32, shape_.state_size()), Lane(), kWarpSize);
    const int token = next.first_token + OwnToken();
    if (token >= next.end_token) return;
    for (const HeadRows& rows : {next.q, next.k, next.v}) {
      prefetch(rows.Row(token), rows.bytes, Lane() / kSide, 2);
    }
    const auto prefetch_gate = [&](const Gate& gate, int channels) {
      if (gate.data == nullptr) return;
      prefetch(static_cast<const std::byte*>(gate.data) +
                   ByteCount(gate.dtype, gate.Index(token, next.state_head)),
               ByteCount(gate.dtype, channels), Lane() / kSide, 2);
    };
    prefetch_gate(next.sequence.g, kPerChannel ? shape_.key_size : 1);
    prefetch_gate(next.sequence.beta, 1);
  }

  const ChunkedArguments& arguments_;
  const GatedDeltaShape& shape_;
  Header& header_;
  const Segment& segment_;
};

template <typename Isa>
inline constexpr int kChunkedThreads = (Isa::kStateWarps + Isa::kSolvers) * kWarpSize;

template <typename Isa, DType kDType, int kKeySize, bool kPerChannel, bool kOutputs>
__global__ void __launch_bounds__(kChunkedThreads<Isa>, 1)
    ChunkedGatedDeltaKernel(const __grid_constant__ ChunkedArguments arguments) {
  using Block = ChunkedBlock<Isa, kDType, kKeySize, kPerChannel, kOutputs>;
  // NOLINTNEXTLINE(bugprone-dynamic-static-initializers): nothing initialises shared memory.
  extern __shared__ __align__(kSwizzleBytes) std::byte memory[];
  auto& header = *reinterpret_cast<Block::Header*>(memory);
  const int warp = FreshWarp();
  if (warp == 1 && Lane() < Isa::kMaxStages) {
    header.solved[Lane()].Init(1);
    header.used[Lane()].Init(Isa::kStateWarps);
  }
  // Summaries run beside the launch before them, which has itself waited for the inputs.
  if constexpr (kOutputs) AwaitPreviousKernel();
  AllowDependentLaunch();
  if (threadIdx.x == 0) {
    header.segment.Plan(arguments.batch, arguments.batch.tiles[blockIdx.x / arguments.slices]);
    header.first_column = static_cast<int>(blockIdx.x % arguments.slices) * SliceColumns(kKeySize);
  }
  __syncthreads();

  if (warp < Isa::kStateWarps) {
    Isa::StartAdvancing();
    Block(arguments, header).Advance();
  } else {
    Isa::StartSolving();
    Block(arguments, header).Solve(warp - Isa::kStateWarps);
    // The join needs that launch too. Any other block that waited would keep a later one out.
    if (!kOutputs && blockIdx.x + 1 == gridDim.x) AwaitPreviousKernel();
  }
}

template <typename Isa, DType kDType, int kKeySize, bool kPerChannel, bool kOutputs>
cudaError_t LaunchChunkedAs(const ChunkedLimits& limits, const GatedDeltaBatch& batch,
                            cudaStream_t stream) {
  constexpr int kHeaderBytes = sizeof(RingHeader<Isa::kMaxStages>);
  constexpr int kStageBytes = sizeof(Chunk<kDType, kKeySize, kPerChannel>);
  const ChunkedArguments arguments = {
      .batch = batch,
      .slices = static_cast<uint32_t>(Slices(batch.shape, batch.phase, Isa::kPaired)),
      .stages = std::min(Isa::kMaxStages, (limits.shared_bytes - kHeaderBytes) / kStageBytes),
      .multiprocessors = static_cast<uint32_t>(limits.multiprocessors)};
  return LaunchKernel(
      ChunkedGatedDeltaKernel<Isa, kDType, kKeySize, kPerChannel, kOutputs>,
      {.blocks = batch.tile_count * arguments.slices,
       .threads = kChunkedThreads<Isa>,
       .shared_bytes = static_cast<size_t>(kHeaderBytes + arguments.stages * kStageBytes),
       .dependent = limits.dependent},
      stream, arguments);
}

template <template <int, bool> typename Isa>
cudaError_t LaunchChunked(const ChunkedLimits& limits, const GatedDeltaBatch& batch,
                          cudaStream_t stream) {
  return DispatchChunk(batch.shape, [&]<DType kDType, int kKeySize, bool kPerChannel>() {
    if constexpr (!Isa<kKeySize, true>::Takes(kPerChannel)) {
      return LaunchAmpereGatedDelta(limits, batch, stream);
    } else {
      const auto launch =
          batch.phase == GatedDeltaPhase::kOutput
              ? LaunchChunkedAs<Isa<kKeySize, true>, kDType, kKeySize, kPerChannel, true>
              : LaunchChunkedAs<Isa<kKeySize, false>, kDType, kKeySize, kPerChannel, false>;
      return launch(limits, batch, stream);
    }
  });
}

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_GATED_DELTA_BLOCK_CUH_
