// Random descriptions of softmax problems.
#ifndef ATTND_TESTS_KERNELS_SOFTMAX_SPECS_H_
#define ATTND_TESTS_KERNELS_SOFTMAX_SPECS_H_

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "tests/kernels/softmax_case.h"
#include "tests/support/dice.h"

namespace attnd::testing {

// Log-uniform from 1 to about `longest`; half are whole vectors in every dtype.
inline int32_t DrawLength(Dice& dice, int32_t longest) {
  const auto length = static_cast<int32_t>(std::pow(longest, dice.Uniform()));
  return dice.OneIn(2) ? length : RoundUp(length, 8);
}

// At least two lines of `length` along `axis`. Unless they are very long there are eight or more,
// so that lines of an odd length start at every distance from an aligned address.
inline SoftmaxIndex DrawShape(Dice& dice, int32_t length, SoftmaxAxis axis = SoftmaxAxis::kColumn) {
  const int32_t lines = std::clamp(20'000 / length, length > 40'000 ? 2 : 8, 600);
  const SoftmaxAxis inner = axis == SoftmaxAxis::kColumn ? SoftmaxAxis::kRow : SoftmaxAxis::kColumn;
  SoftmaxIndex shape = {1, 1, 1, 1};
  int32_t rest = lines;
  for (const SoftmaxAxis other : kAxes) {
    if (other == axis || other == inner) continue;
    const int32_t extent = std::min(dice.OneOf({1, 2, 3, 4, 6}), rest);
    shape = shape.With(other, extent);
    rest = CeilDiv(rest, extent);
  }
  return shape.With(inner, rest).With(axis, length);
}

// Columns stay adjacent, but rows start anywhere.
inline Layout DrawSlice(Dice& dice) {
  return {.padding = dice.OneOf({0, 8, dice.Between(1, 20)}),
          .offset = dice.OneOf({0, dice.Between(1, 8)})};
}

inline Layout DrawAnyLayout(Dice& dice) {
  Layout layout = DrawSlice(dice);
  layout.step = dice.OneOf({1, 1, 1, 2, 3, -1, -2});
  for (int swaps = dice.Between(0, 2); swaps > 0; --swaps) {
    std::swap(layout.order[dice.Between(0, 2)], layout.order[3]);
  }
  return layout;
}

inline MaskSpec DrawMask(Dice& dice, const SoftmaxIndex& shape) {
  const auto divisor = [&](int32_t extent) {
    return dice.OneOf({1, extent, extent % 2 == 0 ? extent / 2 : 1});
  };
  return {.dtype = dice.OneIn(3) ? DType::kBool : dice.FloatDType(),
          .shape = {divisor(shape.batch), divisor(shape.head), dice.OneIn(2) ? 1 : shape.row,
                    dice.OneIn(6) ? 1 : shape.column}};
}

// Adds a mask, and perhaps each of the other options, to dense tensors.
inline SoftmaxSpec WithOptions(Dice& dice, SoftmaxSpec spec) {
  spec.mask = DrawMask(dice, spec.shape);
  spec.scale = dice.OneOf({1.0F, 1.0F, 0.125F, 0.3F, 2.0F, -0.7F, 0.0F});
  spec.max_bias = dice.OneIn(3) ? 8 : 0;
  spec.sinks = spec.axis != SoftmaxAxis::kHead && dice.OneIn(3);
  return spec;
}

// Perhaps with options, and with each tensor either dense or laid out by `draw_layout`.
inline SoftmaxSpec DrawSpec(Dice& dice, int32_t longest, SoftmaxAxis axis,
                            Layout (*draw_layout)(Dice&)) {
  const auto layout = [&] { return dice.OneIn(3) ? Layout{} : draw_layout(dice); };
  SoftmaxSpec spec = {.dtype = dice.FloatDType(),
                      .shape = DrawShape(dice, DrawLength(dice, longest), axis),
                      .axis = axis,
                      .x = layout(),
                      .out = layout()};
  if (dice.OneIn(3)) spec.out = spec.x;
  if (dice.OneIn(5)) spec.out.reset();
  if (dice.OneIn(4)) return spec;
  spec = WithOptions(dice, spec);
  spec.mask->layout = layout();
  if (dice.OneIn(5)) spec.mask.reset();
  return spec;
}

}  // namespace attnd::testing

#endif  // ATTND_TESTS_KERNELS_SOFTMAX_SPECS_H_
