// How a warp of the recurrent kernel brings one token to shared memory.
#ifndef ATTND_KERNELS_CUDA_GATED_DELTA_STAGED_TOKEN_CUH_
#define ATTND_KERNELS_CUDA_GATED_DELTA_STAGED_TOKEN_CUH_

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "kernels/cuda/elements.cuh"
#include "kernels/cuda/gated_delta/gate_rows.cuh"
#include "kernels/cuda/l2_cache.cuh"
#include "kernels/cuda/warp.cuh"
#include "kernels/gated_delta.h"

namespace attnd::cuda {

// One head of a token, with kColumns of its values.
template <int kKeySize, int kColumns>
struct alignas(16) StagedToken {
  // With the scale and the L2 norms.
  float q[kKeySize];
  float k[kKeySize];
  // exp(g) - 1. A decay near 1 would be rounded the same way at every token, and that adds up.
  float fade[kKeySize];
  // The update is v + recall S^T k, so both have beta in them.
  float v[kColumns];
  float recall;
};

// exp(g) - 1 for g <= 0, in a third of the instructions of expm1f. Below -1/4 its error is that of
// a decay, which then fades too quickly to add up.
__device__ __forceinline__ float FadeOf(float g) {
  float series = 1.0F / 720;
#pragma unroll
  for (const float term : {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F}) {
    series = fmaf(series, g, term);
  }
  return g > -0.25F ? series * g : FastExp2(g * kLog2E) - 1;
}

// One head of a token in device memory.
struct TokenRows {
  const std::byte* q;
  const std::byte* k;
  // From the block's first column.
  const std::byte* v;
  const std::byte* g;
  const std::byte* beta;
};

// An element of a gate. Each size has a register, or its load would wait for the other's.
class GateBits {
 public:
  // In assembly, as the compiler would put a branch around each load.
  __device__ __forceinline__ void Load(bool wanted, DType dtype, const std::byte* row, int index) {
    const uint32_t size = dtype == DType::kFloat32 ? 4 : 2;
    const uint32_t bytes = wanted ? size : 0;
    asm("{ .reg .pred wide, narrow; setp.eq.u32 wide, %2, 4; setp.eq.u32 narrow, %2, 2;\n"
        "@wide ld.global.nc.f32 %0, [%3]; @narrow ld.global.nc.u16 %1, [%4]; }"
        : "+f"(wide_), "+r"(narrow_)
        : "r"(bytes), "l"(row + 4 * index), "l"(row + 2 * index));
  }

  __device__ __forceinline__ float Value(DType dtype) const {
    const float half = UnpackPair(DType::kFloat16, narrow_).x;
    const float other = dtype == DType::kFloat32 ? wide_ : UnpackPair(DType::kBFloat16, narrow_).x;
    return dtype == DType::kFloat16 ? half : other;
  }

 private:
  float wide_ = 0;
  uint32_t narrow_ = 0;
};

// A lane's part of a token. All of it is asked for before any is converted, which would wait.
template <DType kDType, int kKeySize, int kColumns>
class TokenBits {
 public:
  // Of v, only `columns` exist. What is not read stays zero.
  __device__ __forceinline__ void Load(const GatedDeltaShape& shape,
                                       const GatedDeltaSequence& sequence, const TokenRows& rows,
                                       int columns) {
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      if (PieceIndex(i) * kPieceChannels >= shape.key_size) continue;
      q_[i] = reinterpret_cast<const Piece*>(rows.q)[PieceIndex(i)];
      k_[i] = reinterpret_cast<const Piece*>(rows.k)[PieceIndex(i)];
    }
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      if (i * kWarpSize + Lane() >= columns) continue;
      v_[i] = __ldg(reinterpret_cast<const Element*>(rows.v) + Lane() + i * kWarpSize);
    }
    beta_.Load(sequence.beta.data != nullptr, sequence.beta.dtype, rows.beta, 0);
    const int first_gate = shape.gate_per_channel ? Lane() : 0;
    const int gates = sequence.g.data == nullptr ? 0 : GateChannels(shape) - first_gate;
    const std::byte* own_gates = rows.g + first_gate * GateBytes(sequence.g);
#pragma unroll
    for (int i = 0; i < kChannels; ++i) {
      g_[i].Load(i * kWarpSize < gates, sequence.g.dtype, own_gates, i * kWarpSize);
    }
  }

  // Brings the same to L2, for a token that has no registers yet.
  __device__ __forceinline__ static void Prefetch(const GatedDeltaShape& shape,
                                                  const GatedDeltaSequence& sequence,
                                                  const TokenRows& rows, int columns) {
    // The longest row has a sector for each lane.
    const auto prefetch = [at = Lane() * 32](const std::byte* row, int bytes) {
      if (at < bytes) PrefetchToL2(row + at);
    };
    prefetch(rows.q, shape.key_size * kBytes);
    prefetch(rows.k, shape.key_size * kBytes);
    prefetch(rows.v, min(columns, kColumns) * kBytes);
    if (sequence.g.data != nullptr) prefetch(rows.g, GateChannels(shape) * GateBytes(sequence.g));
    if (sequence.beta.data != nullptr) prefetch(rows.beta, 1);
  }

  __device__ __forceinline__ void Stage(const GatedDeltaShape& shape,
                                        const GatedDeltaSequence& sequence,
                                        StagedToken<kKeySize, kColumns>& token) const {
    Floats q[kPieces];
    Floats k[kPieces];
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      q[i] = Unpack(q_[i]);
      k[i] = Unpack(k_[i]);
    }
    float q_factor = sequence.scale;
    float k_factor = 1;
    if (sequence.l2norm) {
      q_factor *= InverseNorm(q);
      k_factor = InverseNorm(k);
    }
    Store(q, q_factor, token.q);
    Store(k, k_factor, token.k);
    const float first_fade = FadeOf(g_[0].Value(sequence.g.dtype));
