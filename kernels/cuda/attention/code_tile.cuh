// Coded keys and values in shared memory, and one warp's products with them, from sm_80.
//
// Both stay rotated. Keys go to the integer tensor cores as they are, beside queries that are
// rotated and held in 16 bits, as two bytes. Values are exact in bfloat16, whose range also lets
// the weights take their scales.
//
// Each product takes 8 rows at a time, so a tile that has no more, as most steps do, skips half of
// the work. A row's bits are the same either way.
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
                                       uint32_t live, uint64_t policy) {
    const int first_row = kv_head * kPageTokens + place.row;
    const auto rows_of = [&](const KvView& plane) {
      return HeadRows{plane.pages, plane.head_bytes}.From({place.page, first_row});
    };
    const int key = Lane() % kKeys;
    const int group = Lane() / kKeys;
    if (group < kGroups) {
      StartCopy<4>(SharedAddress(&scales[group][key]),
                   rows_of(view.scales()).From({0, key}).first + sizeof(float) * group,
                   (live >> key & 1) != 0 && group * kCodeGroup < view.size);
    }
    if (live == 0) return;
    if (view.head_bytes % 16 == 0) {
      LoadCodes<16>(rows_of(view), view.size, policy);
    } else {
      LoadCodes<8>(rows_of(view), view.size, policy);
    }
  }

  __device__ static bool FillsRows(const KvView& view) {
    return kGroups == 1 && view.head_bytes == kSize;
  }

  // The usual case, in a quarter of the instructions: every key is live, and the view FillsRows.
  __device__ __forceinline__ void LoadWhole(const KvView& view, int kv_head, KeyPlace place,
                                            uint64_t policy) {
    constexpr int kLanes = kSize / 16;
    const auto own_piece = [&](const std::byte* plane, int row_bytes) {
      const int64_t first_row = kv_head * kPageTokens + place.row;
      return plane + (first_row * row_bytes + 16 * Lane()) + place.page * kPoolUnit;
    };
    const std::byte* from = own_piece(view.pages, kSize);
#pragma unroll
    for (int first = 0; first < kKeys; first += kWarpSize / kLanes) {
      StartCopy<16>(Address(first & ~7, 0, (first & 7) + Lane() / kLanes, Lane() % kLanes),
                    from + first * kSize, true, policy);
    }
    if (Lane() < kKeys / 4) {
      StartCopy<16>(SharedAddress(&scales[0][4 * Lane()]),
                    own_piece(view.scales().pages, sizeof(float)), true, policy);
    }
  }

  // Of the piece that lies `row` rows and `piece` pieces past [first_row, first_column]. Those are
  // multiples of 8 and 32, and kept apart so that they become part of the instruction.
  __device__ uint32_t Address(int first_row, int first_column, int row, int piece) const {
    const uint32_t own = row * kSize + (piece ^ (kSize == 64 ? row >> 1 & 3 : row & 7)) * 16;
    return ((SharedAddress(codes) + own) ^ first_column % 128) + first_row * kSize +
           first_column / 128 * 128;
  }

  // For a Fragment's element i. It is read together with its neighbour's.
  __device__ float ScaleAt(int group, int i) const {
    const int key = Fragment<kKeys>::Column(i / 2 * 2);
    const float2 pair = *reinterpret_cast<const float2*>(&scales[group][key]);
    return i % 2 == 0 ? pair.x : pair.y;
  }

 private:
  template <int kBytes>
  __device__ __forceinline__ void LoadCodes(HeadRows rows, int size, uint64_t policy) {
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
        StartCopy<kBytes>(to, from, column < size, policy);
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

  // By a warp, for the rows that SplitQueries leaves out.
  __device__ void Clear() { of[Lane() / 16 % CodeGroups(kSize)][Lane() % 16] = 0; }
};

// Rotates the first `rows` queries, of a 16-bit dtype, in place. Each 16 elements then have their
// high bytes, and their low ones. The whole block calls it, between two barriers. The keys have
// `size` codes.
template <int kSize>
__device__ __forceinline__ void SplitQueries(WarpTile<16, kSize>& queries, QueryUnits<kSize>& units,
                                             int rows, DType dtype, int size) {
  constexpr int kGroups = CodeGroups(kSize);
  constexpr float kMaxUnits = 256 * kMaxCode;
  const int group = Lane() / kGroupLanes % kGroups;
  const GroupLane lane(size, group);
  const bool in_tile = lane.column() < kSize;
  const unsigned parts = RoundUp(rows * kGroups * kGroupLanes, kWarpSize);
  for (unsigned part = threadIdx.x; part < parts; part += blockDim.x) {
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
    const unsigned high = 2 * lane.column() - lane.column() % 16;
    *reinterpret_cast<uint2*>(bytes_at(high)) =
        GroupLane::PackCodes([&](int i) { return (whole(i) + 128) >> 8; });
    *reinterpret_cast<uint2*>(bytes_at(high + 16)) = GroupLane::PackCodes(whole);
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

// scores += queries x keys^T, for the first 8 rows or for all. The high bytes of 8 rows are the
// upper half of a left operand, and their low bytes the lower.
template <int kHalves, int kKeys, int kSize>
__device__ __forceinline__ void AddScores(Fragment<kKeys>& scores,
                                          const WarpTile<16, kSize>& queries,
                                          const QueryUnits<kSize>& query_units,
                                          const CodeTile<kKeys, kSize>& keys) {
#pragma unroll
  for (int group = 0; group < keys.kGroups; ++group) {
    int32_t dots[kHalves][kKeys / 2] = {};
#pragma unroll
    for (int term = group * kCodeGroup; term < group * kCodeGroup + keys.kGroupSize; term += 32) {
      uint32_t bytes[kHalves][4];
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        LoadMatrices<false>(bytes[half], queries.Address(8 * half, term, Lane() % 8, Lane() / 8));
      }
#pragma unroll
      for (int key = 0; key < kKeys; key += 16) {
        uint32_t codes[4];
        LoadMatrices<false>(codes,
                            keys.Address(key, term, Lane() % 8 + Lane() / 16 * 8, Lane() / 8 % 2));
#pragma unroll
        for (int half = 0; half < kHalves; ++half) {
          AddByteProduct(&dots[half][key / 2], bytes[half], codes);
        }
      }
    }
    scores.ForEach([&](float& score, int half, int i) {
      if (half >= kHalves) return;
      const int32_t* high = &dots[half][i / 2 * 4 + i % 2];
      const float dot =
          static_cast<float>(256 * high[0] + high[2]) * query_units.of[group][scores.Row(half)];
      score = fmaf(dot, keys.ScaleAt(group, i), score);
    });
  }
}

// Bytes 0 and 2, over 128, as a pair of bfloat16. A byte alone in such a number is that many times
// the smallest subnormal.
__device__ __forceinline__ uint32_t EvenCodesAsPair(uint32_t codes) {
  constexpr uint32_t kTwoTo126 = 0x7e807e80U;
  constexpr uint32_t kMinusOne = 0xbf80bf80U;
  uint32_t pair = 0;
  // (codes & a) ^ b, which adds 128 to each. The compiler would make two instructions of that.
  asm("lop3.b32 %0, %1, %2, %3, 0x6a;"
      : "=r"(pair)
      : "r"(codes), "r"(0x00ff00ffU), "r"(0x00800080U));
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(kTwoTo126), "r"(kMinusOne));
  return pair;
}

