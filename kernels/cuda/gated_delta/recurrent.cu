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

#include "kernels/cuda/elements.cuh"
#include "kernels/cuda/gated_delta/gate_rows.cuh"
#include "kernels/cuda/gated_delta/launch.h"
#include "kernels/cuda/gated_delta/prefetch.cuh"
#include "kernels/cuda/gated_delta/recurrent_state.cuh"
#include "kernels/cuda/gated_delta/sliced_batch.cuh"
#include "kernels/cuda/gated_delta/staged_token.cuh"

namespace attnd::cuda {
namespace {

struct RecurrentArguments {
  SlicedBatch batch;
  // How many tiles ahead to prefetch: half of those under way at once, as more would crowd L2. In a
  // small launch it is all of them, as those that start together have nothing to gain.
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

__device__ TileWork FindWork(const FromArguments& source, const SlicedBatch& batch, int tile) {
  const int index = batch.by_out_heads.Divide(tile);
  return {source.sequences[index], tile - index * batch.out_heads};
}

__device__ TileWork FindWork(const FromTables& /*source*/, const SlicedBatch& batch, int tile) {
  batch.PrefetchSequence(tile);
  return {batch.sequences[batch.tiles[tile].sequence], batch.tiles[tile].head};
}

template <DType kDType, int kKeySize, int kOwnRows, typename Source>
class RecurrentBlock {
 public:
  using State = RecurrentState<kKeySize, kOwnRows>;

  // For a round of tokens, of which each warp reads one and writes its output.
  struct Memory {
    State::Token tokens[kRecurrentWarps];
    State::Parts recalled[kRecurrentWarps];
    State::Parts out[kRecurrentWarps];
  };

  __device__ RecurrentBlock(const SlicedBatch& batch, TileWork work)
      : batch_(batch),
        shape_(batch.shape),
        sequence_(work.sequence),
        head_(work.head),
        state_head_(batch.StateHead(head_)),
        first_column_(batch.slice() * State::kColumns) {}

  // It calls `prefetch` once, to keep memory busy while it computes.
  __device__ __forceinline__ void Run(Memory& memory, auto prefetch) {
    Bits bits;
    if constexpr (!kStateFirst) bits = Load(Warp());
    State state;
    if (sequence_.initial_state != nullptr) {
      state.template Load<Source::kSmall>(shape_, sequence_.initial_state + StateStart(),
                                          first_column_);
    }
    if constexpr (kStateFirst) bits = Load(Warp());
    // In a small launch, that would hold up what this block waits for.
    if constexpr (!Source::kSmall) prefetch();
#pragma unroll 1
    for (int first = 0; first < sequence_.length; first += kRecurrentWarps) {
      const int own = first + Warp();
      const uint32_t live =
          __ballot_sync(kAllLanes, Lane() < kRecurrentWarps && sequence_.IsLive(first + Lane()));
      if (own < sequence_.length) bits.Stage(shape_, sequence_, memory.tokens[Warp()]);
      __syncthreads();
      if (Source::kSmall && first == 0) prefetch();
      if constexpr (kReadsAhead) bits = Load(own + kRecurrentWarps);
#pragma unroll 1
      for (int i = 0; live >> i != 0; ++i) {
        if ((live >> i & 1) != 0) state.Step(memory.tokens[i], memory.recalled[i], memory.out[i]);
      }
      if constexpr (!kReadsAhead) bits = Load(own + kRecurrentWarps);
      __syncthreads();
      if (own < sequence_.length) WriteOutput(own, (live >> Warp() & 1) != 0, memory.out[Warp()]);
    }
    if (batch_.OwnsState(head_)) {
      state.Store(shape_, sequence_.final_state + StateStart(), first_column_);
    }
  }

 private:
  using Bits = TokenBits<kDType, kKeySize, State::kColumns>;