#pragma unroll
    for (int i = 0; i < kChannels; ++i) {
      const float fade = FadeOf(g_[i].Value(sequence.g.dtype));
      token.fade[i * kWarpSize + Lane()] = shape.gate_per_channel ? fade : first_fade;
    }
    const float beta = sequence.beta.data == nullptr ? 1 : beta_.Value(sequence.beta.dtype);
#pragma unroll
    for (int i = 0; i < kValues; ++i) token.v[i * kWarpSize + Lane()] = beta * FromWord(v_[i], 0);
    if (Lane() == 0) token.recall = sequence.delta ? -beta : 0;
  }

 private:
  using Element = std::conditional_t<kDType == DType::kFloat32, uint32_t, uint16_t>;
  static constexpr int kBytes = sizeof(Element);
  static constexpr int kChannels = kKeySize / kWarpSize;
  static constexpr int kValues = kColumns / kWarpSize;

  // q and k move in pieces of adjacent channels, which their rows' padding makes whole.
  static constexpr int kPieceChannels = kChannels < 4 ? kChannels : 4;
  static constexpr int kPieces = kChannels / kPieceChannels;
  static constexpr int kPieceBytes = kPieceChannels * kBytes;
  using Piece = std::conditional_t<kPieceBytes == 16, uint4,
                                   std::conditional_t<kPieceBytes == 8, uint2, uint1>>;

  struct alignas(sizeof(float) * kPieceChannels) Floats {
    float at[kPieceChannels];
  };

  __device__ static int PieceIndex(int i) { return i * kWarpSize + Lane(); }

  __device__ static float FromWord(uint32_t word, int element) {
    if constexpr (kDType == DType::kFloat32) return __uint_as_float(word);
    const float2 pair = UnpackPair(kDType, word);
    return element % 2 == 0 ? pair.x : pair.y;
  }

  __device__ __forceinline__ static Floats Unpack(Piece piece) {
    Floats floats;
#pragma unroll
    for (int i = 0; i < kPieceChannels; ++i) floats.at[i] = FromWord((&piece.x)[i * kBytes / 4], i);
    return floats;
  }

  __device__ __forceinline__ static float InverseNorm(const Floats (&pieces)[kPieces]) {
    float squares = 0;
#pragma unroll
    for (const Floats& piece : pieces) {
#pragma unroll
      for (const float value : piece.at) squares = fmaf(value, value, squares);
    }
    return rsqrtf(SumOverLanes<kWarpSize>(squares) + kL2NormEpsilon);
  }

  __device__ __forceinline__ static void Store(Floats (&pieces)[kPieces], float factor, float* to) {
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
#pragma unroll
      for (float& value : pieces[i].at) value *= factor;
      reinterpret_cast<Floats*>(to)[PieceIndex(i)] = pieces[i];
    }
  }

  Piece q_[kPieces] = {};
  Piece k_[kPieces] = {};
  uint32_t v_[kValues] = {};
  GateBits g_[kChannels];
  GateBits beta_;
};

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_GATED_DELTA_STAGED_TOKEN_CUH_
