#ifndef ATTND_KERNELS_CUDA_FRAGMENT_CUH_
#define ATTND_KERNELS_CUDA_FRAGMENT_CUH_

#include <cstdint>

#include "kernels/cuda/elements.cuh"
#include "kernels/cuda/warp.cuh"

namespace attnd::cuda {

// A thread's share of a warp's 16 x kColumns matrix, as the tensor cores lay it out. The thread
// has two rows, 8 apart, which it shares with the other lanes of its quad. In each row it has two
// adjacent columns out of every eight.
template <int kColumns>
struct Fragment {
  static constexpr int kPerRow = kColumns / 4;

  float values[2 * kPerRow];

  // Where the thread's element `i` of row `half` (0 or 1) lies in the warp's matrix.
  __device__ static int Row(int half) { return Lane() / 4 + 8 * half; }
  __device__ static int Column(int i) { return i / 2 * 8 + i % 2 + Lane() % 4 * 2; }

  __device__ float& operator()(int half, int i) { return values[i / 2 * 4 + half * 2 + i % 2]; }

  // Calls `function(value, half, i)` on each element, with indices known at compile time.
  template <typename Function>
  __device__ __forceinline__ void ForEach(Function function) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < kPerRow; ++i) function((*this)(half, i), half, i);
    }
  }
};

// A Fragment rounded to 16 bits, which is how the tensor cores take a left operand.
template <DType kDType, int kColumns>
struct PackedFragment {
  uint32_t pairs[kColumns / 4];

  __device__ float operator()(int half, int i) const {
    const float2 pair = UnpackPair(kDType, pairs[i / 2 * 2 + half]);
    return i % 2 == 0 ? pair.x : pair.y;
  }

  __device__ __forceinline__ void Pack(const Fragment<kColumns>& source) {
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) {
      pairs[i] = PackPair<kDType>(source.values[2 * i], source.values[2 * i + 1]);
    }
  }
};

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_FRAGMENT_CUH_
