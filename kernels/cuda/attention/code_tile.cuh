// Coded keys and values in shared memory, and one warp's products with them, from sm_80.
//
// Both stay rotated. Keys go to the integer tensor cores as they are, beside queries that are
// rotated and held in 16 bits, as two bytes. Values are exact in bfloat16, whose range also lets
// the weights take their scales.
#ifndef ATTND_KERNELS_CUDA_ATTENTION_CODE_TILE_CUH_
#define ATTND_KERNELS_CUDA_ATTENTION_CODE_TILE_CUH_

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/ampere/warp_tile.cuh"
#include "kernels/cuda/coding.cuh"
#include "kernels/pages.h"

namespace attnd::cuda {

// The 16-byte pieces of each row are permuted, so that a column of eight lies in all 32 banks.
template <int kKeys, int kSize>
struct alignas(128) CodeTile {
  static constexpr int kGroups = CodeGroups(kSize);
  static constexpr int kGroupSize = kSize / kGroups;
  static_assert(kKeys % 16 == 0 && kKeys * kGroups <= kWarpSize);

  std::byte codes[kKeys][kSize];
  float scales[kGroups][kKeys];

  // A warp starts copying consecutive keys of one page, with a bit of `live` for each. Any code is
  // a finite number, so it is enough that the other keys, and groups past the head, get a scale of
  // 0.
  __device__ __forceinline__ void Load(const KvView& view, int kv_head, KeyPlace place,
                                       uint32_t live) {
    const int first_row = kv_head * kPageTokens + place.row;
    const auto rows_of = [&](const KvView& plane) {
      return HeadRows{plane.pages, plane.head_bytes}.From({place.page, first_row});
    };
    if constexpr (kGroups == 1) {
      if (view.head_bytes == kSize && live == UINT32_MAX >> (kWarpSize - kKeys)) [[likely]] {
        return LoadWhole(view, first_row, place.page);
      }
    }
    const int key = Lane() % kKeys;
    const int group = Lane() / kKeys;
    if (group < kGroups) {
      StartCopy<4>(SharedAddress(&scales[group][key]),
                   rows_of(view.scales()).From({0, key}).first + sizeof(float) * group,
                   (live >> key & 1) != 0 && group * kCodeGroup < view.size);
    }
    if (live == 0) return;
    if (view.head_bytes % 16 == 0) {
      LoadCodes<16>(rows_of(view), view.size);
    } else {
      LoadCodes<8>(rows_of(view), view.size);
    }
  }

  // Of the piece that lies `row` rows and `piece` pieces past [first_row, first_column]. Those are
  // multiples of 8 and 32, and kept apart so that they become part of the instruction.
  __device__ uint32_t Address(int first_row, int first_column, int row, int piece) const {
    const uint32_t own = row * kSize + (piece ^ (kSize == 64 ? row >> 1 & 3 : row & 7)) * 16;
    return SharedAddress(codes[first_row]) + (own ^ first_column);
  }

  // For a Fragment's elements i and i + 1.
  __device__ float2 ScalesAt(int group, int i) const {
    return *reinterpret_cast<const float2*>(&scales[group][Fragment<kKeys>::Column(i)]);
  }

 private:
  // The usual case, in a quarter of the instructions: every key counts, and its codes fill a row.
  __device__ __forceinline__ void LoadWhole(const KvView& view, int first_row, int32_t page) {
    constexpr int kLanes = kSize / 16;
    const auto own_piece = [&](const std::byte* plane, int row_bytes) {
      return plane + (int64_t{first_row} * row_bytes + 16 * Lane()) + page * kPoolUnit;
    };
    const std::byte* from = own_piece(view.pages, kSize);
#pragma unroll
    for (int first = 0; first < kKeys; first += kWarpSize / kLanes) {
      StartCopy<16>(Address(first & ~7, 0, (first & 7) + Lane() / kLanes, Lane() % kLanes),
                    from + first * kSize, true, EvictFirst());
    }
    if (Lane() < kKeys / 4) {
      StartCopy<16>(SharedAddress(&scales[0][4 * Lane()]),
                    own_piece(view.scales().pages, sizeof(float)), true, EvictFirst());
    }
  }