  // Where states queue for memory, tokens that were asked for after them would come last.
  static constexpr bool kStateFirst = Source::kSmall && (kOwnRows == 8 || kKeySize > 128);
  // Whether there are registers for the next round's tokens. Otherwise they wait in L2.
  static constexpr bool kReadsAhead = Source::kSmall && kOwnRows == 8;

  __device__ int columns() const { return shape_.value_size - first_column_; }
  __device__ int64_t StateStart() const { return state_head_ * shape_.state_size(); }

  __device__ __forceinline__ TokenRows RowsOf(int token) const {
    const auto row = [&](const void* tensor, const HeadLayout& layout) {
      return static_cast<const std::byte*>(tensor) + layout.Offset(sequence_.row + token, head_);
    };
    return {.q = row(batch_.q, batch_.q_layout),
            .k = row(batch_.k, batch_.k_layout),
            .v = row(batch_.v, batch_.v_layout) + first_column_ * (BitsPerElement(kDType) / 8),
            .g = GateRow(sequence_.g, token, state_head_),
            .beta = GateRow(sequence_.beta, token, state_head_)};
  }

  __device__ __forceinline__ Bits Load(int token) const {
    Bits bits;
    if (token >= sequence_.length) return bits;
    bits.Load(shape_, sequence_, RowsOf(token), columns());
    if (!kReadsAhead && token + kRecurrentWarps < sequence_.length) {
      Bits::Prefetch(shape_, sequence_, RowsOf(token + kRecurrentWarps), columns());
    }
    return bits;
  }

  // By one warp.
  __device__ __forceinline__ void WriteOutput(int token, bool live,
                                              const State::Parts& parts) const {
    std::byte* out = static_cast<std::byte*>(batch_.out) +
                     batch_.out_layout.Offset(sequence_.row + token, head_);
#pragma unroll
    for (int first = 0; first < State::kColumns; first += kWarpSize) {
      const int column = first + Lane();
      const float value = live ? parts.Total(column) : 0;
      if (column < columns()) StoreOne(kDType, out, first_column_ + column, value);
    }
  }

  const SlicedBatch& batch_;
  const GatedDeltaShape& shape_;
  const GatedDeltaSequence& sequence_;
  int head_;
  int state_head_;
  int first_column_;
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
  const SlicedBatch& batch = arguments.batch;
  // Blocks that start together also compute together, and memory would then be idle.
  const auto prefetch_successor = [&] {
    if (arguments.successor >= batch.tile_count - batch.tile()) return;
    const TileWork next = FindWork(source, batch, batch.tile() + arguments.successor);
    const float* state = next.sequence.initial_state;
    if (state == nullptr) return;
    constexpr int kColumns = Block::State::kColumns;
    PrefetchShareOfState(batch.shape, state + batch.StateHead(next.head) * batch.shape.state_size(),
                         batch.slice() * kColumns, kColumns, static_cast<int>(threadIdx.x),
                         kRecurrentThreads);
  };
  Block(batch, FindWork(source, batch, batch.tile())).Run(memory, prefetch_successor);
}

template <DType kDType, int kKeySize, int kOwnRows, typename Source>
cudaError_t Launch(int multiprocessors, const GatedDeltaBatch& batch, const Source& source,
                   cudaStream_t stream) {
  const GatedDeltaShape& shape = batch.shape;
  const int32_t slices = CeilDiv(
      shape.value_size, RecurrentBlock<kDType, kKeySize, kOwnRows, Source>::State::kColumns);
  const int32_t resident = multiprocessors * ResidentBlocks(kOwnRows, Source::kSmall);
  const RecurrentArguments arguments = {
      .batch = SlicedBatch(batch, slices),
      .successor = CeilDiv(Source::kSmall ? resident : resident / 2, slices)};
  RecurrentGatedDeltaKernel<kDType, kKeySize, kOwnRows, Source>
      <<<arguments.batch.blocks(), kRecurrentThreads, 0, stream>>>(arguments, source);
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
