// The sizes for which the tensor-core kernels are compiled. A shape takes the first entry that
// holds it, and is padded up to that as it is loaded.
#ifndef ATTND_KERNELS_CUDA_ATTENTION_TILE_SIZES_H_
#define ATTND_KERNELS_CUDA_ATTENTION_TILE_SIZES_H_

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/attention.h"
#include "kernels/host_device.h"

namespace attnd::cuda {

struct TileSizes {
  int32_t key_size;
  int32_t value_size;
  int32_t rows;
  int32_t keys;
  // That share a multiprocessor of an H100.
  int32_t blocks = 1;
  // Whether it is for float32, or else for the 16-bit dtypes.
  bool floats = false;

  // A thread has registers for 256 columns of its rows, or 128 in float32. Past that, two threads
  // take half of the columns each.
  ATTND_HOST_DEVICE constexpr int32_t column_groups() const {
    return value_size > (floats ? 128 : 256) ? 2 : 1;
  }
};

// S, P and O must fit in a thread's registers together, and the rings in 227 KB. Under head size
// 128 the softmax takes about as long as the products, so a third warpgroup is needed to hide it.
inline constexpr auto kHopperSizes = std::to_array<TileSizes>({{64, 64, 192, 128},
                                                               {80, 80, 192, 96},
                                                               {96, 96, 192, 96},
                                                               {128, 128, 128, 128},
                                                               {192, 128, 128, 128},
                                                               {192, 192, 128, 96},
                                                               {256, 256, 128, 80},
                                                               {576, 512, 64, 32}});

// For few queries or keys, which would leave most of those tiles empty. Each block has one
// warpgroup.
inline constexpr auto kShortHopperSizes =
    std::to_array<TileSizes>({{64, 64, 64, 80, 3}, {128, 128, 64, 64, 2}});

// TMA is slow for heads up to this size.
inline constexpr int32_t kMaxSlowTmaSize = 48;

// Small blocks take longer over heads that are not multiples of 64 bytes, or worse, of 32.
inline double ShortHopperSlowdown(const AttentionShape& shape) {
  if (shape.key_size % 32 == 0) return 1;
  return shape.key_size % 16 == 0 || shape.key_size <= kMaxSlowTmaSize ? 1.25 : 1.7;
}

// Q and one tile each of K and V fit in the 99 KB of sm_86 and sm_89.
inline constexpr std::array<TileSizes, 6> kAmpereSizes = {{{64, 64, 128, 64, 3},
                                                           {96, 96, 128, 64, 2},
                                                           {128, 128, 128, 64, 2},
                                                           {192, 128, 64, 64, 2},
                                                           {256, 256, 64, 64, 2},
                                                           {576, 512, 32, 16, 2}}};

// The same for float32, whose weights take four times the registers.
inline constexpr auto kFloatSizes = std::to_array<TileSizes>(
    {{64, 64, 128, 32, 2, true}, {128, 128, 64, 32, 2, true}, {256, 256, 32, 32, 2, true}});

// Whether the TMA and cp.async loaders take a shape's format.
inline bool FeedsTensorCores(const AttentionShape& shape) {
  const DType dtype = shape.dtype;
  return shape.format.key_dtype == dtype && shape.format.value_dtype == dtype;
}

// The entry for a shape, or null.
inline const TileSizes* FindSizes(std::span<const TileSizes> table, const AttentionShape& shape) {
  if (!FeedsTensorCores(shape)) return nullptr;
  const auto found = std::ranges::find_if(table, [&](const TileSizes& sizes) {
    return sizes.floats == (shape.dtype == DType::kFloat32) && shape.key_size <= sizes.key_size &&
           shape.value_size <= sizes.value_size;
  });
  return found == table.end() ? nullptr : &*found;
}

inline const TileSizes* FindAmpereSizes(const AttentionShape& shape) {
  return shape.dtype == DType::kFloat32 ? FindSizes(kFloatSizes, shape)
                                        : FindSizes(kAmpereSizes, shape);
}

constexpr int32_t MaxDecodeSize(DType dtype) { return dtype == DType::kFloat32 ? 128 : 256; }
inline bool DecodeTakes(const AttentionShape& shape) {
  return FeedsTensorCores(shape) &&
         std::max(shape.key_size, shape.value_size) <= MaxDecodeSize(shape.dtype);
}

// TileSizes as a type, since nvcc cannot make a kernel a template on a structure's value.
template <bool kFloats, int32_t... kFields>
struct Compiled {
  static constexpr TileSizes kSizes = {kFields..., kFloats};
};

// Returns `function.operator()<dtype, Compiled<...>>()` for a shape that the table has an entry
// for.
template <const auto& kTable, size_t kIndex = 0>
auto WithSizes(const AttentionShape& shape, auto function) {
  if constexpr (kIndex + 1 < kTable.size()) {
    if (FindSizes(kTable, shape) != &kTable[kIndex]) {
      return WithSizes<kTable, kIndex + 1>(shape, function);
    }
  }
  constexpr TileSizes kSizes = kTable[kIndex];
  using Entry = Compiled<kSizes.floats, kSizes.key_size, kSizes.value_size, kSizes.rows,
                         kSizes.keys, kSizes.blocks>;
  if constexpr (kSizes.floats) {
    return function.template operator()<DType::kFloat32, Entry>();
  } else {
    return shape.dtype == DType::kFloat16 ? function.template operator()<DType::kFloat16, Entry>()
                                          : function.template operator()<DType::kBFloat16, Entry>();
  }
}

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_ATTENTION_TILE_SIZES_H_
