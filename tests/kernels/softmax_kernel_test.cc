#include <cmath>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "kernels/cpu/operations.h"
#include "tests/kernels/backend.h"
#include "tests/kernels/softmax_case.h"
#include "tests/kernels/softmax_specs.h"

namespace attnd::testing {
namespace {

using Specs = std::vector<SoftmaxSpec>;

// Short and odd, short and aligned, and then lengths for each way of holding a longer row.
constexpr std::array kSomeLengths = {33, 64, 517, 10'000, 20'001, 70'000};

std::vector<SoftmaxCase> MakeCases(const Specs& specs) {
  std::vector<std::optional<SoftmaxCase>> made(specs.size());
  Threads().ParallelFor(std::ssize(specs), [&](int64_t i) { made[i].emplace(specs[i], i); });
  std::vector<SoftmaxCase> cases;
  cases.reserve(made.size());
  for (std::optional<SoftmaxCase>& each : made) cases.push_back(*std::move(each));
  return cases;
}

void ExpectTheReference(const SoftmaxBackend& backend, const Specs& specs) {
  constexpr int kMaxReports = 12;
  const std::vector<SoftmaxCase> cases = MakeCases(specs);
  std::vector<SoftmaxCase::Bytes> outs;
  outs.reserve(cases.size());
  for (const SoftmaxCase& each : cases) {
    outs.push_back(each.Run(backend));
    // A launch that crashed makes all later ones fail.
    ASSERT_FALSE(::testing::Test::HasFailure()) << "stopped at " << each.Describe(backend);
  }
  std::vector<std::string> faults(cases.size());
  Threads().ParallelFor(std::ssize(cases),
                        [&](int64_t i) { faults[i] = cases[i].Fault(std::move(outs[i])); });
  int failed = 0;
  for (size_t i = 0; i < cases.size(); ++i) {
    if (faults[i].empty() || ++failed > kMaxReports) continue;
    ADD_FAILURE() << faults[i] << " in " << cases[i].Describe(backend);
  }
  EXPECT_EQ(failed, 0) << "of " << cases.size();
}

std::vector<float> SoftmaxOfRow(const SoftmaxBackend& backend, std::vector<float> row) {
  Memory& memory = *backend.memory;
  const SoftmaxIndex shape = {1, 1, 1, static_cast<int32_t>(row.size())};
  float* x = memory.Upload(row);
  const SoftmaxStrides dense = DenseStrides(shape);
  const SoftmaxProblem problem = {
      .shape = shape, .x = x, .x_strides = dense, .out = x, .out_strides = dense};
  EXPECT_EQ(OnlyKernel(backend).PlanAndRun(problem), absl::OkStatus());
  memory.Download(x, std::as_writable_bytes(std::span(row)));
  return row;
}

// Dense rows of `length`, plain and with options.
void AddRows(Dice& dice, DType dtype, int32_t length, Specs& specs) {
  specs.push_back({.dtype = dtype, .shape = DrawShape(dice, length)});
  specs.push_back(WithOptions(dice, specs.back()));
}

// Adds the lengths on both sides of each change of strategy between `low` and `high`.
void Bisect(const SoftmaxBackend& backend, DType dtype, int32_t low, int32_t high,
            std::set<int32_t>& lengths) {
  const auto strategy = [&](int32_t length) {
    const SoftmaxIndex shape = {1, 1, 8, length};
    const SoftmaxStrides dense = DenseStrides(shape);
    return StrategyOf(backend,
                      {.dtype = dtype, .shape = shape, .x_strides = dense, .out_strides = dense});
  };
  if (strategy(low) == strategy(high)) return;
  if (high - low == 1) {
    lengths.insert({std::max(low - 1, 1), low, high, std::max(low / 8 * 8, 1), RoundUp(high, 8)});
    return;
  }
  Bisect(backend, dtype, low, (low + high) / 2, lengths);
  Bisect(backend, dtype, (low + high) / 2, high, lengths);
}

TEST_P(SoftmaxKernelTest, RowsFromOneElementToPastAnySharedMemoryMatchTheReference) {
  Dice dice(1);
  Specs specs;
  for (const int32_t length : {643'251, 60'000, 12'289, 1025, 781, 517, 77, 2, 1}) {
    for (const DType dtype : kFloatDTypes) AddRows(dice, dtype, length, specs);
  }
  ExpectTheReference(backend(), specs);
}

TEST_P(SoftmaxKernelTest, EveryShortLengthMatchesTheReference) {
  Dice dice(2);
  Specs specs;
  for (int32_t length = 1; length <= 140; ++length) {
    AddRows(dice, kFloatDTypes[length % 3], length, specs);
  }
  ExpectTheReference(backend(), specs);
}

TEST_P(SoftmaxKernelTest, LengthsAroundEachChangeOfStrategyMatchTheReference) {
  Dice dice(3);
  for (const DType dtype : kFloatDTypes) {
    std::set<int32_t> lengths;
    Bisect(backend(), dtype, 1, 1 << 21, lengths);
    ASSERT_FALSE(lengths.empty());
    Specs specs;
    for (const int32_t length : lengths) AddRows(dice, dtype, length, specs);
    ExpectTheReference(backend(), specs);
  }
}

TEST_P(SoftmaxKernelTest, RandomLengthsMatchTheReference) {
  Dice dice(4);
  Specs specs;
  for (int i = 0; i < 60; ++i) {
    const DType dtype = dice.FloatDType();
    AddRows(dice, dtype, DrawLength(dice, 300'000), specs);
  }
  ExpectTheReference(backend(), specs);
}

TEST_P(SoftmaxKernelTest, MasksOfEveryDtypeBroadcastByRemainder) {
  constexpr SoftmaxIndex kShape = {6, 4, 5, 33};
  std::vector<SoftmaxIndex> shapes = {{3, 2, 5, 33}, {2, 2, 1, 33}};
  for (int full = 0; full < 16; ++full) {
    SoftmaxIndex& shape = shapes.emplace_back(kShape);
    for (int axis = 0; axis < 4; ++axis) {
      if ((full >> axis & 1) == 0) shape = shape.With(kAxes[axis], 1);
    }
  }
  Dice dice(5);
  Specs specs;
  for (const SoftmaxIndex& shape : shapes) {
    for (const DType dtype : {DType::kBool, DType::kFloat32, DType::kFloat16, DType::kBFloat16}) {
      specs.push_back(WithOptions(dice, {.dtype = dice.FloatDType(), .shape = kShape}));
      specs.back().mask = {.dtype = dtype, .shape = shape};
    }
  }
  ExpectTheReference(backend(), specs);
}

TEST_P(SoftmaxKernelTest, MasksOfTheLowestFloatMatchTheReference) {
  Specs specs;
  for (const int32_t length : kSomeLengths) {
    for (const DType dtype : {DType::kFloat32, DType::kBFloat16}) {
      const SoftmaxIndex shape = {1, 1, 12, length};
      specs.push_back({.dtype = kFloatDTypes[specs.size() % 3],
                       .shape = shape,
                       .mask = {{.dtype = dtype, .shape = shape, .hiding = Hiding::kLowestFloat}}});
    }
  }
  ExpectTheReference(backend(), specs);
}

TEST_P(SoftmaxKernelTest, SlicedAndMisalignedRowsMatchTheReference) {
  Dice dice(6);
  Specs specs(160);
  for (SoftmaxSpec& spec : specs) spec = DrawSpec(dice, 150'000, SoftmaxAxis::kColumn, DrawSlice);
  ExpectTheReference(backend(), specs);
}

TEST_P(SoftmaxKernelTest, AnyStridesAlongAnyAxisMatchTheReference) {
  Dice dice(7);
  Specs specs;
  for (const SoftmaxAxis axis : kAxes) {
    for (int i = 0; i < 50; ++i) specs.push_back(DrawSpec(dice, 30'000, axis, DrawAnyLayout));
    specs.push_back(DrawSpec(dice, 8, axis, DrawAnyLayout));
    specs.back().shape = DrawShape(dice, 270'001, axis);
    specs.back() = WithOptions(dice, specs.back());
  }
  specs.push_back(WithOptions(dice, {.shape = {1, 2, 4200, 70}, .axis = SoftmaxAxis::kRow}));
  ExpectTheReference(backend(), specs);
}

TEST_P(SoftmaxKernelTest, TensorsWithNoElementsAreLeftAlone) {
  Specs specs;
  for (const SoftmaxAxis axis : kAxes) {
    specs.push_back({.shape = SoftmaxIndex{2, 3, 4, 5}.With(axis, 0)});
  }
  ExpectTheReference(backend(), specs);
}

TEST_P(SoftmaxKernelTest, ARowOfMinusInfinityGivesZeros) {
  for (const int32_t length : {1, 77, 1024, 12'289, 60'000, 643'251}) {
    const std::vector<float> out = SoftmaxOfRow(backend(), std::vector(length, -INFINITY));
    EXPECT_EQ(std::ranges::count(out, 0.0F), length);
  }
}

TEST_P(SoftmaxKernelTest, ARowOfTwoToThe24KeepsFloat32Accuracy) {
  // Equal terms round the same way each time, which is the worst case for a long sum.
  constexpr int32_t kLength = 1 << 24;
  constexpr float kOther = -0.1F;
  std::vector<float> row(kLength, kOther);
  for (int32_t i = 0; i < kLength; i += 1024) row[i] = 0;
  row = SoftmaxOfRow(backend(), row);
  const double weight = std::exp(double{kOther});
  const double sum = kLength * (1 + 1023 * weight) / 1024;
  double worst = 0;
  for (int32_t i = 0; i < kLength; ++i) {
    const double error = std::abs(row[i] * sum / (i % 1024 == 0 ? 1 : weight) - 1);
    if (std::isnan(error) || error > worst) worst = error;
  }
  EXPECT_LT(worst, Tolerance(DType::kFloat32));
}

TEST_P(SoftmaxKernelTest, NaNUnderAMaskChangesNoBit) {
  Dice dice(8);
  for (const int32_t length : kSomeLengths) {
    for (const SoftmaxAxis axis : {SoftmaxAxis::kColumn, SoftmaxAxis::kRow}) {
      SoftmaxSpec spec = WithOptions(
          dice, {.dtype = dice.FloatDType(), .shape = DrawShape(dice, length, axis), .axis = axis});
      spec.mask->shape = spec.shape;
      const SoftmaxCase over_nan(spec, length);
      spec.mask->hiding = Hiding::kOverZeros;
      EXPECT_TRUE(over_nan.Run(backend()) == SoftmaxCase(spec, length).Run(backend()))
          << over_nan.Describe(backend());
    }
  }
}

TEST_P(SoftmaxKernelTest, AProblemHasTheSameBitsAloneAsAmongOthers) {
  Dice dice(9);
  Specs specs;
  for (int i = 0; i < 50; ++i) {
    specs.push_back(DrawSpec(dice, 100'000, SoftmaxAxis::kColumn, DrawSlice));
    if (i % 3 == 0) specs.push_back(DrawSpec(dice, 9000, kAxes[i % 4], DrawAnyLayout));
    // Many that are alike, as small requests are, and several that need scratch memory.
    specs.push_back(WithOptions(dice, {.shape = {1, 2, dice.Between(1, 30), 77}}));
    specs.push_back({.dtype = DType::kBFloat16, .shape = {1, 1, dice.Between(0, 30), 256}});
    if (i % 20 == 0) specs.push_back({.shape = {1, 1, 1, 500'000 + 9001 * i}});
  }
  const std::vector<SoftmaxCase> cases = MakeCases(specs);
  const std::vector<SoftmaxCase::Bytes> together = SoftmaxCase::Run(backend(), cases);
  for (size_t i = 0; i < cases.size(); ++i) {
    ASSERT_TRUE(cases[i].Run(backend()) == together[i]) << cases[i].Describe(backend());
  }
}

TEST_P(SoftmaxKernelTest, SinksAlongTheHeadAxisAreRefused) {
  const float sink = 0;
  const SoftmaxProblem problem = {
      .axis = SoftmaxAxis::kHead, .shape = {1, 1, 1, 1}, .sinks = &sink};
  const absl::Status status = OnlyKernel(backend()).PlanAndRun(problem);
  EXPECT_EQ(status.code(), absl::StatusCode::kInvalidArgument);
  EXPECT_THAT(status.message(), ::testing::HasSubstr("head axis"));
}

INSTANTIATE_TEST_SUITE_P(Cpu, SoftmaxKernelTest,
                         ::testing::Values(Opener{"Vectors",
                                                  &OpenCpu<SoftmaxBackend, cpu::Softmax>}),
                         ::testing::PrintToStringParamName());

TEST(CpuSoftmax, NoBitDependsOnTheNumberOfThreads) {
  cpu::ThreadPool one(1);
  const SoftmaxBackend alone = {std::make_unique<HostMemory>(),
                                std::make_unique<cpu::Softmax>(one)};
  const SoftmaxBackend shared = *OpenCpu<SoftmaxBackend, cpu::Softmax>();
  const std::vector<SoftmaxCase> cases =
      MakeCases({{.shape = {1, 1, 1, 1'000'003}},
                 {.shape = {1, 1, 300, 517}},
                 {.shape = {1, 1, 20'000, 17}, .axis = SoftmaxAxis::kRow}});
  EXPECT_TRUE(SoftmaxCase::Run(alone, cases) == SoftmaxCase::Run(shared, cases));
}

TEST(CpuSoftmax, LongLinesThatOverlapOnOneThreadMatchTheReference) {
  cpu::ThreadPool one(1);
  Dice dice(11);
  Specs specs;
  for (const DType dtype : kFloatDTypes) {
    specs.push_back({.dtype = dtype, .shape = {1, 3, 5, 33'001}});
    specs.push_back(WithOptions(dice, specs.back()));
    specs.back().out.reset();
  }
  ExpectTheReference({std::make_unique<HostMemory>(), std::make_unique<cpu::Softmax>(one)}, specs);
}

TEST(CpuSoftmax, UnmaskedLinesOfTwoPassesHeedScaleAndStrides) {
  constexpr SoftmaxIndex kShape = {1, 1, 1, 270'001};
  ExpectTheReference(*OpenCpu<SoftmaxBackend, cpu::Softmax>(),
                     {{.shape = kShape, .scale = 0.3F},
                      {.shape = kShape, .x = {.step = 2}},
                      {.shape = kShape, .out = Layout{.step = -1}},
                      {.shape = kShape, .sinks = true, .out = std::nullopt}});
}

TEST(ReferenceSoftmax, RunWritesWhatItsLinesCompute) {
  Dice dice(10);
  Specs specs;
  for (int i = 0; i < 8; ++i) specs.push_back(DrawSpec(dice, 100, kAxes[i % 4], DrawAnyLayout));
  ExpectTheReference({std::make_unique<HostMemory>(), std::make_unique<reference::Softmax>()},
                     specs);
}

}  // namespace
}  // namespace attnd::testing
