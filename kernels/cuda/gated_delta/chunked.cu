// The gated delta rule on Hopper's tensor cores, 64 tokens at a time. chunk.cuh has the algebra.
//
// A block takes one head of one segment. Chunks pass through a ring in shared memory, and nothing
// but the outputs and the last state is written to device memory.
//   warpgroup 0   one warp loads Q, K and V; others work out each chunk's factors
//   warpgroup 1   (I + L)^-1 and A, which do not depend on the state
//   the others    64 columns of the state each, in registers from the first chunk to the last
// The state is held transposed, as are U and the output. Each is then the left operand of the next
// product, which wgmma takes from registers, and the state's warpgroups never wait for each other.
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "kernels/cuda/dependent_launch.cuh"
#include "kernels/cuda/gated_delta/chunk.cuh"
#include "kernels/cuda/gated_delta/launch.h"
#include "kernels/cuda/gated_delta/prepare_chunk.cuh"
#include "kernels/cuda/gated_delta/segment.cuh"
#include "kernels/cuda/gated_delta/triangular_inverse.cuh"
#include "kernels/cuda/hopper/move_fragment.cuh"
#include "kernels/cuda/hopper/sync.cuh"
#include "kernels/cuda/hopper/wgmma.cuh"

namespace attnd::cuda {
namespace {

constexpr int kWarpsPerGroup = kWarpgroupSize / kWarpSize;
// Named barriers, one for each warpgroup of that kind.
constexpr int kSolverBarrier = 1;
constexpr int kStateBarrier = 3;

struct Arguments {
  CUtensorMap q;
  CUtensorMap k;
  CUtensorMap v;
  CUtensorMap out;
  GatedDeltaBatch batch;
};

// Without kOutputs, a block only summarises its segment, passing over it once for N and once for M.
// That leaves the state so little to do that it takes two solvers, on alternate chunks, to keep up.
template <int kSize, bool kOutputs>
struct Shared {
  static constexpr int kStages = kOutputs ? 3 : 4;
  // Each of these keeps to its own stages.
  static constexpr int kPreparers = kOutputs ? 3 : 2;
  static constexpr int kSolvers = kOutputs ? 1 : 2;
  static constexpr int kStateGroups = kSize / kWarpgroupRows;
  static constexpr int kFirstStateWarp = (1 + kSolvers) * kWarpsPerGroup;
  static constexpr int kThreads = (1 + kSolvers + kStateGroups) * kWarpgroupSize;

  ChunkTiles<kSize, kOutputs> tiles[kStages];
  SharedTile<kChunkTokens, kSize> out;
  // Two for each solver, as a fast warp may be a chunk ahead of a slow one.
  SquareExchange exchanges[2 * kSolvers];
  ChunkFactors factors[kStages];
  Segment segment;
  // A chunk's barriers, in the order that they complete.
  Barrier loaded[kStages];
  Barrier prepared[kStages];
  Barrier solved[kStages];
  Barrier used[kStages];
};

template <DType kDType, int kSize, bool kOutputs>
class Block {
 public:
  __device__ Block(const Arguments& arguments, Shared<kSize, kOutputs>& shared)
      : arguments_(arguments),
        shape_(arguments.batch.shape),
        shared_(shared),
        segment_(shared.segment),
        chunks_(Uniform(shared.segment.chunks()) * (kOutputs ? 1 : 2)) {}

  // Run by one thread.
  __device__ __forceinline__ void Load() {
    [[maybe_unused]] const int q_head = shape_.HeadOf(segment_.head, shape_.q_heads);
    const int k_head = shape_.HeadOf(segment_.head, shape_.k_heads);
    const int v_head = shape_.HeadOf(segment_.head, shape_.v_heads);
#pragma unroll 1
    for (uint32_t chunk = 0; chunk < chunks_; ++chunk) {
      const uint32_t stage = chunk % kStages;
      const int row = segment_.sequence.row + FirstToken(chunk);
      auto& tiles = shared_.tiles[stage];
      Barrier& loaded = shared_.loaded[stage];
      shared_.used[stage].Wait(Parity(chunk) ^ 1);
      tiles.k.Load(arguments_.k, row, k_head, loaded);
      if constexpr (kOutputs) tiles.q.Load(arguments_.q, row, q_head, loaded);
      IsTransition(chunk) ? loaded.Arrive() : tiles.v.Load(arguments_.v, row, v_head, loaded);
    }
  }

