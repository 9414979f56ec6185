// Matrix products whose right side is packed into panels: strips of kPanelWidth columns, each
// stored row after row, so that the inner loop reads it in order from the nearest cache.
// Compiled once for each instruction set, hence Highway's toggling guard.
#if defined(ATTND_KERNELS_CPU_PANEL_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ATTND_KERNELS_CPU_PANEL_INL_H_
#undef ATTND_KERNELS_CPU_PANEL_INL_H_
#else
#define ATTND_KERNELS_CPU_PANEL_INL_H_
#endif

#include <array>
#include <cstdint>
#include <utility>

#include "hwy/highway.h"
#include "kernels/cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace attnd::cpu::HWY_NAMESPACE {

// A block of the result stays in registers beside one row of the panel and one broadcast value:
// 24 + 4 + 1 of the 32 that AVX-512 has, or 12 + 2 + 1 of 16.
inline constexpr int32_t kBlockRows = 6;
inline constexpr int32_t kPanelVectors = HWY_TARGET == HWY_AVX3 ? 4 : 2;
inline constexpr int32_t kPanelWidth = kPanelVectors * kLanes;

// result[rows, columns] = left[rows, depth] * panel[depth, columns], or += if `add`.
struct BlockProduct {
  const float* left;
  int64_t left_pitch;
  const float* panel;
  int32_t depth;
  float* result;
  int64_t result_pitch;
  bool add;
};

template <int Rows, int Vectors>
void MultiplyBlock(const BlockProduct& product) {
  // Sums start from zero and not from the result, so that rounding errors grow more slowly.
  std::array<std::array<Vector, Vectors>, Rows> sums;
#pragma GCC unroll 24
  for (int i = 0; i < Rows * Vectors; ++i) sums[i / Vectors][i % Vectors] = hn::Zero(kFloats);

  const float* panel = product.panel;
#pragma GCC unroll 2
  for (int64_t i = 0; i < product.depth; ++i, panel += kPanelWidth) {
    std::array<Vector, Vectors> right;
#pragma GCC unroll 4
    for (int64_t v = 0; v < Vectors; ++v) right[v] = hn::Load(kFloats, panel + v * kLanes);
#pragma GCC unroll 6
    for (int row = 0; row < Rows; ++row) {
      const Vector left = hn::Set(kFloats, product.left[row * product.left_pitch + i]);
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) sums[row][v] = hn::MulAdd(left, right[v], sums[row][v]);
    }
  }

  float* result = product.result;
  const int64_t pitch = product.result_pitch;
  const bool add = product.add;
#pragma GCC unroll 6
  for (int row = 0; row < Rows; ++row, result += pitch) {
#pragma GCC unroll 4
    for (int64_t v = 0; v < Vectors; ++v) {
      float* to = result + v * kLanes;
      hn::Store(add ? hn::Add(sums[row][v], hn::Load(kFloats, to)) : sums[row][v], kFloats, to);
    }
  }
}

template <int... Index>
constexpr auto MultipliersBySize(std::integer_sequence<int, Index...> /*indices*/) {
  return std::array{&MultiplyBlock<Index / kPanelVectors + 1, Index % kPanelVectors + 1>...};
}

// `rows` is 1 to kBlockRows, and `columns` whole vectors up to kPanelWidth.
HWY_INLINE void Multiply(int32_t rows, int32_t columns, const BlockProduct& product) {
  static constexpr auto kMultipliers =
      MultipliersBySize(std::make_integer_sequence<int, kBlockRows * kPanelVectors>());
  kMultipliers[(rows - 1) * kPanelVectors + columns / kLanes - 1](product);
}

// Writes from[kLanes, columns] as one vector of each of a panel's first `columns` rows, rounded up
// to a multiple of kLanes.
inline void TransposeIntoPanel(const float* from, int64_t pitch, int32_t columns, float* panel) {
  for (int64_t column = 0; column < columns; column += kLanes) {
    std::array<Vector, kLanes> square;
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) square[i] = hn::Load(kFloats, from + i * pitch + column);
    // A perfect shuffle rotates the bits of an element's index by one. Half a turn swaps the
    // row's bits with the column's.
#pragma GCC unroll 4
    for (int turn = 1; turn < kLanes; turn *= 2) {
      const std::array<Vector, kLanes> old = square;
#pragma GCC unroll 8
      for (int64_t i = 0; i < kLanes / 2; ++i) {
        square[2 * i] = hn::InterleaveWholeLower(kFloats, old[i], old[i + kLanes / 2]);
        square[2 * i + 1] = hn::InterleaveWholeUpper(kFloats, old[i], old[i + kLanes / 2]);
      }
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      hn::Store(square[i], kFloats, panel + (column + i) * kPanelWidth);
    }
  }
}

}  // namespace attnd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
