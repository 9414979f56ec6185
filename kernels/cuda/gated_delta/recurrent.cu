// The gated delta rule one token at a time, in float32, for any shape and GPU from sm_80.
//
// The columns of a state do not depend on one another, so a block keeps a slice of them in its
// registers from the first token to the last. A decode step is over in a few microseconds, and each
// trip to memory counts: a block asks for its state and its first tokens at once, and a few
// sequences travel as the kernel's arguments.
#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "kernels/cuda/ampere/async_copy.cuh"
#include "kernels/cuda/elements.cuh"
#include "kernels/cuda/gated_delta/launch.h"
#include "kernels/cuda/gated_delta/prefetch_sequence.cuh"
#include "kernels/cuda/gated_delta/recurrent_state.cuh"
#include "kernels/cuda/gated_delta/token_round.cuh"

namespace attnd::cuda {
namespace {

// Exact division by one multiplication.
class Divisor {
 public:
  explicit Divisor(uint32_t divisor) : inverse_(UINT64_MAX / divisor) {}

  __device__ int Divide(uint32_t n) const { return static_cast<int>(__umul64hi(n + 1, inverse_)); }

 private:
  uint64_t inverse_;
};

// Where the heads of q, k, v or out lie, in bytes.
struct HeadLayout {
  __device__ int64_t Offset(int row, int out_head) const {
    return row * row_stride + int64_t{sharing.Divide(out_head)} * head_stride;
  }

  int64_t row_stride;
  int32_t head_stride;
  // The output heads to each of its own.
  Divisor sharing;
};

struct RecurrentArguments {
  GatedDeltaBatch batch;
  // Blocks for each tile, and tiles for each sequence.
  int32_t slices;
  int32_t out_heads;
  Divisor by_slices;
  Divisor by_out_heads;
  Divisor state_sharing;
  HeadLayout q;
  HeadLayout k;
  HeadLayout v;
  HeadLayout out;
  // How many tiles ahead to prefetch: half of those under way at once, as more would crowd L2.
  int32_t successor;
};

struct TileWork {
  const GatedDeltaSequence& sequence;
  int head;
};

// For a small launch, whose time is that of a block or two.
struct FromArguments {
  static constexpr bool kSmall = true;

  GatedDeltaSequence sequences[kMaxHostSequences];
};

struct FromTables {
  static constexpr bool kSmall = false;
};

__device__ TileWork FindWork(const FromArguments& source, const RecurrentArguments& arguments,
                             int tile) {
  const int index = arguments.by_out_heads.Divide(tile);
  return {source.sequences[index], tile - index * arguments.out_heads};
}

__device__ TileWork FindWork(const FromTables& /*source*/, const RecurrentArguments& arguments,
                             int tile) {
  const GatedDeltaBatch& batch = arguments.batch;
  PrefetchSequence(batch, arguments.by_out_heads.Divide(tile));
  return {batch.sequences[batch.tiles[tile].sequence], batch.tiles[tile].head};
}

template <DType kDType, int kKeySize, int kOwnRows, typename Source>
class RecurrentBlock {
 public:
  using State = RecurrentState<kKeySize, kOwnRows>;

  struct Memory {
    // Rounds take turns, so that one may be staged while the last one's outputs are written.
    State::Token tokens[2][kRoundTokens];
    State::Parts recalled[kRoundTokens];
    State::Parts out[kRoundTokens];
  };

  __device__ RecurrentBlock(const RecurrentArguments& arguments, TileWork work, int tile)
      : arguments_(arguments),
        shape_(arguments.batch.shape),
        sequence_(work.sequence),
        head_(work.head),
        tile_(tile),
        slice_(static_cast<int>(blockIdx.x) - tile * arguments.slices) {}