  template <int kBytes>
  __device__ __forceinline__ void LoadCodes(HeadRows rows, int size) {
    constexpr int kLanes = kSize / kBytes;
    constexpr int kRowsAtOnce = kWarpSize / kLanes;
    // Heads that are not whole vectors are rare, and not worth registers or unrolling.
    const unsigned lane = kBytes == 16 ? Lane() : FreshLane();
    const auto row = static_cast<int>(lane / kLanes);
    const auto column = static_cast<int>(lane % kLanes * kBytes);
    const std::byte* from = rows.From({0, row}).first + column;
#pragma unroll(kBytes == 16 ? kKeys : 1)
    for (int first = 0; first < kKeys; first += kRowsAtOnce, from += kRowsAtOnce * rows.stride) {
      const uint32_t to = Address(first & ~7, 0, (first & 7) + row, column / 16) + column % 16;
      if constexpr (kBytes == 16) {
        StartCopy<kBytes>(to, from, column < size, EvictFirst());
      } else {
        StartCopy<kBytes>(to, from, column < size);
      }
    }
  }
};

// For coded keys, an element of a query is 256 times its high byte plus its low one, in a unit of
// its row and group.
template <int kSize>
struct QueryUnits {
  float of[CodeGroups(kSize)][16];
};

// Rotates queries of a 16-bit dtype in place. Each row then has its high bytes, and its low ones.
// The whole block calls it, between two barriers. The keys have `size` codes.
template <int kSize>
__device__ __forceinline__ void SplitQueries(WarpTile<16, kSize>& queries, QueryUnits<kSize>& units,
                                             DType dtype, int size) {
  constexpr int kGroups = CodeGroups(kSize);
  constexpr float kMaxUnits = 256 * kMaxCode;
  const int group = Lane() / kGroupLanes % kGroups;
  const GroupLane lane(size, group);
  const bool in_tile = lane.column() < kSize;
  for (unsigned part = threadIdx.x; part < 16 * kGroups * kGroupLanes; part += blockDim.x) {
    const unsigned row = part / (kGroups * kGroupLanes);
    const auto bytes_at = [&](unsigned byte) {
      uint4& piece = queries.pieces[byte / 128][row][(byte / 16 ^ row) & 7];
      return reinterpret_cast<std::byte*>(&piece) + byte % 16;
    };
    Octet x = {};
    if (in_tile) {
      const uint4 sent = *reinterpret_cast<const uint4*>(bytes_at(2 * lane.column()));
      dtype == DType::kFloat16 ? UnpackVector<DType::kFloat16>(sent, x)
                               : UnpackVector<DType::kBFloat16>(sent, x);
    }
    lane.Rotate(x);
    const float largest = GroupLane::MaxMagnitude(x);
    // 0 / 0 becomes 0.
    const auto whole = [&](int i) { return __float2int_rn(x[i] / largest * kMaxUnits); };
    __syncwarp();
    if (!in_tile) continue;
    *reinterpret_cast<uint2*>(bytes_at(lane.column())) =
        GroupLane::PackCodes([&](int i) { return (whole(i) + 128) >> 8; });
    *reinterpret_cast<uint2*>(bytes_at(kSize + lane.column())) = GroupLane::PackCodes(whole);
    if (Lane() % kGroupLanes == 0) units.of[group][row] = largest / kMaxUnits;
  }
}

// sums += left x right, of 16 x 32 and 32 x 16 bytes.
// NOLINTNEXTLINE(readability-non-const-parameter): the assembly writes to it.
__device__ __forceinline__ void AddByteProduct(int32_t* sums, const uint32_t (&left)[4],
                                               const uint32_t (&right)[4]) {
#pragma unroll
  for (int first = 0; first < 4; first += 2, sums += 4) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
        "{%8, %9}, {%0, %1, %2, %3};"
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
        : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[first]),
          "r"(right[first + 1]));
  }
}

