// A thread's part of a state in the recurrent kernel, and what a token does to it.
#ifndef ATTND_KERNELS_CUDA_GATED_DELTA_RECURRENT_STATE_CUH_
#define ATTND_KERNELS_CUDA_GATED_DELTA_RECURRENT_STATE_CUH_

#include <cmath>
#include <cstdint>

#include "kernels/cuda/elements.cuh"
#include "kernels/cuda/gated_delta/staged_token.cuh"
#include "kernels/cuda/warp.cuh"

namespace attnd::cuda {

inline constexpr int kRecurrentWarps = 4;
inline constexpr int kRecurrentThreads = kRecurrentWarps * kWarpSize;

__device__ __forceinline__ int Warp() { return static_cast<int>(threadIdx.x / kWarpSize); }

// A thread has kOwnRows adjacent rows of four columns. A warp has eight lanes across, so that it
// moves whole cache lines, and four down. A block's warps cover all rows, and then more columns.
//
// A sum over rows adds them in eights, and then those in pairs, whether within a thread, a warp or
// the block. So kOwnRows changes no bit of a result.
template <int kKeySize, int kOwnRows>
class RecurrentState {
 public:
  static constexpr int kWarpsDown = kKeySize / (4 * kOwnRows);
  static constexpr int kColumns = kRecurrentThreads / kWarpsDown;

  using Token = StagedToken<kKeySize, kColumns>;

  // In shared memory: each warp's part of a sum over rows, for each of the block's columns.
  struct alignas(16) Parts {
    __device__ __forceinline__ float Total(int column) const {
      const float pair = at[0][column] + at[1][column];
      if constexpr (kWarpsDown == 4) return pair + (at[2][column] + at[3][column]);
      return pair;
    }

    float at[kWarpsDown][kColumns];
  };
  static_assert(kWarpsDown == 2 || kWarpsDown == 4);

  // `head` is a whole state, of which the block has the columns from `first_column`.
  template <bool kEvictFirst>
  __device__ __forceinline__ void Load(const GatedDeltaShape& shape, const float* head,
                                       int first_column) {
    Visit(
        shape, head, first_column,
        [](const float* from, float* row) {
          const auto* vector = reinterpret_cast<const uint4*>(from);
          UnpackVector<DType::kFloat32>(kEvictFirst ? __ldcs(vector) : __ldg(vector), row);
        },
        [](const float* from, float& value) { value = __ldg(from); });
  }

  __device__ __forceinline__ void Store(const GatedDeltaShape& shape, float* head,
                                        int first_column) {
    Visit(
        shape, head, first_column,
        [](float* to, const float* row) {
          *reinterpret_cast<uint4*>(to) = PackVector<DType::kFloat32>(row);
        },
        [](float* to, float value) { *to = value; });
  }

  // The whole block calls it. `out` gets S^T q.
  __device__ __forceinline__ void Step(const Token& token, Parts& recalled, Parts& out) {
    SumOverRows(token.k, recalled, [&](float& state, int row, int /*c*/) {
      state = fmaf(OwnElement(token.fade, row), state, state);
    });
    __syncthreads();
    float update[4];
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      update[c] = fmaf(token.recall, recalled.Total(Column() + c), token.v[Column() + c]);
    }
    SumOverRows(token.q, out, [&](float& state, int row, int c) {
      state = fmaf(OwnElement(token.k, row), update[c], state);
    });
  }

 private:
  __device__ static int Down() { return Lane() / 8; }
  // The first of the thread's, within the block.
  __device__ static int Row() { return (Warp() % kWarpsDown * 4 + Down()) * kOwnRows; }
  __device__ static int Column() { return (Warp() / kWarpsDown * 8 + Lane() % 8) * 4; }

  __device__ static float OwnElement(const float* channels, int row) {
    const float4 four = reinterpret_cast<const float4*>(channels + Row())[row / 4];
    if (row % 4 < 2) return row % 4 == 0 ? four.x : four.y;
    return row % 4 == 2 ? four.z : four.w;
  }

  // Calls `change(element, row, c)` on each element, and leaves the warp's part of S^T `weights`.
  __device__ __forceinline__ void SumOverRows(const float* weights, Parts& parts, auto change) {
    float eights[kOwnRows / 8][4] = {};
#pragma unroll
    for (int row = 0; row < kOwnRows; ++row) {
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        change(state_[row][c], row, c);
        eights[row / 8][c] = fmaf(OwnElement(weights, row), state_[row][c], eights[row / 8][c]);
      }
    }
    const auto own = [&](int c) {
      if constexpr (kOwnRows == 16) return eights[0][c] + eights[1][c];
      return eights[0][c];
    };
    // At each exchange a lane keeps half of its columns, and it ends with column Down().
    const auto halve = [](int bit, float low, float high) {
      const bool upper = (Down() & bit) != 0;
      return (upper ? high : low) + __shfl_xor_sync(kAllLanes, upper ? low : high, 8 * bit);
    };
    parts.at[Warp() % kWarpsDown][Column() + Down()] =
        halve(2, halve(1, own(0), own(1)), halve(1, own(2), own(3)));
  }

  // Calls `vector(address, row)` on each of the thread's rows if they are aligned, and otherwise
  // `element(address, value)` on each of its elements.
  template <typename Float>
  __device__ __forceinline__ void Visit(const GatedDeltaShape& shape, Float* head, int first_column,
                                        auto vector, auto element) {
    const int pitch = shape.value_size;
    const int columns = pitch - first_column - Column();
    const int rows = columns > 0 ? shape.key_size - Row() : 0;
    Float* at = head + (Row() * pitch + first_column + Column());
    const auto each_row = [&](auto visit) {
#pragma unroll
      for (int row = 0; row < kOwnRows; ++row, at += pitch) {
        // Or the compiler would work out each address from the start.
        asm("" : "+l"(at));
        __builtin_assume(__isGlobal(at));
        if (row < rows) visit(at, state_[row]);
      }
    };
    if (pitch % 4 == 0) return each_row(vector);
    each_row([&](Float* address, float* row) {
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        if (c < columns) element(address + c, row[c]);
      }
    });
  }

  float state_[kOwnRows][4] = {};
};

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_GATED_DELTA_RECURRENT_STATE_CUH_
