// A warp's columns of a state, in registers, and what a chunk does to them.
#ifndef ATTND_KERNELS_CUDA_GATED_DELTA_STATE_STRIPS_CUH_
#define ATTND_KERNELS_CUDA_GATED_DELTA_STATE_STRIPS_CUH_

#include <cstdint>

#include "kernels/cuda/gated_delta/chunk.cuh"
#include "kernels/cuda/gated_delta/segment.cuh"
#include "kernels/cuda/warp.cuh"

namespace attnd::cuda {

// Where a lane's outputs go, chunk after chunk.
class ChunkOutput {
 public:
  __device__ ChunkOutput(const GatedDeltaBatch& batch, const Segment& segment, int column)
      : tokens_left_(segment.end_token - segment.first_token) {
    const int pitch = batch.shape.value_pitch();
    stride_ = int64_t{batch.shape.out_heads()} * pitch;
    own_ = static_cast<uint16_t*>(batch.out) +
           (segment.sequence.row + segment.first_token + Sums::Column(0)) * stride_ +
           (int64_t{segment.head} * pitch + column);
    first_own_ = column < pitch ? Sums::Column(0) : INT32_MAX;
  }

  __device__ int tokens_left() const { return tokens_left_; }

  __device__ void Next() {
    own_ += kSide * stride_;
    tokens_left_ -= kSide;
  }

  // For token Sums::Column(i) of the chunk.
  template <typename Elements>
  __device__ __forceinline__ void Store(int i, const Elements& elements) const {
    const int token = i / 2 * 8 + i % 2;
    if (first_own_ < tokens_left_ - token) {
      *reinterpret_cast<Elements*>(own_ + token * stride_) = elements;
    }
  }

 private:
  uint16_t* own_;
  int64_t stride_;
  int tokens_left_;
  int first_own_;
};

// The state is held transposed, as are R and the output, so that each is a left operand. A strip
// is 16 columns. Any column may be any row of any strip, so a lane's rows stand for adjacent
// columns, and it moves them as one vector.
template <DType kDType, int kKeySize, int kStrips>
class StateStrips {
 public:
  // A lane's columns of one token's v or output.
  struct alignas(4 * kStrips) Elements {
    uint32_t pairs[kStrips];
  };

  // What R needs besides K S.
  struct Values {
    // `products` starts with the strip's K S.
    template <int kColumns>
    __device__ __forceinline__ Square<kDType> Residual(int strip,
                                                       Fragment<kColumns>& products) const {
      Sums residual;
      residual.ForEach([&](float& value, int half, int i) {
        const float2 pair = UnpackPair(kDType, v[i].pairs[strip]);
        value = fmaf(products(half, i), recall.at[i], beta.at[i] * (half == 0 ? pair.x : pair.y));
      });
      return Square<kDType>(residual.values);
    }

    PerColumn beta;
    PerColumn recall;
    Elements v[4];
  };

  // The warp's columns start at `first_column`, in a state or in a segment's M.
  __device__ StateStrips(const GatedDeltaShape& shape, int first_column, bool of_transition = false)
      : shape_(shape), first_column_(first_column), of_transition_(of_transition) {}

  __device__ bool of_transition() const { return of_transition_; }
  __device__ Fragment<kKeySize>& operator[](int strip) { return strips_[strip]; }
  // The first of the lane's.
  __device__ int column() const { return first_column_ + Lane() / 4 * kOwnColumns; }

  // Null leaves zeros.
  __device__ __forceinline__ void Load(const float* state) {
    if (state == nullptr) return;
    Visit(
        [&](int i, int offset) {
          const Floats row = *reinterpret_cast<const Floats*>(state + offset);
#pragma unroll
          for (int c = 0; c < kOwnColumns; ++c) At(c, i) = row.values[c];
        },
        [&](float& value, int offset) { value = state[offset]; });
    if constexpr (kStrips > 1) {
      // This 1 parts the vectors' registers from the products'. Otherwise ptxas would keep the
      // state in the former, and copy it at every chunk.
      const auto one = static_cast<float>(min(shape_.value_size, 1));
#pragma unroll
      for (auto& strip : strips_) strip.ForEach([&](float& value, int, int) { value *= one; });
    }
  }