  __device__ __forceinline__ void Run(Memory& memory) {
    const int state_head = arguments_.state_sharing.Divide(head_);
    State state;
    if (sequence_.initial_state != nullptr) {
      state.template Load<Source::kSmall>(shape_, sequence_.initial_state + StateStart(state_head),
                                          first_column());
    }
    RoundCursors cursors = FirstCursors(state_head);
#pragma unroll 1
    for (int first = 0; first < sequence_.length; first += kRoundTokens) {
      auto& tokens = memory.tokens[first / kRoundTokens % 2];
      const Round round(shape_, sequence_, first, shape_.value_size - first_column(), cursors);
      if (!Source::kSmall && first == 0) PrefetchSuccessor();
      round.Stage(tokens);
      const int count = min(kRoundTokens, sequence_.length - first);
      const bool l2norm = sequence_.l2norm;
      const bool delta = sequence_.delta;
      __syncthreads();
#pragma unroll 1
      for (int i = 0; i < count; ++i) {
        if (!tokens[i].live) continue;
        state.Step(tokens[i], l2norm ? InverseNorm(tokens[i].k_squares) : 1, delta,
                   memory.recalled[i], memory.out[i]);
      }
      __syncthreads();
      if (Warp() < count) WriteOutput(first + Warp(), tokens[Warp()], memory.out[Warp()]);
    }
    // The first of the output heads that share a state stores it.
    if (head_ == 0 || arguments_.state_sharing.Divide(head_ - 1) != state_head) {
      state.Store(shape_, sequence_.final_state + StateStart(state_head), first_column());
    }
  }

 private:
  using Round = TokenRound<kDType, kKeySize, State::kColumns>;

  __device__ int first_column() const { return slice_ * State::kColumns; }
  __device__ int64_t StateStart(int state_head) const { return state_head * shape_.state_size(); }

  __device__ static float InverseNorm(const float (&squares)[kRoundTokens]) {
    return rsqrtf(squares[0] + squares[1] + squares[2] + squares[3] + kL2NormEpsilon);
  }

  __device__ __forceinline__ RoundCursors FirstCursors(int state_head) const {
    const auto cursor = [&](const void* data, const HeadLayout& layout, uint32_t element) {
      return Cursor(static_cast<const std::byte*>(data) + layout.Offset(sequence_.row, head_) +
                        element * Round::kBytes,
                    layout.row_stride);
    };
    const GatedDeltaBatch& batch = arguments_.batch;
    const int channel = static_cast<int>(threadIdx.x);
    return {.q = cursor(batch.q, arguments_.q, channel),
            .k = cursor(batch.k, arguments_.k, channel),
            .g = GateBits::CursorAt(sequence_.g, state_head, shape_.gate_per_channel ? channel : 0),
            .v = cursor(batch.v, arguments_.v, first_column() + Lane()).Skip(Warp()),
            .beta = GateBits::CursorAt(sequence_.beta, state_head, 0).Skip(Warp())};
  }

  // By one warp.
  __device__ __forceinline__ void WriteOutput(int index, const State::Token& token,
                                              const State::Parts& parts) const {
    const float factor = sequence_.scale * (sequence_.l2norm ? InverseNorm(token.q_squares) : 1);
    std::byte* out = static_cast<std::byte*>(arguments_.batch.out) +
                     arguments_.out.Offset(sequence_.row + index, head_);
#pragma unroll
    for (int first = 0; first < State::kColumns; first += kWarpSize) {
      const int column = first_column() + first + Lane();
      const float value = token.live ? factor * parts.Total(first + Lane()) : 0;
      if (column < shape_.value_size) StoreOne(kDType, out, column, value);
    }
  }

  // Blocks that start together also compute together, and memory would then be idle. So a tile's
  // blocks bring to L2 the state of one that will start soon.
  __device__ __forceinline__ void PrefetchSuccessor() const {
    const GatedDeltaBatch& batch = arguments_.batch;
    if (arguments_.successor >= batch.tile_count - tile_) return;
    const GatedDeltaTile next = batch.tiles[tile_ + arguments_.successor];
    const float* state = batch.sequences[next.sequence].initial_state;
    if (state == nullptr) return;
    state += StateStart(arguments_.state_sharing.Divide(next.head));
    // A cache line has a warp's worth of floats.
    const int share = shape_.key_size * State::kColumns;
    const int end = min((slice_ + 1) * share, shape_.key_size * shape_.value_size);
#pragma unroll 1
    for (int at = slice_ * share + static_cast<int>(threadIdx.x) * kWarpSize; at < end;
         at += kRecurrentThreads * kWarpSize) {
      PrefetchToL2(state + at);
    }
  }