// The weights of coded values are rounded only once they have taken those values' scales.
template <int kKeys>
struct PackedFragment<DType::kCodes, kKeys> : Fragment<kKeys> {
  __device__ __forceinline__ void Pack(const Fragment<kKeys>& source) {
    Fragment<kKeys>::operator=(source);
  }
};

// A warp's weighted values, for the first 8 rows or for all. They are found transposed, with the
// values as the left operand, since the right one has only 8 columns.
template <int kHalves, int kSize>
class CodedSums {
 public:
  // Adds weights x values.
  template <int kKeys>
  __device__ __forceinline__ void Add(Fragment<kKeys>& weights,
                                      const CodeTile<kKeys, kSize>& values) {
#pragma unroll
    for (int group = 0; group < values.kGroups; ++group) {
      Fragment<kKeys> scaled;
      scaled.ForEach([&](float& weight, int half, int i) {
        weight = __fmul_rn(weights(half, i), values.ScaleAt(group, i));
      });
      PackedFragment<DType::kBFloat16, kKeys> rounded;
      PackedFragment<DType::kBFloat16, kKeys> rest;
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
            const uint32_t pairs[4] = {EvenCodesAsPair(codes[i]), EvenCodesAsPair(codes[i] >> 8),
                                       EvenCodesAsPair(codes[i + 1]),
                                       EvenCodesAsPair(codes[i + 1] >> 8)};
#pragma unroll
            for (int half = 0; half < kHalves; ++half) {
              Corner& sums = sums_[half][column / 16 + i / 2];
              AddProduct(sums, pairs, &rounded.pairs[key / 4 + half]);
              AddProduct(sums, pairs, &rest.pairs[key / 4 + half]);
            }
          }
        }
      }
    }
  }

  // Multiplies each row by the factor of the lanes that have its scores.
  __device__ __forceinline__ void Scale(Fragment<8>& factors) {
    ForEachRow([&](int half, int odd) {
      const float factor = __shfl_sync(kAllLanes, factors(half, 0), 4 * Row(0, odd));
#pragma unroll
      for (Corner& sums : sums_[half]) sums[0][odd] *= factor, sums[1][odd] *= factor;
    });
  }

  template <int kPitch>
  __device__ __forceinline__ void Store(float (&to)[16][kPitch], int rows) const {
    ForEachRow([&](int half, int odd) {
      if (Row(half, odd) >= rows) return;
      auto* own = reinterpret_cast<float2*>(to[Row(half, odd)]) + Lane() / 4;
#pragma unroll
      for (int i = 0; i < kSize / 16; ++i) {
        own[8 * i] = {128 * sums_[half][i][0][odd], 128 * sums_[half][i][1][odd]};
      }
    });
  }

 private:
  // Of 16 columns and 8 rows, a thread has two adjacent columns of two adjacent rows.
  using Corner = float[2][2];

  __device__ static int Row(int half, int odd) { return 8 * half + Lane() % 4 * 2 + odd; }

  __device__ __forceinline__ static void ForEachRow(auto function) {
#pragma unroll
    for (int i = 0; i < 2 * kHalves; ++i) function(i / 2, i % 2);
  }

  // `weights` are among a PackedFragment's pairs, where those of one row alternate with another's.
  __device__ __forceinline__ static void AddProduct(Corner& sums, const uint32_t (&values)[4],
                                                    const uint32_t* weights) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
        "{%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0][0]), "+f"(sums[0][1]), "+f"(sums[1][0]), "+f"(sums[1][1])
        : "r"(values[0]), "r"(values[1]), "r"(values[2]), "r"(values[3]), "r"(weights[0]),
          "r"(weights[2]));
  }

  // Over 128, as EvenCodesAsPair leaves the codes.
  Corner sums_[kHalves][kSize / 16] = {};
};

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_ATTENTION_CODE_TILE_CUH_
