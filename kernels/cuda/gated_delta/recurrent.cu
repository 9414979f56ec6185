// The gated delta rule one token at a time, in float32, for any shape and GPU from sm_80.
//
// The columns of a state do not depend on one another. So each warp keeps a few of them in its
// registers from the first token to the last, and a token costs it two sums over its lanes and no
// barrier. The block only shares the work of bringing tokens into shared memory.
#include <cmath>
#include <cstdint>

#include "kernels/cuda/elements.cuh"
#include "kernels/cuda/gated_delta/gates.cuh"
#include "kernels/cuda/gated_delta/launch.h"
#include "kernels/cuda/warp.cuh"

namespace attnd::cuda {
namespace {

constexpr int kWarps = 4;

// A thread has kOwnColumns adjacent columns, and rows in runs of four. With 4 columns the state
// moves 16 bytes at a time; with fewer, more warps share the arithmetic of a head.
template <int kKeySize, int kOwnColumns, int kStagedTokens>
class Block {
 public:
  static constexpr int kLanesDown = kKeySize <= 128 ? 8 : 16;
  static constexpr int kLanesAcross = kWarpSize / kLanesDown;
  static constexpr int kOwnRows = kKeySize / kLanesDown;
  static constexpr int kColumns = kWarps * kLanesAcross * kOwnColumns;

  struct Token {
    float4 q[kKeySize / 4];
    float4 k[kKeySize / 4];
    // exp(g) - 1. A decay near 1 would be rounded the same way at every token, and that adds up.
    float4 fade[kKeySize / 4];
    float4 v[kColumns / 4];
    float beta;
    bool live;
  };

  __device__ Block(const GatedDeltaBatch& batch, const GatedDeltaTile& tile, int first_column)
      : batch_(batch),
        shape_(batch.shape),
        sequence_(batch.sequences[tile.sequence]),
        head_(tile.head),
        state_head_(shape_.HeadOf(head_, shape_.state_heads())),
        first_column_(first_column) {}

  __device__ __forceinline__ void Run(Token (&tokens)[kStagedTokens]) {
    if (sequence_.initial_state != nullptr) LoadState();
    const int length = sequence_.length;
    for (int first = 0; first < length; first += kStagedTokens) {
      const int count = min(kStagedTokens, length - first);
      if (first > 0) __syncthreads();
      for (int i = 0; i < count; ++i) Stage(first + i, tokens[i]);
      __syncthreads();
      for (int i = 0; i < count; ++i) Step(first + i, tokens[i]);
    }
    if (shape_.OwnsState(head_)) StoreState();
  }

 private:
  __device__ static int Warp() { return static_cast<int>(threadIdx.x / kWarpSize); }
  __device__ static int Down() { return Lane() / kLanesAcross; }
  __device__ static int Row(int own) { return (own / 4 * kLanesDown + Down()) * 4 + own % 4; }
  __device__ static int ColumnInBlock() {
    return (Warp() * kLanesAcross + Lane() % kLanesAcross) * kOwnColumns;
  }
  __device__ int Column() const { return first_column_ + ColumnInBlock(); }

  __device__ static float OwnElement(const float4* head, int own) {
    const float4 run = head[Row(own) / 4];
    if (own % 4 < 2) return own % 4 == 0 ? run.x : run.y;
    return own % 4 == 2 ? run.z : run.w;
  }

  __device__ static float SumDown(float value) {
#pragma unroll
    for (int step = kLanesAcross; step < kWarpSize; step *= 2) {
      value += __shfl_xor_sync(kAllLanes, value, step);
    }
    return value;
  }