  __device__ __forceinline__ void Store(float* state) {
    if (state == nullptr) return;
    Visit(
        [&](int i, int offset) {
          Floats row;
#pragma unroll
          for (int c = 0; c < kOwnColumns; ++c) row.values[c] = At(c, i);
          *reinterpret_cast<Floats*>(state + offset) = row;
        },
        [&](float value, int offset) { state[offset] = value; });
  }

  // For a segment's M. It meets no V, so its columns keep their order.
  __device__ __forceinline__ void SetIdentity() {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const int diagonal = first_column_ + strip * kSide + Sums::Row(0) - Sums::Column(0);
      strips_[strip].ForEach([&](float& value, int half, int i) {
        value = diagonal == i / 2 * 8 + i % 2 - 8 * half ? 1 : 0;
      });
    }
  }

  __device__ __forceinline__ void StoreTransition(const Segment& segment) {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      segment.StoreTransition(shape_, first_column_ + strip * kSide, strips_[strip]);
    }
  }

  template <bool kPerChannel>
  __device__ __forceinline__ Values ValuesOf(Chunk<kDType, kKeySize, kPerChannel>& chunk) const {
    Values values = {chunk.beta.Own(), chunk.recall.Own()};
    if (of_transition_) return values;
    const int in_slice = column() & (SliceColumns(kKeySize) - 1);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      values.v[i] = chunk.v.template At<Elements>(i / 2 * 8, 0, Sums::Column(i % 2), in_slice);
    }
    return values;
  }

  template <bool kPerChannel>
  __device__ __forceinline__ void Decay(int strip,
                                        const Chunk<kDType, kKeySize, kPerChannel>& chunk) {
    if constexpr (kPerChannel) {
#pragma unroll
      for (int key = 0; key < kKeySize; key += kSide) {
        chunk.state_decay.Own(key / kSide).Scale(SquareOf(strips_[strip], key));
      }
    } else {
      const float decay = chunk.state_decay.Own().at[0];
      strips_[strip].ForEach([&](float& value, int, int) { value *= decay; });
    }
  }

  // `products` has each strip's K S and Q S.
  template <bool kPerChannel>
  __device__ __forceinline__ void Output(const Chunk<kDType, kKeySize, kPerChannel>& chunk,
                                         Fragment<2 * kSide> (&products)[kStrips],
                                         const Square<kDType> (&residuals)[kStrips],
                                         const ChunkOutput& output) const {
    const PerColumn factors = chunk.out.Own();
    const auto attend = Square<kDType>::FromRight(chunk.attend[Lane()]);
    Elements outputs[4];
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      Sums out;
      out.ForEach([&](float& value, int half, int i) {
        value = factors.at[i] * products[strip](half, kQ * Sums::kPerRow + i);
      });
      residuals[strip].AddProductTo(out.values, attend);
#pragma unroll
      for (int i = 0; i < 4; ++i) outputs[i].pairs[strip] = PackPair<kDType>(out(0, i), out(1, i));
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) output.Store(i, outputs[i]);
  }

 private:
  static constexpr int kOwnColumns = 2 * kStrips;

  struct alignas(4 * kOwnColumns) Floats {
    float values[kOwnColumns];
  };

  __device__ float& At(int own_column, int i) { return strips_[own_column / 2](own_column % 2, i); }

  // Calls `vector(i, offset)` on the lane's part of each of its rows of the state if they are
  // aligned, and otherwise `element(value, offset)` on each of its elements.
  template <typename Vector, typename Element>
  __device__ __forceinline__ void Visit(Vector vector, Element element) {
    const int pitch = shape_.value_size;
    const int columns = pitch - column();
    const int keys = columns > 0 ? shape_.key_size - Sums::Column(0) : 0;
    const int first = Sums::Column(0) * pitch + column();
    const auto each_row = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < kKeySize / 4; ++i) {
        const int key = i / 2 * 8 + i % 2;
        if (key < keys) visit(i, first + key * pitch);
      }
    };
    if (pitch % 4 == 0) return each_row(vector);
    each_row([&](int i, int offset) {
#pragma unroll
      for (int c = 0; c < kOwnColumns; ++c) {
        if (c < columns) element(At(c, i), offset + c);
      }
    });
  }

  const GatedDeltaShape& shape_;
  int first_column_;
  bool of_transition_;
  Fragment<kKeySize> strips_[kStrips] = {};
};

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_GATED_DELTA_STATE_STRIPS_CUH_
