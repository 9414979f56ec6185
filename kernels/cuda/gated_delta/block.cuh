// The gated delta rule on tensor cores, 16 tokens at a time. chunk.cuh has the algebra.
//
// A job is a slice of the columns of one head of one segment, or in a summary a slice of its N, its
// M or both. Chunks pass through a ring in shared memory, as long as the GPU has room for, and
// nothing but the outputs and the last state is written to device memory.
//   state warps  a share of the slice each, in registers from the first chunk to the last
//   the solvers  a chunk each in turn: they load it, and work out what does not depend on the state
//
// A block that computes outputs takes jobs until none is left, and its solvers are into the next
// before its state warps end the last. That hides the several microseconds of a job's start.
//
// `Isa` is what ampere.cu and hopper.cu do in their own ways: mainly Advance, which takes the state
// through a chunk. Where it suits them, they wait for the next chunk and release this one.
#ifndef ATTND_KERNELS_CUDA_GATED_DELTA_BLOCK_CUH_
#define ATTND_KERNELS_CUDA_GATED_DELTA_BLOCK_CUH_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "kernels/cuda/dependent_launch.cuh"
#include "kernels/cuda/gated_delta/chunk.cuh"
#include "kernels/cuda/gated_delta/launch.h"
#include "kernels/cuda/gated_delta/prefetch.cuh"
#include "kernels/cuda/gated_delta/segment.cuh"
#include "kernels/cuda/gated_delta/solve_chunk.cuh"
#include "kernels/cuda/gated_delta/state_strips.cuh"
#include "kernels/cuda/hopper/sync.cuh"
#include "kernels/cuda/l2_cache.cuh"

namespace attnd::cuda {

struct ChunkedArguments {
  SlicedBatch batch;
  int32_t stages;
};

struct Job {
  // False when the block is to end.
  bool exists;
  // Of the slice.
  int first_column;
  Segment segment;
};

// The ring's chunks follow it in shared memory.
template <int kMaxStages>
struct alignas(kSwizzleBytes) RingHeader {
  // They are a ring too.
  static constexpr int kJobs = 3;