// scores += queries x keys^T
template <int kKeys, int kSize>
__device__ __forceinline__ void AddScores(Fragment<kKeys>& scores,
                                          const WarpTile<16, kSize>& queries,
                                          const QueryUnits<kSize>& query_units,
                                          const CodeTile<kKeys, kSize>& keys) {
#pragma unroll
  for (int group = 0; group < keys.kGroups; ++group) {
    const float units[2] = {query_units.of[group][scores.Row(0)],
                            query_units.of[group][scores.Row(1)]};
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
      int32_t high[8] = {};
      int32_t low[8] = {};
#pragma unroll
      for (int term = group * kCodeGroup; term < group * kCodeGroup + keys.kGroupSize; term += 32) {
        uint32_t codes[4];
        uint32_t bytes[4];
        LoadMatrices<false>(codes,
                            keys.Address(key, term, Lane() % 8 + Lane() / 16 * 8, Lane() / 8 % 2));
        queries.ReadSquare(bytes, 0, term / 2);
        AddByteProduct(high, bytes, codes);
        queries.ReadSquare(bytes, 0, (kSize + term) / 2);
        AddByteProduct(low, bytes, codes);
      }
#pragma unroll
      for (int at = 0; at < 8; ++at) {
        const float2 scales = keys.ScalesAt(group, key / 4 + at / 4 * 2);
        const float dot = static_cast<float>(256 * high[at] + low[at]) * units[at / 2 % 2];
        float& score = scores.values[key / 2 + at];
        score = fmaf(dot, at % 2 == 0 ? scales.x : scales.y, score);
      }
    }
  }
}

// Bytes 0 and 2 as a pair of bfloat16: (128 + the low 7 bits) - (128 + the high one).
__device__ __forceinline__ uint32_t EvenCodesAsPair(uint32_t codes) {
  constexpr uint32_t kOnes = 0x3f803f80U;
  const auto bits_under = [&](uint32_t mask, uint32_t exponents) {
    uint32_t pair = 0;
    // The compiler would make two instructions of an expression with two constants.
    asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(pair) : "r"(codes), "r"(mask), "r"(exponents));
    return pair;
  };
  uint32_t pair = 0;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;"
      : "=r"(pair)
      : "r"(bits_under(0x007f007fU, 0x43004300U)), "r"(kOnes),
        "r"(bits_under(0x00800080U, 0xc300c300U)));
  return pair;
}

// sums += weights x values, but a thread's elements i to i + 3 are adjacent columns from
// CodedColumn(i), in the order 0, 2, 1, 3.
template <int kKeys, int kSize>
__device__ __forceinline__ void AddCodedValues(Fragment<kSize>& sums, Fragment<kKeys>& weights,
                                               const CodeTile<kKeys, kSize>& values) {
  constexpr DType kDType = DType::kBFloat16;
#pragma unroll
  for (int group = 0; group < values.kGroups; ++group) {
    Fragment<kKeys> scaled;
    scaled.ForEach([&](float& weight, int half, int i) {
      const float2 scales = values.ScalesAt(group, i / 2 * 2);
      weight = weights(half, i) * (i % 2 == 0 ? scales.x : scales.y);
    });
    PackedFragment<kDType, kKeys> rounded;
    PackedFragment<kDType, kKeys> rest;
    rounded.Pack(scaled);
    scaled.ForEach([&](float& weight, int half, int i) { weight -= rounded(half, i); });
    rest.Pack(scaled);
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
#pragma unroll
      for (int column = group * kCodeGroup; column < group * kCodeGroup + values.kGroupSize;
           column += 32) {
        // Each word has two adjacent codes of two adjacent keys.
        uint32_t codes[4];
        LoadMatrices<true>(codes, values.Address(key, column, Lane() % 16, Lane() / 16));
#pragma unroll
        for (int i = 0; i < 4; i += 2) {
          const uint32_t pairs[4] = {EvenCodesAsPair(codes[i]), EvenCodesAsPair(codes[i + 1]),
                                     EvenCodesAsPair(codes[i] >> 8),
                                     EvenCodesAsPair(codes[i + 1] >> 8)};
          AddSquareProduct<kDType>(&sums.values[column / 2 + 4 * i], &rounded.pairs[key / 4],
                                   pairs);
          AddSquareProduct<kDType>(&sums.values[column / 2 + 4 * i], &rest.pairs[key / 4], pairs);
        }
      }
    }
  }
}

__device__ __forceinline__ int CodedColumn(int i) { return 4 * (i + Lane() % 4); }

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_ATTENTION_CODE_TILE_CUH_