  __device__ __forceinline__ void Prepare(uint32_t first_chunk) {
    for (uint32_t chunk = first_chunk; chunk < chunks_; chunk += Layout::kPreparers) {
      const uint32_t stage = chunk % kStages;
      const ChunkPreparation preparation(segment_.sequence, segment_.state_head, FirstToken(chunk));
      shared_.loaded[stage].Wait(Parity(chunk));
      preparation.Finish<kDType>(shared_.tiles[stage], shared_.factors[stage]);
      Announce(shared_.prepared[stage]);
    }
  }

  __device__ __forceinline__ void Solve(uint32_t first_chunk) {
    for (uint32_t chunk = first_chunk; chunk < chunks_; chunk += Layout::kSolvers) {
      const int warp = FreshWarp() & (kWarpsPerGroup - 1);
      const int first_row = 16 * warp;
      const uint32_t stage = chunk % kStages;
      auto& tiles = shared_.tiles[stage];
      const ChunkFactors& factors = shared_.factors[stage];
      Tokens lower;
      Tokens attend;
      shared_.prepared[stage].Wait(Parity(chunk));
      StartProductTransposed<kDType>(lower, tiles.k, 0, tiles.k);
      if constexpr (kOutputs) StartProductTransposed<kDType>(attend, tiles.q, 0, tiles.k);
      const PerColumn<32> first_columns(factors.column_exponent);
      const int top = first_row + Tokens::Row(0);
      const auto per_row = [&](const PerToken& tokens) {
        return float2{tokens.values[top], tokens.values[top + 8]};
      };
      const float2 row_exponent = per_row(factors.row_exponent);
      AwaitProduct<0>(lower);
      if constexpr (kOutputs) Pin(attend);

      // Only now are there registers for these.
      const PerColumn<32> last_columns(factors.column_exponent, 32);
      const int past_diagonal = top - Tokens::Column(0);
      lower.ForEach([&](float& value, int half, int i) {
        const auto own = [&](float2 rows) { return half == 0 ? rows.x : rows.y; };
        const bool causal = i / 2 * 8 + i % 2 - 8 * half <= past_diagonal;
        const float column_exponent = i < 8 ? first_columns[i % 8] : last_columns[i % 8];
        const float decay = FastExp2(causal ? own(row_exponent) - column_exponent : -INFINITY);
        value *= decay;
        if constexpr (kOutputs) attend(half, i) *= decay;
      });
      const auto scale_rows = [&](Tokens& matrix, const PerToken& tokens) {
        const float2 factor = per_row(tokens);
        matrix.ForEach(
            [&](float& value, int half, int) { value *= half == 0 ? factor.x : factor.y; });
      };
      scale_rows(lower, factors.lower);
      if constexpr (kOutputs) {
        scale_rows(attend, factors.attend);
        PackedTokens packed;
        packed.Pack(attend);
        StoreFragment(packed, tiles.attend, first_row, 0);
      }
      InvertTriangular(lower, warp, shared_.exchanges[chunk % (2 * Layout::kSolvers)],
                       kSolverBarrier + static_cast<int>(chunk % Layout::kSolvers),
                       [&](int first_column, Fragment<16>& square) {
                         PerColumn<16>(factors.beta, first_column).Scale(square);
                         PackedFragment<kDType, 16> packed;
                         packed.Pack(square);
                         StoreFragment(packed, tiles.solve, first_row, first_column);
                       });
      Announce(shared_.solved[stage]);
    }
  }

