// Gates per channel, whose decay must go inside the sums over channels that make L and A:
//
//   D[t, j] k[t].k[j] becomes the sum over c of k[t, c] k[j, c] exp(G[t, c] - G[j, c])
//
// That is a product of matrices only if the decay is split at some token. Unless that lies between
// j and t, one part is above 1. Each square of 16 channels takes one of two ways:
//   gentle  None of them decays by more than 2^-64 over the chunk, so float32's range has room for
//           exp(G[t]) and exp(-G[j]), and one product does it.
//   steep   Blocks of 1, 2, 4 and 8 tokens are joined in pairs, and each size has a product of its
//           own, split where the two blocks meet. Nothing is divided, and g may be as low as -inf.
//           It takes three times as long.
//
// The two parts of Chunk::write hold exp(G) first, or in a steep square exp(g): where a pair of
// elements would lie, they have a float each, for the even channel and the odd. Then they hold F:
// rounded, and the rest.
#ifndef ATTND_KERNELS_CUDA_GATED_DELTA_CHANNEL_GATES_CUH_
#define ATTND_KERNELS_CUDA_GATED_DELTA_CHANNEL_GATES_CUH_

#include <cstdint>
#include <type_traits>

#include "kernels/cuda/elements.cuh"
#include "kernels/cuda/gated_delta/chunk.cuh"
#include "kernels/cuda/gated_delta/gate_rows.cuh"
#include "kernels/cuda/warp.cuh"

namespace attnd::cuda {

// Reads the g of 4 channels and a chunk's tokens, from element `first`. The head has `channels`
// from there on. Tokens whose bit of `live` is 0 are left as they are.
__device__ __forceinline__ void LoadChannelGates(const Gate& gate, int64_t first, int channels,
                                                 uint32_t live, float4 (&g)[kSide]) {
  const DType dtype = gate.dtype;
  const int size = GateBytes(gate);
  const int stride = gate.token_stride * size;
  const std::byte* row = static_cast<const std::byte*>(gate.data) + first * size;
  const auto each_token = [&](auto read) {
#pragma unroll
    for (int token = 0; token < kSide; ++token, row += stride) {
      // Or the compiler would work out each address from the start.
      asm("" : "+l"(row));
      if ((live >> token & 1) != 0) read(g[token]);
    }
  };
  // Each way first starts all its loads, and only then converts.
  if (channels < 4 || ((reinterpret_cast<uintptr_t>(row) | stride) & (4 * size - 1)) != 0) {
    const auto each_element = [&]<typename Bits>(Bits) {
      each_token([&](float4& own) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (i >= channels) continue;
          (&own.x)[i] = __uint_as_float(__ldg(reinterpret_cast<const Bits*>(row) + i));
        }
      });
    };
    if (size == 4) return each_element(uint32_t{});
    each_element(uint16_t{});
#pragma unroll
    for (float4& own : g) {
#pragma unroll
      for (int i = 0; i < 4; ++i) (&own.x)[i] = UnpackPair(dtype, __float_as_uint((&own.x)[i])).x;
    }
  } else if (size == 4) {
    each_token([&](float4& own) { own = __ldg(reinterpret_cast<const float4*>(row)); });
  } else {
    each_token([&](float4& own) {
      const float2 pairs = __ldg(reinterpret_cast<const float2*>(row));
      own.x = pairs.x;
      own.y = pairs.y;
    });
#pragma unroll
    for (float4& own : g) {
      const float2 low = UnpackPair(dtype, __float_as_uint(own.x));
      const float2 high = UnpackPair(dtype, __float_as_uint(own.y));
      own = {low.x, low.y, high.x, high.y};
    }
  }
}