  // Calls `vector(offset, row)` on each of the thread's rows if they are aligned, and otherwise
  // `element(offset, value)` on each of its elements.
  template <typename Vector, typename Element>
  __device__ __forceinline__ void VisitState(Vector vector, Element element) {
    const int64_t start = state_head_ * shape_.state_size() + Column();
    const int columns = shape_.value_size - Column();
    const int rows = columns > 0 ? shape_.key_size : 0;
    if constexpr (kOwnColumns == 4) {
      if (shape_.value_size % 4 == 0) {
#pragma unroll
        for (int own = 0; own < kOwnRows; ++own) {
          if (Row(own) < rows) vector(start + Row(own) * shape_.value_size, state_[own]);
        }
        return;
      }
    }
    ForEachElement([&](float& value, int own, int c) {
      if (Row(own) < rows && c < columns) element(start + Row(own) * shape_.value_size + c, value);
    });
  }

  __device__ __forceinline__ void LoadState() {
    const float* state = sequence_.initial_state;
    VisitState(
        [&](int64_t offset, float* row) {
          UnpackVector<DType::kFloat32>(*reinterpret_cast<const uint4*>(state + offset), row);
        },
        [&](int64_t offset, float& value) { value = state[offset]; });
  }

  __device__ __forceinline__ void StoreState() {
    float* state = sequence_.final_state;
    VisitState(
        [&](int64_t offset, const float* row) {
          *reinterpret_cast<uint4*>(state + offset) = PackVector<DType::kFloat32>(row);
        },
        [&](int64_t offset, float value) { state[offset] = value; });
  }

  // The index of this block's head of a token, in a tensor of `heads` heads.
  __device__ int64_t HeadAt(int token, int32_t heads) const {
    return int64_t{sequence_.row + token} * heads + shape_.HeadOf(head_, heads);
  }

  __device__ __forceinline__ void StageHead(const void* tensor, int64_t head, float factor,
                                            float4* target) const {
    constexpr int kRuns = CeilDiv(kKeySize / 4, kWarpSize);
    float4 runs[kRuns];
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      const int row = (i * kWarpSize + Lane()) * 4;
      const float4 run = runs[i] =
          row < shape_.key_size ? LoadFour(shape_.dtype, tensor, head * shape_.key_pitch() + row)
                                : float4{};
      squares += run.x * run.x + run.y * run.y + run.z * run.z + run.w * run.w;
    }
    if (sequence_.l2norm) factor /= sqrtf(SumOverLanes<kWarpSize>(squares) + kL2NormEpsilon);
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      const float4 run = runs[i];
      if (i * kWarpSize + Lane() >= kKeySize / 4) break;
      target[i * kWarpSize + Lane()] = {run.x * factor, run.y * factor, run.z * factor,
                                        run.w * factor};
    }
  }

  __device__ __forceinline__ void StageValues(int index, Token& token) const {
    const int column = first_column_ + 4 * Lane();
    if (Lane() >= kColumns / 4 || column >= shape_.value_size) return;
    const int64_t head = HeadAt(index, shape_.v_heads);
    token.v[Lane()] = LoadFour(shape_.dtype, batch_.v, head * shape_.value_pitch() + column);
  }

