// How a block of the recurrent kernel brings tokens to shared memory, four in a round. A thread
// takes one channel of the q, k and g of each, and a warp the v and beta of one.
#ifndef ATTND_KERNELS_CUDA_GATED_DELTA_TOKEN_ROUND_CUH_
#define ATTND_KERNELS_CUDA_GATED_DELTA_TOKEN_ROUND_CUH_

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "kernels/cuda/elements.cuh"
#include "kernels/cuda/warp.cuh"
#include "kernels/gated_delta.h"

namespace attnd::cuda {

// Also the warps of a block.
inline constexpr int kRoundTokens = 4;
inline constexpr int kRecurrentThreads = kRoundTokens * kWarpSize;

__device__ __forceinline__ int Warp() { return static_cast<int>(threadIdx.x / kWarpSize); }

// One head of a token, with kColumns of its values. Unless it is live, the rest may hold anything.
template <int kKeySize, int kColumns>
struct alignas(16) StagedToken {
  float q[kKeySize];
  float k[kKeySize];
  // exp(g) - 1. A decay near 1 would be rounded the same way at every token, and that adds up.
  float fade[kKeySize];
  float v[kColumns];
  // For l2norm, each warp's part of |q|^2 and of |k|^2.
  float q_squares[kRoundTokens];
  float k_squares[kRoundTokens];
  float beta;
  bool live;
};

// A thread's place in a tensor, which moves from token to token.
class Cursor {
 public:
  __device__ Cursor(const void* first, int64_t stride)
      : at_(static_cast<const std::byte*>(first)), stride_(stride) {}

  template <typename Bits>
  __device__ uint32_t Load(int bytes_on) const {
    return __ldg(reinterpret_cast<const Bits*>(at_ + bytes_on));
  }

  __device__ __forceinline__ Cursor& Skip(int tokens) {
    at_ += tokens * stride_;
    // Or the compiler would work out each address from the start.
    asm("" : "+l"(at_));
    return *this;
  }

 private:
  const std::byte* at_;
  int64_t stride_;
};

// A gate of any dtype, read as its first and last 16 bits. Loads of either size would need a
// branch, and where that ends the thread would wait for them.
class GateBits {
 public:
  __device__ static int Bytes(const Gate& gate) { return gate.dtype == DType::kFloat32 ? 4 : 2; }

  __device__ static Cursor CursorAt(const Gate& gate, int state_head, int channel) {
    return {static_cast<const std::byte*>(gate.data) +
                (gate.Index(0, state_head) + channel) * Bytes(gate),
            int64_t{gate.token_stride} * Bytes(gate)};
  }

  __device__ __forceinline__ void Load(const Cursor& cursor, int bytes, int elements_on = 0) {
    low_ = cursor.Load<uint16_t>(elements_on * bytes);
    high_ = cursor.Load<uint16_t>(elements_on * bytes + bytes - 2);
  }

  __device__ __forceinline__ float Value(DType dtype) const {
    const float half = UnpackPair(DType::kFloat16, high_).x;
    const uint32_t bits = __byte_perm(dtype == DType::kFloat32 ? low_ : 0, high_, 0x5410);
    return dtype == DType::kFloat16 ? half : __uint_as_float(bits);
  }

 private:
  uint32_t low_ = 0;
  uint32_t high_ = 0;
};

// Where a thread's part of the next round is.
struct RoundCursors {
  // At the round's first token and the thread's channel.
  Cursor q;
  Cursor k;
  Cursor g;
  // At the warp's token, and v at the lane's column.
  Cursor v;
  Cursor beta;
};

// A thread's part of one round. All of it is asked for before any is converted, which would wait.
template <DType kDType, int kKeySize, int kColumns>
class TokenRound {
 public:
  using Token = StagedToken<kKeySize, kColumns>;
  using Bits = std::conditional_t<kDType == DType::kFloat32, uint32_t, uint16_t>;
  static constexpr int kBytes = sizeof(Bits);