// Leaves the decays of the tokens and of the whole chunk, whose g starts at element `first`.
// Returns a bit for each square, which is 1 if it is steep.
template <DType kDType, int kKeySize>
__device__ __forceinline__ uint32_t FillChannelDecays(const Gate& gate, int64_t first, int key_size,
                                                      uint32_t live,
                                                      Chunk<kDType, kKeySize, true>& chunk) {
  constexpr float kLowestGentleExponent = -64;
  uint32_t steep = 0;
#pragma unroll 1
  for (int start = 0; start < kKeySize; start += 4 * kWarpSize) {
    const int channel = start + 4 * FreshLane();
    float4 g[kSide] = {};
    if (gate.data != nullptr && channel < key_size) {
      LoadChannelGates(gate, first + channel, key_size - channel, live, g);
    }
    // A steady decay near 1 is rounded the same way at every token, so the state's is from the sum.
    float sums[4] = {};
#pragma unroll
    for (const float4& own : g) {
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] = fmaf((&own.x)[i], kLog2E, sums[i]);
    }
    const uint32_t square = 1U << channel / kSide;
    const float lowest = fminf(fminf(sums[0], sums[1]), fminf(sums[2], sums[3]));
    steep |= __reduce_or_sync(kAllLanes, lowest < kLowestGentleExponent ? square : 0);
    if (kKeySize < 4 * kWarpSize && channel >= kKeySize) break;
#pragma unroll
    for (int i = 0; i < 4; ++i) chunk.state_decay.Set(channel + i, FastExp2(sums[i]));
    float exponents[4] = {};
#pragma unroll
    for (int token = 0; token < kSide; ++token) {
      float decays[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        exponents[i] = fmaf((&g[token].x)[i], kLog2E, (steep & square) == 0 ? exponents[i] : 0);
        decays[i] = FastExp2(exponents[i]);
      }
#pragma unroll
      for (int part = 0; part < 2; ++part) {
        chunk.write.template At<float2>(part * kSide + (token & 8), 0, token % 8, channel) = {
            decays[part], decays[part + 2]};
      }
    }
  }
  return steep;
}

// What a chunk has of 16 channels.
template <bool kOutputs, DType kDType, int kKeySize>
class ChannelSquare {
 public:
  using Operand = Square<kDType>;

  __device__ __forceinline__ ChannelSquare(Chunk<kDType, kKeySize, true>& chunk, int column)
      : chunk_(chunk),
        column_(column),
        k_(chunk.keys.Left(column, kK)),
        q_(kOutputs ? chunk.keys.Left(column, kQ) : k_) {
    const Operand even = chunk.write.Left(column, 0);
    const Operand odd = chunk.write.Left(column, 1);
    decays_.ForEach([&](float& value, int half, int i) {
      value = __uint_as_float((i % 2 == 0 ? even : odd).pairs[i / 2 * 2 + half]);
    });
  }

  __device__ const Operand& k() const { return k_; }
  __device__ const Operand& q() const { return q_; }
  __device__ Sums decays() const { return decays_; }
  __device__ __forceinline__ Sums KeysTimes(Sums factors) const { return Times(k_, factors); }
  __device__ __forceinline__ Sums QueriesTimes(Sums factors) const { return Times(q_, factors); }

  // Leaves F, and multiplies Q and K by `before`, which is exp(G).
  __device__ __forceinline__ void Replace(Sums before, Sums faded) const {
    __syncwarp();
    const auto split = SplitSquare<kDType>::Of(faded);
    chunk_.write.Write(split.rounded, column_, 0);
    chunk_.write.Write(split.rest, column_, 1);
    chunk_.keys.Write(Operand::Of(KeysTimes(before)), column_, kK);
    if constexpr (kOutputs) chunk_.keys.Write(Operand::Of(QueriesTimes(before)), column_, kQ);
  }

 private:
  __device__ __forceinline__ static Sums Times(const Operand& square, Sums factors) {
    factors.ForEach([&](float& value, int half, int i) { value *= square(half, i); });
    return factors;
  }

  Chunk<kDType, kKeySize, true>& chunk_;
  int column_;
  Operand k_;
  Operand q_;
  Sums decays_;
};

// One 8 x 8 quarter of K K^T and of Q K^T, for each half of the rows.
class Quarters {
 public:
  // Those on the diagonal, or with `across` the others.
  template <DType kDType>
  __device__ __forceinline__ void Add(const Square<kDType>& k, const Square<kDType>& q,
                                      bool across) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int other = across ? 1 - half : half;
      AddHalfProduct<kDType>(sums_[half],
                             {k.pairs[half], q.pairs[half], k.pairs[half + 2], q.pairs[half + 2]},
                             k.pairs[other], k.pairs[other + 2]);
    }
  }

  __device__ float Keys(int half, int i) const { return sums_[half][i % 2]; }
  __device__ float Attend(int half, int i) const { return sums_[half][2 + i % 2]; }

 private:
  float sums_[2][4] = {};
};

// The decays of 16 channels within blocks of tokens, which start as one token each.
struct BlockDecays {
  __device__ static bool InLaterBlock(int size, int half) {
    return size == 8 ? half == 1 : (Lane() & 4 * size) != 0;
  }

  // Between a token and where its block of `size` meets the other of its pair.
  __device__ __forceinline__ Sums ToBorder(int size) {
    Sums decays;
    decays.ForEach([&](float& value, int half, int i) {
      value = InLaterBlock(size, half) ? before(half, i) : after(half, i);
    });
    return decays;
  }

