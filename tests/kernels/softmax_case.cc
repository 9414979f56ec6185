#include "tests/kernels/softmax_case.h"

#include <algorithm>
#include <cfloat>
#include <cstdlib>
#include <ranges>

#include "absl/strings/str_cat.h"
#include "kernels/reference/score.h"
#include "kernels/reference/softmax.h"

namespace attnd::testing {
namespace {

template <typename T>
std::string Text(const PerAxis<T>& values) {
  return absl::StrCat("[", values.batch, ", ", values.head, ", ", values.row, ", ", values.column,
                      "]");
}

}  // namespace

SoftmaxCase::Tensor::Tensor(DType dtype, const SoftmaxIndex& shape, const Layout& layout) {
  const SoftmaxAxis inner = layout.order.back();
  const int64_t run = int64_t{std::max(shape.Along(inner) - 1, 0)} * std::abs(layout.step);
  int64_t first = layout.offset + (layout.step < 0 ? run : 0);
  if (dtype == DType::kBool) first = RoundUp(first, 8);
  int64_t last = first + (layout.step < 0 ? 0 : run);
  strides = strides.With(inner, layout.step);
  int64_t stride = run + std::abs(layout.step) + layout.padding;
  for (const SoftmaxAxis axis : layout.order | std::views::reverse | std::views::drop(1)) {
    strides = strides.With(axis, stride);
    last += std::max(shape.Along(axis) - 1, 0) * stride;
    stride *= shape.Along(axis);
  }
  origin = ByteCount(dtype, first);
  bytes.assign(ByteCount(dtype, last + 1), kPoison);
}

SoftmaxCase::SoftmaxCase(const SoftmaxSpec& spec, uint32_t seed)
    : in_place_(!spec.out),
      x_(spec.dtype, spec.shape, spec.x),
      out_(spec.dtype, spec.shape, spec.out.value_or(spec.x)),
      problem_{.dtype = spec.dtype,
               .axis = spec.axis,
               .shape = spec.shape,
               .scale = spec.scale,
               .max_bias = spec.max_bias,
               .x = &x_.bytes[x_.origin],
               .x_strides = x_.strides,
               .out = &out_.bytes[out_.origin],
               .out_strides = out_.strides} {
  Dice dice(seed);
  if (spec.sinks) {
    // About as heavy as the rest of the line.
    const float level = std::log(static_cast<float>(problem_.line_length() + 1));
    sinks_.resize(spec.shape.head);
    for (float& sink : sinks_) sink = dice.OneIn(8) ? -INFINITY : level + dice.Normal();
    problem_.sinks = sinks_.data();
  }
  if (spec.mask) DrawMask(*spec.mask, dice);
  DrawX(spec.mask ? spec.mask->hiding : Hiding::kOverNaN, dice);
}

void SoftmaxCase::DrawMask(const MaskSpec& spec, Dice& dice) {
  mask_ = Tensor(spec.dtype, spec.shape, spec.layout);
  std::byte* data = &mask_.bytes[mask_.origin];
  problem_.mask = {.data = data,
                   .dtype = spec.dtype,
                   .batches = spec.shape.batch,
                   .heads = spec.shape.head,
                   .batch_stride = mask_.strides.batch,
                   .head_stride = mask_.strides.head,
                   .row_stride = spec.shape.row == 1 ? 0 : mask_.strides.row,
                   .column_stride = spec.shape.column == 1 ? 0 : mask_.strides.column};
  const float lowest = spec.dtype == DType::kFloat32 ? -FLT_MAX : -0x1.fep127F;
  const float hidden_value = spec.hiding == Hiding::kLowestFloat ? lowest : -INFINITY;
  const SoftmaxProblem lines = {.axis = problem_.axis, .shape = spec.shape};
  const int32_t length = lines.line_length();
  for (uint32_t line = 0; line < lines.line_count(); ++line) {
    // A hidden run at the start leaves part of a line, or all of a later one, with nothing to see.
    const int hidden_run =
        dice.OneOf({0, 0, 0, dice.Between(0, length - 1), line > 0 ? length : 0});
    const SoftmaxIndex start = lines.LineStart(line);
    for (int32_t i = 0; i < length; ++i) {
      const int64_t index = Offset(start.With(lines.axis, i), mask_.strides);
      const bool hidden = i < hidden_run || (dice.OneIn(4) && (line > 0 || i + 1 < length));
      if (spec.dtype != DType::kBool) {
        StoreFloat(spec.dtype, data, index, hidden ? hidden_value : 4 * dice.Uniform() - 2);
      } else if (hidden) {
        data[index >> 3] &= ~(std::byte{1} << (index & 7));
      }
    }
  }
}

void SoftmaxCase::DrawX(Hiding hiding, Dice& dice) {
  const int32_t length = problem_.line_length();
  const float peak = std::log(static_cast<float>(length));
  for (uint32_t line = 0; line < problem_.line_count(); ++line) {
    const bool empty = line > 1 && problem_.scale > 0 && dice.OneIn(10);
    const SoftmaxIndex start = problem_.LineStart(line);
    for (int32_t i = 0; i < length; ++i) {
      const SoftmaxIndex at = start.With(problem_.axis, i);
      float value = empty ? -INFINITY : dice.Normal();
      if (line % 2 == 1 && (i == 0 || i == length - 1)) value += peak;
      if (reference::MaskValue(problem_.mask, problem_.MaskIndex(at)) == reference::kHidden) {
        value = hiding == Hiding::kOverNaN ? NAN : 0;
      }
      StoreFloat(problem_.dtype, &x_.bytes[x_.origin], Offset(at, x_.strides), value);
    }
  }
}

std::vector<SoftmaxCase::Bytes> SoftmaxCase::Run(const SoftmaxBackend& backend,
                                                 std::span<const SoftmaxCase> cases) {
  Memory& memory = *backend.memory;
  std::vector<SoftmaxProblem> problems;
  for (const SoftmaxCase& each : cases) {
    SoftmaxProblem& problem = problems.emplace_back(each.problem_);
    std::byte* x = memory.Upload(each.x_.bytes) + each.x_.origin;
    problem.x = x;
    problem.out = each.in_place_ ? x : memory.Upload(each.out_.bytes) + each.out_.origin;
    problem.mask.data = memory.Upload(each.mask_.bytes) + each.mask_.origin;
    problem.sinks = memory.Upload(each.sinks_);
  }
  EXPECT_EQ(OnlyKernel(backend).PlanAndRun(problems), absl::OkStatus());
  std::vector<Bytes> outs;
  for (size_t i = 0; i < cases.size(); ++i) {
    memory.Download(static_cast<std::byte*>(problems[i].out) - cases[i].out_.origin,
                    outs.emplace_back(cases[i].out_.bytes.size()));
  }
  memory.Clear();
  return outs;
}

std::string SoftmaxCase::Fault(Bytes out) const {
  const DType dtype = problem_.dtype;
  // Rounding to float16's denormals is no fault, nor is flushing the others'.
  const double underflow = dtype == DType::kFloat16 ? 0x1p-25 : 1e-37;
  // The norm of a long line hides one wrong element, so each must be near as well.
  const double element_tolerance = std::max(Tolerance(dtype), 1e-4);
  std::byte* data = &out[out_.origin];
  const int64_t element_bytes = ByteCount(dtype, 1);
  std::vector<double> expected(problem_.line_length());
  for (uint32_t line = 0; line < problem_.line_count(); ++line) {
    reference::SoftmaxLine(problem_, line, expected);
    const SoftmaxIndex start = problem_.LineStart(line);
    double difference = 0;
    double magnitude = 0;
    for (int32_t i = 0; i < problem_.line_length(); ++i) {
      const SoftmaxIndex at = start.With(problem_.axis, i);
      const int64_t index = Offset(at, out_.strides);
      const double value = LoadFloat(dtype, data, index);
      const double error = std::max(std::abs(value - expected[i]) - underflow, 0.0);
      if (std::isnan(value) || error > element_tolerance * expected[i]) {
        return absl::StrCat("out", Text(at), " is ", value, " and not ", expected[i]);
      }
      difference += error * error;
      magnitude += expected[i] * expected[i];
      std::fill_n(data + index * element_bytes, element_bytes, kPoison);
    }
    if (std::sqrt(difference) > Tolerance(dtype) * std::sqrt(magnitude)) {
      return absl::StrCat("line ", line, " is off by ", std::sqrt(difference / magnitude));
    }
  }
  return IsPoison(out) ? "" : "memory between the elements of out was written";
}

std::string SoftmaxCase::Describe(const SoftmaxBackend& backend) const {
  std::string text =
      absl::StrCat(StrategyOf(backend, problem_), ": ", DTypeName(problem_.dtype), " ",
                   Text(problem_.shape), " along ", static_cast<int>(problem_.axis), ", x ",
                   Text(x_.strides), " from byte ", x_.origin, in_place_ ? ", in place " : ", out ",
                   Text(out_.strides), " from byte ", out_.origin, ", scale ", problem_.scale,
                   ", max_bias ", problem_.max_bias, sinks_.empty() ? "" : ", sinks");
  if (const Mask& mask = problem_.mask; mask.data != nullptr) {
    absl::StrAppend(&text, ", ", DTypeName(mask.dtype), " mask of ", mask.batches, " x ",
                    mask.heads, " ",
                    Text(SoftmaxStrides{mask.batch_stride, mask.head_stride, mask.row_stride,
                                        mask.column_stride}),
                    " from byte ", mask_.origin);
  }
  return text;
}

}  // namespace attnd::testing