  __device__ __forceinline__ void Advance() {
    Fragment<kSize> state;
    segment_.LoadState(shape_, FirstColumn(), false, state);
    for (uint32_t chunk = 0; chunk < chunks_; ++chunk) {
      const bool transition = IsTransition(chunk);
      if (!kOutputs && chunk == chunks_ / 2) {
        segment_.StoreState(shape_, FirstColumn(), state);
        segment_.LoadState(shape_, FirstColumn(), true, state);
      }
      const uint32_t stage = chunk % kStages;
      auto& tiles = shared_.tiles[stage];
      const ChunkFactors& factors = shared_.factors[stage];
      Tokens update;
      Tokens out;
      PackedTokens packed;

      PackedFragment<kDType, kSize> packed_state;
      packed_state.Pack(state);
      shared_.prepared[stage].Wait(Parity(chunk));
      StartProductTransposed<false>(update, packed_state, tiles.k);
      if constexpr (kOutputs) StartProductTransposed<false>(out, packed_state, tiles.q);
      if (transition) {
        packed = {};
      } else {
        LoadTransposed(packed, tiles.v, FirstColumn());
      }
      AwaitProduct<0>(update);
      if constexpr (kOutputs) Pin(out);

      const PerColumn<> recall(factors.recall);
      update.ForEach(
          [&](float& value, int half, int i) { value = fmaf(value, recall[i], packed(half, i)); });
      packed.Pack(update);
      shared_.solved[stage].Wait(Parity(chunk));
      const float decay = factors.state_decay;
      StartProductTransposed<false>(update, packed, tiles.solve);
      if constexpr (kOutputs) PerColumn<>(factors.out).Scale(out);
      state.ForEach([&](float& value, int, int) { value *= decay; });
      AwaitProduct<0>(update);

      if constexpr (kOutputs) {
        packed.Pack(update);
        const PackedTokens rest = RestOf(update, packed);
        StartProductTransposed<true>(out, packed, tiles.attend);
        StartProductTransposed<true>(out, rest, tiles.attend);
      }
      PerColumn<>(factors.update).Scale(update);
      if constexpr (kOutputs) AwaitProduct<0>(out);
      packed.Pack(update);
      // With no V, a key's first update is its only large one, and nothing cancels.
      if (!transition) {
        const PackedTokens rest = RestOf(update, packed);
        StartAddingProduct(state, packed, tiles.k);
        StartAddingProduct(state, rest, tiles.k);
        if constexpr (!kOutputs) AwaitProduct<0>(state);
      } else {
        StartAddingProduct(state, packed, tiles.k);
        if constexpr (!kOutputs) AwaitProduct<0>(state);
      }
      if constexpr (kOutputs) {
        StoreOutputs(out, FirstToken(chunk), FirstColumn());
        AwaitProduct<0>(state);
      }
      if (ElectOne()) shared_.used[stage].Arrive();
    }
    if constexpr (kOutputs) {
      segment_.StoreState(shape_, FirstColumn(), state);
      AwaitStores();
    } else {
      segment_.StoreTransition(shape_, FirstColumn(), state);
    }
  }

 private:
  using Layout = Shared<kSize, kOutputs>;
  using Tokens = Fragment<kChunkTokens>;
  using PackedTokens = PackedFragment<kDType, kChunkTokens>;

  static constexpr int kStages = Layout::kStages;

  // Of the 16 that a warp has of the state.
  __device__ static int FirstColumn() { return 16 * (FreshWarp() - Layout::kFirstStateWarp); }

  __device__ static uint32_t Parity(uint32_t chunk) { return chunk / kStages % 2; }
  __device__ bool IsTransition(uint32_t chunk) const { return !kOutputs && chunk >= chunks_ / 2; }
  __device__ int FirstToken(uint32_t chunk) const {
    if (IsTransition(chunk)) chunk -= chunks_ / 2;
    return segment_.first_token + static_cast<int>(chunk) * kChunkTokens;
  }

  // Says that this warp's writes to shared memory may be read, by the tensor cores too.
  __device__ __forceinline__ static void Announce(Barrier& barrier) {
    FenceSharedWrites();
    __syncwarp();
    if (ElectOne()) barrier.Arrive();
  }

  // What rounding left out. When a chunk's keys are alike, its updates nearly cancel but their
  // rounding errors do not, so U goes to the tensor cores as the sum of two matrices.
  __device__ __forceinline__ static PackedTokens RestOf(Tokens exact, PackedTokens rounded) {
    exact.ForEach([&](float& value, int half, int i) { value -= rounded(half, i); });
    rounded.Pack(exact);
    return rounded;
  }

  // Through the warpgroup's own panel of shared memory, which turns tokens back into rows.
  __device__ __forceinline__ void StoreOutputs(const Tokens& out, int first_token,
                                               int first_column) {
    const int panel = first_column / kPanelColumns;
    const bool leads = threadIdx.x % kWarpgroupSize == 0;
    const int row = segment_.sequence.row + first_token;
    const int tokens = segment_.end_token - first_token;
    PackedTokens packed;
    packed.Pack(out);
    if (leads) AwaitStores();
    SyncNamed(kStateBarrier + panel, kWarpgroupSize);
    StoreTransposed(packed, shared_.out, first_column);
    FenceSharedWrites();
    SyncNamed(kStateBarrier + panel, kWarpgroupSize);
    if (tokens >= kChunkTokens) {
      if (leads) shared_.out.Store(arguments_.out, panel, row, segment_.head);
      return;
    }
    // A TMA store would write on into the next sequence.
    const int pitch = HeadPitch(kDType, shape_.value_size);
    const int column = first_column + Lane() % 2 * 8;
    for (int token = Lane() / 2; token < tokens && column < pitch; token += kWarpSize / 2) {
      const int64_t head = int64_t{row + token} * shape_.out_heads() + segment_.head;
      *reinterpret_cast<uint4*>(static_cast<uint16_t*>(arguments_.batch.out) + head * pitch +
                                column) = shared_.out.Piece(token, column);
    }
  }

