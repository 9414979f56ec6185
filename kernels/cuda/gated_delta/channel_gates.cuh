// Gates per channel, whose decay must go inside the sums over channels that make L and A:
//
//   D[t, j] k[t].k[j] becomes the sum over c of k[t, c] k[j, c] exp(G[t, c] - G[j, c])
//
// That is a product of matrices only if the decay is split at some token, and unless that lies
// between j and t, one part is above 1 and may overflow. So blocks of 1, 2, 4 and 8 tokens are
// joined in pairs, and each size has a product of its own, split where the two blocks meet. Its
// factors are products of the tokens' decays. Nothing is divided, and g may be as low as -inf.
//
// The two parts of Chunk::write hold exp(g) first: where a pair of elements would lie, they have a
// float each, for the even channel and the odd. Then they hold F: rounded, and the rest.
#ifndef ATTND_KERNELS_CUDA_GATED_DELTA_CHANNEL_GATES_CUH_
#define ATTND_KERNELS_CUDA_GATED_DELTA_CHANNEL_GATES_CUH_

#include <cstdint>

#include "kernels/cuda/elements.cuh"
#include "kernels/cuda/gated_delta/chunk.cuh"
#include "kernels/cuda/warp.cuh"

namespace attnd::cuda {

// Reads the g of 4 channels and a chunk's tokens, from element `first`. The head has `channels`
// from there on. Tokens whose bit of `live` is 0 are left as they are.
__device__ __forceinline__ void LoadChannelGates(const Gate& gate, int64_t first, int channels,
                                                 uint32_t live, float4 (&g)[kSide]) {
  const DType dtype = gate.dtype;
  const int size = dtype == DType::kFloat32 ? 4 : 2;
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

// Leaves the decay of each token and of the whole chunk, whose g starts at element `first`.
template <DType kDType, int kKeySize>
__device__ __forceinline__ void FillChannelDecays(const Gate& gate, int64_t first, int key_size,
                                                  uint32_t live,
                                                  Chunk<kDType, kKeySize, true>& chunk) {
#pragma unroll 1
  for (int channel = 4 * Lane(); channel < kKeySize; channel += 4 * kWarpSize) {
    float4 g[kSide] = {};
    if (gate.data != nullptr && channel < key_size) {
      LoadChannelGates(gate, first + channel, key_size - channel, live, g);
    }
    // A steady decay near 1 is rounded the same way at every token, so the state's is from the sum.
    float sums[4] = {};
#pragma unroll
    for (int token = 0; token < kSide; ++token) {
      float decays[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float exponent = (&g[token].x)[i] * kLog2E;
        decays[i] = FastExp2(exponent);
        sums[i] += exponent;
      }
#pragma unroll
      for (int part = 0; part < 2; ++part) {
        chunk.write.template At<float2>(part * kSide + (token & 8), 0, token % 8, channel) = {
            decays[part], decays[part + 2]};
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) chunk.state_decay.Set(channel + i, FastExp2(sums[i]));
  }
}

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

  template <typename Tile>
  __device__ __forceinline__ BlockDecays(const Tile& tile, int column) {
    const auto even = tile.Left(column, 0);
    const auto odd = tile.Left(column, 1);
    before.ForEach([&](float& value, int half, int i) {
      value = __uint_as_float((i % 2 == 0 ? even : odd).pairs[i / 2 * 2 + half]);
      after(half, i) = 1;
    });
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
  Sums after;
};

// K K^T on and above the diagonal and Q K^T on and below it, with the decay. It also leaves F, and
// multiplies Q and K by exp(G).
template <bool kOutputs, DType kDType, int kKeySize>
__device__ __forceinline__ void MultiplyTokens(Chunk<kDType, kKeySize, true>& chunk, Sums& keys,
                                               Sums& attend) {
  using Operand = Square<kDType>;
  constexpr int kLevels = 4;
  const auto times = [](const Operand& square, Sums factors) {
    factors.ForEach([&](float& value, int half, int i) { value *= square(half, i); });
    return factors;
  };
  Quarters diagonal;
  Quarters levels[kLevels];
#pragma unroll 1
  for (int column = 0; column < kKeySize; column += kSide) {
    const Operand k = chunk.keys.Left(column, kK);
    const Operand q = kOutputs ? chunk.keys.Left(column, kQ) : k;
    BlockDecays decays(chunk.write, column);
    diagonal.Add(k, q, false);
#pragma unroll
    for (int level = 0; level < kLevels; ++level) {
      // A token is in the earlier block or the later, so one matrix serves for both.
      const Operand faded(times(k, decays.ToBorder(1 << level)).values);
      levels[level].Add(faded, kOutputs ? Operand(times(q, decays.before).values) : faded,
                        level + 1 == kLevels);
      decays.JoinPairs(1 << level);
    }
    __syncwarp();
    const auto faded = SplitSquare<kDType>::Of(times(k, decays.after));
    chunk.write.Write(faded.rounded, column, 0);
    chunk.write.Write(faded.rest, column, 1);
    chunk.keys.Write(Operand(times(k, decays.before).values), column, kK);
    if constexpr (kOutputs) chunk.keys.Write(Operand(times(q, decays.before).values), column, kQ);
  }
  __syncwarp();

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

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_GATED_DELTA_CHANNEL_GATES_CUH_