  const RecurrentArguments& arguments_;
  const GatedDeltaShape& shape_;
  const GatedDeltaSequence& sequence_;
  int head_;
  int tile_;
  int slice_;
};

// As many as their registers allow.
constexpr int ResidentBlocks(int own_rows, bool small) {
  if (own_rows == 16) return 4;
  return small ? 5 : 6;
}

template <DType kDType, int kKeySize, int kOwnRows, typename Source>
__global__ void __launch_bounds__(kRecurrentThreads, ResidentBlocks(kOwnRows, Source::kSmall))
    RecurrentGatedDeltaKernel(const __grid_constant__ RecurrentArguments arguments,
                              const __grid_constant__ Source source) {
  using Block = RecurrentBlock<kDType, kKeySize, kOwnRows, Source>;
  __shared__ typename Block::Memory memory;
  const int tile = arguments.by_slices.Divide(blockIdx.x);
  Block(arguments, FindWork(source, arguments, tile), tile).Run(memory);
}

template <DType kDType, int kKeySize, int kOwnRows, typename Source>
cudaError_t Launch(int multiprocessors, const GatedDeltaBatch& batch, const Source& source,
                   cudaStream_t stream) {
  const GatedDeltaShape& shape = batch.shape;
  const int32_t slices = CeilDiv(
      shape.value_size, RecurrentBlock<kDType, kKeySize, kOwnRows, Source>::State::kColumns);
  const int32_t out_heads = shape.out_heads();
  const auto layout = [&](int32_t heads, int32_t size) {
    const int32_t bytes = HeadBytes(kDType, size);
    return HeadLayout{int64_t{heads} * bytes, bytes, Divisor(out_heads / heads)};
  };
  const RecurrentArguments arguments = {
      .batch = batch,
      .slices = slices,
      .out_heads = out_heads,
      .by_slices = Divisor(slices),
      .by_out_heads = Divisor(out_heads),
      .state_sharing = Divisor(out_heads / shape.state_heads()),
      .q = layout(shape.q_heads, shape.key_size),
      .k = layout(shape.k_heads, shape.key_size),
      .v = layout(shape.v_heads, shape.value_size),
      .out = layout(out_heads, shape.value_size),
      .successor = CeilDiv(multiprocessors * ResidentBlocks(kOwnRows, Source::kSmall) / 2, slices)};
  RecurrentGatedDeltaKernel<kDType, kKeySize, kOwnRows, Source>
      <<<static_cast<uint32_t>(batch.tile_count) * slices, kRecurrentThreads, 0, stream>>>(
          arguments, source);
  return cudaGetLastError();
}

template <DType kDType, typename Source>
cudaError_t LaunchForDType(int multiprocessors, const GatedDeltaBatch& batch, const Source& source,
                           cudaStream_t stream) {
  const GatedDeltaShape& shape = batch.shape;
  if (shape.key_size <= 64) return Launch<kDType, 64, 8>(multiprocessors, batch, source, stream);
  if (shape.key_size > 128) {
    return Launch<kDType, kMaxGatedDeltaSize, 16>(multiprocessors, batch, source, stream);
  }
  if constexpr (Source::kSmall) {
    // Threads with fewer rows are done sooner, if all their blocks fit on the GPU at once.
    const int32_t slices = CeilDiv(shape.value_size, RecurrentState<128, 8>::kColumns);
    if (int64_t{batch.tile_count} * slices <= multiprocessors * ResidentBlocks(8, true)) {
      return Launch<kDType, 128, 8>(multiprocessors, batch, source, stream);
    }
  }
  return Launch<kDType, 128, 16>(multiprocessors, batch, source, stream);
}

}  // namespace

cudaError_t LaunchRecurrentGatedDelta(int multiprocessors, const GatedDeltaBatch& batch,
                                      cudaStream_t stream) {
  // For each multiprocessor: as much of the states as two waves of its blocks hold.
  constexpr int64_t kSmallElements = 64 << 10;
  const auto launch = [&](const auto& source) {
    const DType dtype = batch.shape.dtype;
    if (dtype == DType::kFloat32)
      return LaunchForDType<DType::kFloat32>(multiprocessors, batch, source, stream);
    if (dtype == DType::kFloat16)
      return LaunchForDType<DType::kFloat16>(multiprocessors, batch, source, stream);
    return LaunchForDType<DType::kBFloat16>(multiprocessors, batch, source, stream);
  };
  if (batch.host_sequences == nullptr ||
      batch.tile_count * batch.shape.state_size() > multiprocessors * kSmallElements) {
    return launch(FromTables{});
  }
  FromArguments source;
  std::copy_n(batch.host_sequences, batch.tile_count / batch.shape.out_heads(), source.sequences);
  return launch(source);
}

}  // namespace attnd::cuda