  const Arguments& arguments_;
  const GatedDeltaShape& shape_;
  Shared<kSize, kOutputs>& shared_;
  const Segment& segment_;
  // Of all passes.
  uint32_t chunks_;
};

template <DType kDType, int kSize, bool kOutputs>
__global__ void __launch_bounds__(Shared<kSize, kOutputs>::kThreads, 1)
    ChunkedGatedDelta(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(kSwizzleBytes) std::byte memory[];
  auto& shared = *reinterpret_cast<Shared<kSize, kOutputs>*>(memory);
  if (threadIdx.x == kWarpSize) {
    for (int stage = 0; stage < shared.kStages; ++stage) {
      shared.loaded[stage].Init(kOutputs ? 3 : 2);
      shared.prepared[stage].Init(1);
      shared.solved[stage].Init(kWarpsPerGroup);
      shared.used[stage].Init(shared.kStateGroups * kWarpsPerGroup);
    }
    FenceSharedWrites();
  }
  // Summaries run beside the launch before them, which has itself waited for the inputs.
  if constexpr (kOutputs) AwaitPreviousKernel();
  AllowDependentLaunch();
  if (threadIdx.x == 0) shared.segment.Plan(arguments.batch, arguments.batch.tiles[blockIdx.x]);
  __syncthreads();

  using Work = Block<kDType, kSize, kOutputs>;
  const int warp = FreshWarp();
  if (warp < kWarpsPerGroup) {
    GiveUpRegisters<32>();
    Work block(arguments, shared);
    if (warp < shared.kPreparers) {
      block.Prepare(warp);
    } else if (warp == kWarpsPerGroup - 1 && ElectOne()) {
      block.Load();
      // The join needs that launch too. Any other block that waited would keep a later one out.
      if (!kOutputs && blockIdx.x + 1 == gridDim.x) AwaitPreviousKernel();
    }
  } else if (warp < shared.kFirstStateWarp) {
    GiveUpRegisters<kOutputs ? 96 : 64>();
    Work(arguments, shared).Solve(warp / kWarpsPerGroup - 1);
  } else {
    ClaimRegisters<kOutputs ? 192 : 160>();
    Work(arguments, shared).Advance();
  }
}

template <int kSize, bool kOutputs>
cudaError_t Launch(const GatedDeltaBatch& batch, cudaStream_t stream) {
  const GatedDeltaShape& shape = batch.shape;
  Arguments arguments = {.batch = batch};
  // A tensor map cannot be empty, and with no tokens none is used.
  const auto map = [&](const HeadTensor& tensor, CUtensorMap& result) {
    return batch.rows == 0 ? cudaSuccess : MakeTensorMap(tensor, kChunkTokens, 1, result);
  };
  const auto kernel = shape.dtype == DType::kFloat16
                          ? ChunkedGatedDelta<DType::kFloat16, kSize, kOutputs>
                          : ChunkedGatedDelta<DType::kBFloat16, kSize, kOutputs>;
  constexpr int kBytes = sizeof(Shared<kSize, kOutputs>);
  static_assert(kBytes <= kMaxSharedBytes);
  for (const cudaError_t error :
       {map({batch.q, batch.rows, shape.q_heads, shape.key_size, shape.key_pitch()}, arguments.q),
        map({batch.k, batch.rows, shape.k_heads, shape.key_size, shape.key_pitch()}, arguments.k),
        map({batch.v, batch.rows, shape.v_heads, shape.value_size, shape.value_pitch()},
            arguments.v),
        map({batch.out, batch.rows, shape.out_heads(), shape.value_size, shape.value_pitch()},
            arguments.out)}) {
    if (error != cudaSuccess) return error;
  }
  return LaunchDependent(kernel, batch.tile_count, Shared<kSize, kOutputs>::kThreads, kBytes,
                         stream, arguments);
}

template <bool kOutputs>
cudaError_t LaunchForSize(const GatedDeltaBatch& batch, cudaStream_t stream) {
  const bool small = batch.shape.key_size <= 64 && batch.shape.value_size <= 64;
  return small ? Launch<64, kOutputs>(batch, stream)
               : Launch<kLargestChunkedHead, kOutputs>(batch, stream);
}

}  // namespace

cudaError_t LaunchChunkedGatedDelta(const GatedDeltaBatch& batch, cudaStream_t stream) {
  return batch.phase == GatedDeltaPhase::kOutput ? LaunchForSize<true>(batch, stream)
                                                 : LaunchForSize<false>(batch, stream);
}

}  // namespace attnd::cuda