  __device__ __forceinline__ void JoinPairs(int size) {
    Sums whole = before;
    whole.ForEach([&](float& value, int half, int i) { value *= after(half, i); });
    whole.ForEach([&](float own, int half, int i) {
      const float other =
          size == 8 ? whole(1 - half, i) : __shfl_xor_sync(kAllLanes, own, 4 * size);
      if (InLaterBlock(size, half)) {
        before(half, i) *= other;
      } else {
        after(half, i) *= other;
      }
    });
  }

  // From the block's start up to and with a token, and from there to its end.
  Sums before;
  Sums after = {{1, 1, 1, 1, 1, 1, 1, 1}};
};

// `squares` has a bit for each.
__device__ __forceinline__ int FirstColumnOf(uint32_t squares) {
  return (__ffs(static_cast<int>(squares)) - 1) * kSide;
}

// Sets `keys` and `attend` to the sums over `squares`.
template <bool kOutputs, DType kDType, int kKeySize>
__device__ __forceinline__ void MultiplySteepSquares(Chunk<kDType, kKeySize, true>& chunk,
                                                     uint32_t squares, Sums& keys, Sums& attend) {
  using Operand = Square<kDType>;
  constexpr int kLevels = 4;
  Quarters diagonal;
  Quarters levels[kLevels];
#pragma unroll 1
  for (; squares != 0; squares &= squares - 1) {
    const int column = FirstColumnOf(squares);
    const ChannelSquare<kOutputs, kDType, kKeySize> square(chunk, column);
    BlockDecays decays = {square.decays()};
    diagonal.Add(square.k(), square.q(), false);
#pragma unroll
    for (int level = 0; level < kLevels; ++level) {
      // A token is in the earlier block or the later, so one matrix serves for both.
      const Operand faded = Operand::Of(square.KeysTimes(decays.ToBorder(1 << level)));
      levels[level].Add(faded, kOutputs ? Operand::Of(square.QueriesTimes(decays.before)) : faded,
                        level + 1 == kLevels);
      decays.JoinPairs(1 << level);
    }
    square.Replace(decays.before, square.KeysTimes(decays.after));
  }

  const Apartness apart;
  keys.ForEach([&](float& value, int half, int i) {
    const auto take = [&](const Quarters& quarters) {
      value = quarters.Keys(half, i);
      attend(half, i) = quarters.Attend(half, i);
    };
    if (i / 2 != half) return take(levels[kLevels - 1]);
    take(diagonal);
#pragma unroll
    for (int level = 0; level + 1 < kLevels; ++level) {
      if (apart(half, i) >= 1 << level) take(levels[level]);
    }
  });
}

// Adds to them those over the gentle square at `column`.
template <bool kOutputs, DType kDType, int kKeySize>
__device__ __forceinline__ void AddGentleSquare(Chunk<kDType, kKeySize, true>& chunk, int column,
                                                Sums& keys, Sums& attend) {
  // It needs bfloat16's range, and as many digits as the request's dtype.
  using Operand = std::conditional_t<kDType == DType::kBFloat16, Square<DType::kBFloat16>,
                                     SplitSquare<DType::kBFloat16>>;
  const ChannelSquare<kOutputs, kDType, kKeySize> square(chunk, column);
  const PerColumn whole = chunk.state_decay.Own(column / kSide);
  const Sums before = square.decays();
  Sums inverse = before;
  inverse.ForEach([](float& value, int, int) { asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value)); });
  Sums grown = square.KeysTimes(inverse);
  const Operand earlier = Operand::Of(grown);
  earlier.AddProductTo(keys.values, Operand::Of(square.KeysTimes(before)));
  if constexpr (kOutputs) {
    Operand::Of(square.QueriesTimes(before)).AddProductTo(attend.values, earlier);
  }
  whole.Scale(grown.values);
  square.Replace(before, grown);
}

// K K^T on and above the diagonal and Q K^T on and below it, with the decay. The other elements may
// hold anything. It also leaves F, and multiplies Q and K by exp(G).
template <bool kOutputs, DType kDType, int kKeySize>
__device__ __forceinline__ void MultiplyTokens(Chunk<kDType, kKeySize, true>& chunk, uint32_t steep,
                                               Sums& keys, Sums& attend) {
  constexpr uint32_t kAll = (1U << kKeySize / kSide) - 1;
  if (steep != 0) MultiplySteepSquares<kOutputs>(chunk, steep, keys, attend);
#pragma unroll 1
  for (uint32_t gentle = steep ^ kAll; gentle != 0; gentle &= gentle - 1) {
    AddGentleSquare<kOutputs>(chunk, FirstColumnOf(gentle), keys, attend);
  }
  __syncwarp();
}

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_GATED_DELTA_CHANNEL_GATES_CUH_