  // Starts reading the round that begins at token `first`, with `columns` of v, and moves `at` on.
  __device__ __forceinline__ TokenRound(const GatedDeltaShape& shape,
                                        const GatedDeltaSequence& sequence, int first, int columns,
                                        RoundCursors& at)
      : sequence_(sequence), count_(sequence.length - first) {
    const bool has_g = sequence.g.data != nullptr;
    const int g_bytes = GateBits::Bytes(sequence.g);
    const int g_spacing = shape.gate_per_channel ? kRecurrentThreads : 0;
    EachToken([&](int token) {
#pragma unroll
      for (int i = 0; i < kChannels; ++i) {
        const bool exists = token < count_ && Channel(i) < shape.key_size;
        if (exists) q_[token][i] = at.q.Load<Bits>(i * kRecurrentThreads * kBytes);
        if (exists) k_[token][i] = at.k.Load<Bits>(i * kRecurrentThreads * kBytes);
        if (exists && has_g) g_[token][i].Load(at.g, g_bytes, i * g_spacing);
      }
      at.q.Skip(1);
      at.k.Skip(1);
      at.g.Skip(1);
    });
    if (Warp() >= count_) return;
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      if (i * kWarpSize + Lane() < columns) v_[i] = at.v.Load<Bits>(i * kWarpSize * kBytes);
    }
    if (sequence.beta.data != nullptr) beta_.Load(at.beta, GateBits::Bytes(sequence.beta));
    live_ = sequence.token_mask == nullptr || sequence.IsLive(first + Warp());
    at.v.Skip(kRoundTokens);
    at.beta.Skip(kRoundTokens);
  }

  __device__ __forceinline__ void Stage(Token (&tokens)[kRoundTokens]) const {
    const DType g_dtype = sequence_.g.dtype;
    if (Channel(0) < kKeySize) {
      EachToken([&](int token) {
#pragma unroll
        for (int i = 0; i < kChannels; ++i) {
          tokens[token].q[Channel(i)] = FromBits(q_[token][i]);
          tokens[token].k[Channel(i)] = FromBits(k_[token][i]);
          tokens[token].fade[Channel(i)] = expm1f(g_[token][i].Value(g_dtype));
        }
      });
    }
    if (sequence_.l2norm) {
      EachToken([&](int token) {
        const float q_squares = SumOfSquares(q_[token]);
        const float k_squares = SumOfSquares(k_[token]);
        if (Lane() != 0) return;
        tokens[token].q_squares[Warp()] = q_squares;
        tokens[token].k_squares[Warp()] = k_squares;
      });
    }
    Token& token = tokens[Warp()];
#pragma unroll
    for (int i = 0; i < kValues; ++i) token.v[i * kWarpSize + Lane()] = FromBits(v_[i]);
    const float beta = beta_.Value(sequence_.beta.dtype);
    if (Lane() != 0) return;
    token.beta = sequence_.beta.data == nullptr ? 1 : beta;
    token.live = live_;
  }

 private:
  static constexpr int kChannels = CeilDiv(kKeySize, kRecurrentThreads);
  static constexpr int kValues = kColumns / kWarpSize;

  __device__ static int Channel(int i) {
    return i * kRecurrentThreads + static_cast<int>(threadIdx.x);
  }

  __device__ static float FromBits(uint32_t bits) {
    return kDType == DType::kFloat32 ? __uint_as_float(bits) : UnpackPair(kDType, bits).x;
  }

  __device__ __forceinline__ static float SumOfSquares(const uint32_t (&channels)[kChannels]) {
    float sum = 0;
#pragma unroll
    for (const uint32_t bits : channels) sum = fmaf(FromBits(bits), FromBits(bits), sum);
    return SumOverLanes<kWarpSize>(sum);
  }

  // On one token or on all four, whose work then overlaps.
  __device__ __forceinline__ void EachToken(auto function) const {
    function(0);
    if (count_ == 1) return;
#pragma unroll
    for (int token = 1; token < kRoundTokens; ++token) function(token);
  }

  const GatedDeltaSequence& sequence_;
  // The sequence's tokens from the round's first on.
  int count_;
  // What is not read stays zero.
  uint32_t q_[kRoundTokens][kChannels] = {};
  uint32_t k_[kRoundTokens][kChannels] = {};
  GateBits g_[kRoundTokens][kChannels];
  uint32_t v_[kValues] = {};
  GateBits beta_;
  bool live_ = false;
};

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_GATED_DELTA_TOKEN_ROUND_CUH_