  __device__ __forceinline__ void StageGates(int index, Token& token) const {
    constexpr int kOwn = kKeySize / kWarpSize;
    const float beta = LoadGate(sequence_.beta, index, state_head_, 0, 1);
    const int last_channel = shape_.gate_per_channel ? shape_.key_size - 1 : 0;
    float g[kOwn];
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      g[i] =
          LoadGate(sequence_.g, index, state_head_, min(i * kWarpSize + Lane(), last_channel), 0);
    }
#pragma unroll
    for (int i = 0; i < kOwn; ++i)
      reinterpret_cast<float*>(token.fade)[i * kWarpSize + Lane()] = expm1f(g[i]);
    if (Lane() == 0) token.beta = beta;
  }

  // Each warp fetches one part of the token, so that their waits for memory overlap.
  __device__ __forceinline__ void Stage(int index, Token& token) const {
    const bool live = sequence_.IsLive(index);
    if (threadIdx.x == 0) token.live = live;
    if (!live) return;
    switch (Warp()) {
      case 0:
        return StageHead(batch_.q, HeadAt(index, shape_.q_heads), sequence_.scale, token.q);
      case 1:
        return StageHead(batch_.k, HeadAt(index, shape_.k_heads), 1, token.k);
      case 2:
        return StageValues(index, token);
      default:
        return StageGates(index, token);
    }
  }

  __device__ __forceinline__ void Step(int index, const Token& token) {
    float out[kOwnColumns] = {};
    if (token.live) {
      float update[kOwnColumns] = {};
      ForEachElement([&](float& state, int own, int c) {
        state = fmaf(OwnElement(token.fade, own), state, state);
        update[c] = fmaf(OwnElement(token.k, own), state, update[c]);
      });
#pragma unroll
      for (int c = 0; c < kOwnColumns; ++c) {
        const float recalled = SumDown(update[c]);
        update[c] = token.beta * (reinterpret_cast<const float*>(token.v)[ColumnInBlock() + c] -
                                  (sequence_.delta ? recalled : 0));
      }
      ForEachElement([&](float& state, int own, int c) {
        state = fmaf(OwnElement(token.k, own), update[c], state);
        out[c] = fmaf(OwnElement(token.q, own), state, out[c]);
      });
    }
    const int64_t row = int64_t{sequence_.row + index} * shape_.out_heads() + head_;
#pragma unroll
    for (int c = 0; c < kOwnColumns; ++c) {
      const float sum = SumDown(out[c]);
      if (Down() == 0 && Column() + c < shape_.value_size) {
        StoreOne(shape_.dtype, batch_.out, row * shape_.value_pitch() + Column() + c, sum);
      }
    }
  }

  template <typename Function>
  __device__ __forceinline__ void ForEachElement(Function function) {
#pragma unroll
    for (int own = 0; own < kOwnRows; ++own) {
#pragma unroll
      for (int c = 0; c < kOwnColumns; ++c) function(state_[own][c], own, c);
    }
  }

  const GatedDeltaBatch& batch_;
  const GatedDeltaShape& shape_;
  const GatedDeltaSequence& sequence_;
  int head_;
  int state_head_;
  int first_column_;
  float state_[kOwnRows][kOwnColumns] = {};
};

template <int kKeySize, int kOwnColumns, int kStagedTokens>
__global__ void __launch_bounds__(kWarps* kWarpSize, 4)
    RecurrentGatedDelta(const __grid_constant__ GatedDeltaBatch batch, uint32_t slices) {
  using Work = Block<kKeySize, kOwnColumns, kStagedTokens>;
  __shared__ typename Work::Token tokens[kStagedTokens];
  const auto first_column = static_cast<int>(blockIdx.x % slices * Work::kColumns);
  Work(batch, batch.tiles[blockIdx.x / slices], first_column).Run(tokens);
}

template <int kKeySize, int kOwnColumns, int kStagedTokens>
cudaError_t Launch(const GatedDeltaBatch& batch, cudaStream_t stream) {
  const uint32_t slices =
      CeilDiv(batch.shape.value_size, Block<kKeySize, kOwnColumns, kStagedTokens>::kColumns);
  RecurrentGatedDelta<kKeySize, kOwnColumns, kStagedTokens>
      <<<batch.tile_count * slices, kWarps * kWarpSize, 0, stream>>>(batch, slices);
  return cudaGetLastError();
}

template <int kOwnColumns, int kStagedTokens>
cudaError_t LaunchForSize(const GatedDeltaBatch& batch, cudaStream_t stream) {
  if (batch.shape.key_size <= 64) return Launch<64, kOwnColumns, kStagedTokens>(batch, stream);
  if (batch.shape.key_size <= 128) return Launch<128, kOwnColumns, kStagedTokens>(batch, stream);
  return Launch<kMaxGatedDeltaSize, kOwnColumns, kStagedTokens>(batch, stream);
}

}  // namespace

cudaError_t LaunchDecodeGatedDelta(const GatedDeltaBatch& batch, cudaStream_t stream) {
  return LaunchForSize<4, 4>(batch, stream);
}

cudaError_t LaunchGeneralGatedDelta(const GatedDeltaBatch& batch, cudaStream_t stream) {
  return LaunchForSize<2, 12>(batch, stream);
}

}  // namespace attnd::cuda