  Job jobs[kJobs];
  Barrier planned[kJobs];
  Barrier finished[kJobs];
  Barrier solved[kMaxStages];
  Barrier used[kMaxStages];
};

// A place in a ring.
struct RingTurn {
  __device__ void Skip(int places, int stages) {
    stage += places;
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
      : arguments_(arguments), shape_(arguments.batch.shape), header_(header) {}

  // By one warp.
  __device__ __forceinline__ void InitBarriers() {
    if (Lane() < Isa::kMaxStages) {
      header_.solved[Lane()].Init(1);
      header_.used[Lane()].Init(Isa::kStateWarps);
    }
    if (Lane() < Header::kJobs) {
      header_.planned[Lane()].Init(1);
      header_.finished[Lane()].Init(Isa::kStateWarps + solvers());
    }
  }

  __device__ __forceinline__ void Solve(int solver) {
    if (solver >= solvers()) return;
    RingTurn turn = {solver};
    // Where the solver's next chunk is in its job. The turns run on from one job into the next.
    int offset = solver * kSide;
    EachJob(
        [&](RingTurn place, bool first) {
          if (offset == 0) PlanJob(place, first);
        },
        [&](const Job& job) {
          const Segment& segment = job.segment;
          int first = segment.first_token + offset;
          for (; first < segment.end_token; first += solvers() * kSide) {
            LoadAndSolveChunk<kOutputs>(
                segment, shape_.key_size, first, segment.v.From(job.first_column),
                [&] { Isa::Await(header_.used[turn.stage], turn.parity ^ 1); }, StageOf(turn));
            Isa::PublishWrites();
            Announce(header_.solved[turn.stage]);
            turn.Skip(solvers(), arguments_.stages);
          }
          offset = (first - segment.end_token) & -kSide;
        });
  }

  __device__ __forceinline__ void Advance() {
    RingTurn turn;
    EachJob([](RingTurn, bool) {}, [&](const Job& job) { Advance(job, turn); });
  }

 private:
  static constexpr int kColumns = SliceColumns(kKeySize);
  static constexpr int kSliceWarps = Isa::kStateWarps / (Isa::kPaired ? 2 : 1);

  __device__ int solvers() const { return min(Isa::kSolvers, arguments_.stages); }

  __device__ __forceinline__ void EachJob(auto before, auto run) {
    RingTurn place;
#pragma unroll 1
    for (bool first = true; first || kOutputs; first = false) {
      before(place, first);
      Isa::Await(header_.planned[place.stage], place.parity);
      if (Uniform(header_.jobs[place.stage].exists) == 0) return;
      run(header_.jobs[place.stage]);
      Announce(header_.finished[place.stage]);
      place.Skip(1, Header::kJobs);
    }
  }

  // By the solver that gets its first chunk. Jobs are numbered as if each had a block.
  __device__ __forceinline__ void PlanJob(RingTurn place, bool first) {
    const SlicedBatch& batch = arguments_.batch;
    Job& job = header_.jobs[place.stage];
    Isa::Await(header_.finished[place.stage], place.parity ^ 1);
    if (Lane() == 0) {
      uint32_t index = first ? blockIdx.x : gridDim.x;
      // Each block claims once in vain, and the last claim of all returns the counter to 0.
      if (!first && index < batch.blocks()) {
        index += atomicInc(batch.tile_counter, batch.blocks() - 1);
      }
      job.exists = index < batch.blocks();
      if (job.exists) {
        job.first_column = batch.slice(index) * kColumns;
        job.segment.Plan(batch, batch.tile(index));
      }
    }
    Announce(header_.planned[place.stage]);
    if (!first && job.exists && job.segment.from != nullptr) {
      // Only one job ahead of the state warps, or short jobs would push one another out of L2.
      place.Skip(1, Header::kJobs);
      Isa::Await(header_.finished[place.stage], place.parity ^ 1);
      PrefetchShareOfState(shape_, job.segment.from, job.first_column, kColumns, Lane(), kWarpSize);
    }
    __syncwarp();
  }

  __device__ __forceinline__ void Advance(const Job& job, RingTurn& turn) {
    const Segment& segment = job.segment;
    StateStrips<kDType, kKeySize, kColumns / kSliceWarps / kSide> state(shape_, FirstColumn(job),
                                                                        HasTransition(job));
    if constexpr (kOutputs) {
      state.Load(segment.from);
    } else if (state.of_transition()) {
      state.SetIdentity();
    }
    ChunkOutput output(arguments_.batch, segment, state.column());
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
    state.of_transition() ? state.StoreTransition(segment) : state.Store(segment.to);
  }

  // Whether a state warp's columns are of M, whose jobs or warps come after those of N.
  __device__ bool HasTransition(const Job& job) const {
    if constexpr (Isa::kPaired) return FreshWarp() >= kSliceWarps;
    return !kOutputs && job.first_column >= shape_.value_size;
  }

  __device__ int FirstColumn(const Job& job) const {
    const int before =
        !Isa::kPaired && HasTransition(job) ? RoundUp(shape_.value_size, kColumns) : 0;
    return job.first_column - before + (FreshWarp() & (kSliceWarps - 1)) * (kColumns / kSliceWarps);
  }

  __device__ Stage& StageOf(RingTurn turn) const {
    return reinterpret_cast<Stage*>(&header_ + 1)[turn.stage];
  }

  __device__ __forceinline__ static void Announce(Barrier& barrier) {
    __syncwarp();
    if (Lane() == 0) barrier.Arrive();
  }

  const ChunkedArguments& arguments_;
  const GatedDeltaShape& shape_;
  Header& header_;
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
  if (threadIdx.x == kWarpSize) {
    PrefetchToL2(arguments.batch.tiles + arguments.batch.tile());
    arguments.batch.PrefetchSequence(arguments.batch.tile());
  }
  if (warp == 0) Block(arguments, header).InitBarriers();
  // Summaries run beside the launch before them, which has itself waited for the inputs.
  if constexpr (kOutputs) AwaitPreviousKernel();
  AllowDependentLaunch();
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
  constexpr auto kKernel = ChunkedGatedDeltaKernel<Isa, kDType, kKeySize, kPerChannel, kOutputs>;
  const ChunkedArguments arguments = {
      .batch = SlicedBatch(batch, Slices(batch.shape, batch.phase, Isa::kPaired)),
      .stages = std::min(Isa::kMaxStages, (limits.shared_bytes - kHeaderBytes) / kStageBytes)};
  const size_t shared_bytes = kHeaderBytes + size_t{kStageBytes} * arguments.stages;
  uint32_t blocks = arguments.batch.blocks();
  if (kOutputs && std::cmp_greater(blocks, limits.multiprocessors)) {
    int resident = 0;
    cudaError_t error = AllowSharedBytes(reinterpret_cast<const void*>(kKernel), shared_bytes);
    if (error == cudaSuccess) {
      error = cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, kKernel,
                                                            kChunkedThreads<Isa>, shared_bytes);
    }
    if (error != cudaSuccess) return error;
    blocks = std::min<uint32_t>(blocks, resident * limits.multiprocessors);
  }
  return LaunchKernel(kKernel,
                      {.blocks = blocks,
                       .threads = kChunkedThreads<Isa>,
                       .shared_bytes = shared_bytes,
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
