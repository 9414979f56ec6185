#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>
#include <ranges>
#include <vector>

#include "gtest/gtest.h"
#include "kernels/cpu/operations.h"
#include "tests/kernels/backend.h"
#include "tests/kernels/delta_launch.h"
#include "tests/kernels/delta_sequence.h"

namespace attnd::testing {
namespace {

using Shape = GatedDeltaShape;
using Sequences = std::vector<DeltaSequence>;

constexpr std::array<Shape, 6> kUsualShapes = {{
    {DType::kBFloat16, 1, 1, 2, 128, 128},
    {DType::kFloat16, 2, 2, 2, 64, 64},
    {DType::kFloat32, 2, 2, 2, 64, 64},
    {DType::kFloat32, 1, 2, 2, 32, 48, true},
    {DType::kBFloat16, 1, 1, 1, 96, 40, true},
    {DType::kFloat16, 1, 1, 1, 136, 72},
}};

// Each of q, k and v has the most heads somewhere, and sizes reach every amount of padding.
constexpr std::array<Shape, 22> kAllShapes = {{
    {DType::kBFloat16, 1, 1, 2, 128, 128},      {DType::kFloat16, 2, 2, 2, 128, 128},
    {DType::kFloat16, 2, 2, 4, 64, 64},         {DType::kBFloat16, 4, 2, 1, 64, 128},
    {DType::kFloat16, 1, 3, 1, 128, 64},        {DType::kBFloat16, 3, 3, 3, 60, 100},
    {DType::kFloat16, 6, 1, 2, 97, 35},         {DType::kBFloat16, 2, 4, 4, 7, 13},
    {DType::kBFloat16, 1, 1, 1, 256, 256},      {DType::kFloat16, 2, 2, 2, 128, 128, true},
    {DType::kBFloat16, 4, 1, 2, 33, 130, true}, {DType::kBFloat16, 1, 1, 1, 96, 256},
    {DType::kFloat16, 1, 1, 1, 177, 43},        {DType::kBFloat16, 1, 1, 2, 101, 30, true},
    {DType::kFloat16, 1, 2, 2, 64, 64, true},   {DType::kBFloat16, 1, 1, 1, 256, 96, true},
    {DType::kFloat16, 1, 1, 1, 131, 67, true},  {DType::kFloat32, 2, 2, 4, 64, 64},
    {DType::kFloat32, 4, 4, 4, 1, 9},           {DType::kFloat32, 4, 4, 2, 70, 1},
    {DType::kFloat32, 2, 1, 1, 129, 255},       {DType::kFloat32, 1, 2, 1, 250, 66, true},
}};

// With kUsualShapes, a shape for each size and kind of gate that the GPU's kernels are compiled
// for.
constexpr std::array<Shape, 2> kOtherKernelShapes = {
    {{DType::kFloat16, 1, 1, 1, 64, 24, true}, {DType::kBFloat16, 1, 1, 1, 144, 24, true}}};

// Relative, in the 2-norm; NaN if any value is.
template <typename Real>
double Error(std::span<const float> values, const std::vector<Real>& expected) {
  double difference = 0;
  double magnitude = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    difference += std::pow(values[i] - expected[i], 2);
    magnitude += std::pow(expected[i], 2);
  }
  return difference == 0 ? 0 : std::sqrt(difference / magnitude);
}

double DeltaTolerance(const Shape& shape) { return 2 * Tolerance(shape.dtype); }

bool SameBits(const std::vector<float>& a, const std::vector<float>& b) {
  return std::ranges::equal(std::as_bytes(std::span(a)), std::as_bytes(std::span(b)));
}

bool SameBits(const DeltaResult<float>& a, const DeltaResult<float>& b) {
  return SameBits(a.out, b.out) && SameBits(a.state, b.state);
}

Sequences MakeSequences(const Shape& shape, const std::vector<DeltaSpec>& specs) {
  Sequences sequences(specs.size());
  Threads().ParallelFor(std::ssize(specs),
                        [&](int64_t i) { sequences[i] = DeltaSequence(shape, specs[i], i); });
  return sequences;
}

Sequences DrawSequences(Dice& dice, const Shape& shape, int count, int32_t longest) {
  std::vector<DeltaSpec> specs(count);
  for (DeltaSpec& spec : specs) spec = DrawDeltaSpec(dice, longest);
  return MakeSequences(shape, specs);
}

DeltaResult<float> RunAlone(const GatedDeltaBackend& backend, const Shape& shape,
                            const DeltaSequence& sequence, int gap = 3) {
  return RunDelta(backend, shape, {&sequence, 1}, gap).front();
}

void ExpectTheReference(const GatedDeltaBackend& backend, const Shape& shape,
                        const Sequences& sequences) {
  const std::vector<DeltaResult<float>> results = RunDelta(backend, shape, sequences);
  const std::vector<DeltaResult<double>> expected = ReferenceDelta(shape, sequences);
  const int64_t row_size = int64_t{shape.out_heads()} * shape.value_size;
  for (size_t i = 0; i < sequences.size(); ++i) {
    SCOPED_TRACE(sequences[i].Describe(shape));
    const double out_error = Error(results[i].out, expected[i].out);
    const double state_error = Error(results[i].state, expected[i].state);
    ASSERT_TRUE(out_error < DeltaTolerance(shape) && state_error < DeltaTolerance(shape))
        << "sequence " << i << ": out is off by " << out_error << " and state by " << state_error;
    for (size_t token = 0; token < sequences[i].tokens.size(); ++token) {
      if (sequences[i].tokens[token].live) continue;
      const std::span row = std::span(results[i].out).subspan(token * row_size, row_size);
      ASSERT_EQ(std::ranges::count(row, 0.0F), row_size) << "hidden token " << token;
    }
  }
}

// Those of `shapes` that the kernel takes.
std::vector<Shape> Taken(const GatedDeltaBackend& backend, std::span<const Shape> shapes) {
  std::vector<Shape> taken;
  std::ranges::copy_if(shapes, std::back_inserter(taken), backend.takes);
  EXPECT_FALSE(taken.empty());
  return taken;
}

void ExpectTheReference(const GatedDeltaBackend& backend, const std::vector<DeltaSpec>& specs,
                        std::span<const Shape> shapes = kUsualShapes) {
  for (const Shape& shape : Taken(backend, shapes)) {
    ExpectTheReference(backend, shape, MakeSequences(shape, specs));
  }
}

GateSpec Always(float value) {
  return {[value](Dice&) { return value; }};
}

std::vector<DeltaSpec> SteepAndAbsentDecays(int32_t length) {
  std::vector<DeltaSpec> specs;
  for (const float g : {-20.0F, -INFINITY, 0.0F}) {
    specs.push_back({.length = length, .g = Always(g), .initial_state = true});
  }
  return specs;
}

std::vector<Shape> EveryKernelsShape(const GatedDeltaBackend& backend) {
  std::vector<Shape> shapes = Taken(backend, kUsualShapes);
  shapes.insert(shapes.end(), kOtherKernelShapes.begin(), kOtherKernelShapes.end());
  return shapes;
}

void ExpectPaddingToChangeNoBit(const GatedDeltaBackend& backend, const Shape& shape,
                                int32_t length) {
  for (const bool l2norm : {false, true}) {
    const DeltaSequence sequence(shape, {.length = length, .l2norm = l2norm}, 1);
    const DeltaResult<float> exact = RunAlone(backend, shape, sequence, 0);
    EXPECT_TRUE(std::ranges::all_of(exact.state, [](float x) { return std::isfinite(x); }));
    for (const int gap : {3, 80}) {
      EXPECT_TRUE(SameBits(RunAlone(backend, shape, sequence, gap), exact))
          << sequence.Describe(shape) << ", " << gap << " rows of NaN";
    }
  }
}

void ExpectTheStateWithoutHiddenTokens(const GatedDeltaBackend& backend, const Shape& shape,
                                       const std::vector<DeltaSpec>& specs) {
  Sequences sequences = MakeSequences(shape, specs);
  ExpectTheReference(backend, shape, sequences);
  const std::vector<DeltaResult<float>> results = RunDelta(backend, shape, sequences);
  for (DeltaSequence& sequence : sequences) {
    std::erase_if(sequence.tokens, [](const DeltaSequence::Token& token) { return !token.live; });
    sequence.masked = false;
  }
  const std::vector<DeltaResult<double>> without = ReferenceDelta(shape, sequences);
  for (size_t i = 0; i < specs.size(); ++i) {
    EXPECT_LT(Error(results[i].state, without[i].state), DeltaTolerance(shape))
        << sequences[i].Describe(shape);
  }
}

void ExpectHiddenTokensToChangeNoBit(const GatedDeltaBackend& backend, const Shape& shape,
                                     int32_t length) {
  DeltaSequence sequence(
      shape, {.length = length, .l2norm = true, .hides = [](int32_t t) { return t % 9 < 2; }}, 1);
  const DeltaResult<float> over_nan = RunAlone(backend, shape, sequence);
  for (DeltaSequence::Token& token : sequence.tokens) {
    if (token.live) continue;
    token = sequence.tokens[2];
    token.live = false;
  }
  EXPECT_TRUE(SameBits(RunAlone(backend, shape, sequence), over_nan)) << sequence.Describe(shape);
}

void ExpectTheSameBitsAlone(const GatedDeltaBackend& backend, const Shape& shape,
                            const Sequences& sequences) {
  const std::vector<DeltaResult<float>> together = RunDelta(backend, shape, sequences, 0);
  for (size_t i = 0; i < sequences.size(); ++i) {
    ASSERT_TRUE(SameBits(RunAlone(backend, shape, sequences[i]), together[i]))
        << sequences[i].Describe(shape);
  }
}

TEST_P(GatedDeltaKernelTest, LengthsAroundTheEndsOfChunksAndSegmentsMatchTheReference) {
  std::vector<DeltaSpec> specs;
  for (const int32_t length : {0, 1, 2, 63, 64, 65, 127, 128, 129, 191, 192, 193, 257, 384, 385}) {
    specs.push_back({.length = length, .initial_state = specs.size() % 2 == 0});
  }
  ExpectTheReference(backend(), specs);
}

TEST_P(GatedDeltaKernelTest, SequencesWithDifferentOptionsMatchTheReference) {
  Dice dice(1);
  for (const Shape& shape : Taken(backend(), kAllShapes)) {
    ExpectTheReference(backend(), shape, DrawSequences(dice, shape, 10, 450));
  }
}

TEST_P(GatedDeltaKernelTest, ManyMoreTilesThanWorkersMatchTheReference) {
  Dice dice(2);
  constexpr Shape kShape = {DType::kBFloat16, 4, 4, 8, 16, 24};
  ExpectTheReference(backend(), kShape, DrawSequences(dice, kShape, 90, 140));
}

TEST_P(GatedDeltaKernelTest, KeysOf60AndValuesOf100MatchTheReference) {
  for (const DType dtype : kFloatDTypes) {
    const Shape shape = {dtype, 2, 2, 2, 60, 100};
    if (!backend().takes(shape)) continue;
    ExpectTheReference(backend(), shape,
                       MakeSequences(shape, {{.length = 200, .initial_state = true}}));
  }
}

TEST_P(GatedDeltaKernelTest, SteepAndAbsentDecaysMatchTheReference) {
  ExpectTheReference(backend(), SteepAndAbsentDecays(300));
}

TEST_P(GatedDeltaKernelTest, AHugeDecayDoesNotSwampTheSmallOnesAfterIt) {
  std::vector<DeltaSpec> specs;
  for (const float huge : {-100.0F, -1e7F, -FLT_MAX, -INFINITY}) {
    const GateSpec g = {[huge](Dice& dice) { return dice.OneIn(40) ? huge : SlowDecay(dice); }};
    specs.push_back({.length = 300, .g = g, .initial_state = true});
  }
  ExpectTheReference(backend(), specs);
}

constexpr std::array<Shape, 3> kChannelShapes = {{{DType::kBFloat16, 1, 1, 1, 128, 32, true},
                                                  {DType::kFloat16, 1, 1, 2, 64, 32, true},
                                                  {DType::kBFloat16, 1, 1, 1, 160, 16, true}}};

TEST_P(GatedDeltaKernelTest, SteepDecayOnSomeChannelsAndNoneOnOthersMatchesTheReference) {
  for (const Shape& shape : kChannelShapes) {
    std::vector<DeltaSpec> specs;
    for (const float steep : {-20.0F, -INFINITY}) {
      // Gates are drawn in order, and 4 divides each key size.
      const GateSpec g = {
          [steep, drawn = 0](Dice&) mutable { return drawn++ % 4 < 2 ? steep : 0; }};
      specs.push_back({.length = 300, .l2norm = true, .g = g, .initial_state = true});
    }
    ExpectTheReference(backend(), shape, MakeSequences(shape, specs));
  }
}

TEST_P(GatedDeltaKernelTest, GentleAndSteepChannelsInOneChunkMatchTheReference) {
  // The GPU takes 16 channels one way if 16 tokens keep 2^-64 of each, as they do at g = -2.77.
  for (const Shape& shape : kChannelShapes) {
    const GateSpec by_channel = {[size = shape.key_size, drawn = 0](Dice&) mutable {
      constexpr std::array kGates = {-2.75F, -0.01F, -2.8F, -6.0F};
      return kGates[drawn++ % size / 16 % kGates.size()];
    }};
    // Here a few steep tokens take up the whole range, and their neighbours still count.
    const GateSpec by_token = {[](Dice& dice) { return dice.OneIn(24) ? -14 : SlowDecay(dice); }};
    ExpectTheReference(
        backend(), shape,
        MakeSequences(shape, {{.length = 100, .l2norm = true, .g = by_channel},
                              {.length = 200, .g = by_token, .initial_state = true}}));
  }
}

TEST_P(GatedDeltaKernelTest, ASteadySmallDecayDoesNotCompoundItsRounding) {
  // exp(g) lies midway between two floats, so its rounding would grow to 2e-4 by the end.
  const GateSpec g = Always(-50.5F * 0x1p-24F);
  constexpr std::array<Shape, 3> kShapes = {{{DType::kFloat32, 1, 1, 1, 16, 16},
                                             {DType::kFloat16, 1, 1, 2, 16, 16},
                                             {DType::kFloat16, 1, 1, 1, 16, 16, true}}};
  ExpectTheReference(backend(), {{.length = 8192, .delta = false, .g = g}}, kShapes);
}

TEST_P(GatedDeltaKernelTest, ALongSequenceMatchesTheReference) {
  const GateSpec g = {[](Dice& dice) { return -dice.Uniform() / 1000; }};
  const GateSpec beta = {[](Dice& dice) { return dice.Uniform() / 8; }};
  ExpectTheReference(backend(), {{.length = 4099, .g = g, .beta = beta, .initial_state = true}});
}

TEST_P(GatedDeltaKernelTest, OneKeyWrittenAgainAndAgainMatchesTheReference) {
  // Each token undoes the last, and powers of a chunk's triangular matrix grow enormous.
  for (const Shape& shape : Taken(backend(), kUsualShapes)) {
    const GateSpec faint = {[](Dice& dice) { return -dice.Uniform() / 1000; }};
    Sequences sequences = MakeSequences(shape, {{.length = 300, .beta = Always(1)},
                                                {.length = 300, .g = faint, .beta = {}},
                                                {.length = 300, .g = {}, .beta = {}},
                                                {.length = 300, .l2norm = true, .beta = {}}});
    for (DeltaSequence& sequence : sequences) {
      for (DeltaSequence::Token& token : sequence.tokens) token.k = sequence.tokens.front().k;
    }
    ExpectTheReference(backend(), shape, sequences);
  }
}

TEST_P(GatedDeltaKernelTest, NaNInTheRowsPastASequenceChangesNoBit) {
  for (const Shape& shape : EveryKernelsShape(backend())) {
    ExpectPaddingToChangeNoBit(backend(), shape, 517);
  }
}

TEST_P(GatedDeltaKernelTest, HiddenTokensLeaveTheStateOfTheSequenceWithoutThem) {
  const std::vector<DeltaSpec> specs = {
      {.length = 100, .hides = [](int32_t t) { return t < 7 || (50 <= t && t < 53); }},
      // Whole chunks and segments, at the start, in the middle and at the end.
      {.length = 450, .l2norm = true, .hides = [](int32_t t) { return t < 200; }},
      {.length = 450, .hides = [](int32_t t) { return 60 <= t && t < 390; }},
      {.length = 450, .initial_state = true, .hides = [](int32_t t) { return t >= 64; }},
      {.length = 200, .initial_state = true, .hides = [](int32_t) { return true; }}};
  for (const Shape& shape : EveryKernelsShape(backend())) {
    ExpectTheStateWithoutHiddenTokens(backend(), shape, specs);
  }
}

TEST_P(GatedDeltaKernelTest, WhatHiddenTokensHoldChangesNoBit) {
  for (const Shape& shape : EveryKernelsShape(backend())) {
    ExpectHiddenTokensToChangeNoBit(backend(), shape, 270);
  }
}

TEST_P(GatedDeltaKernelTest, AnEmptySequenceReturnsItsInitialStateExactly) {
  for (const Shape& shape : Taken(backend(), kUsualShapes)) {
    const DeltaSequence sequence(shape, {.initial_state = true}, 1);
    EXPECT_TRUE(RunAlone(backend(), shape, sequence, 0).state == sequence.initial_state)
        << sequence.Describe(shape);
  }
}

TEST_P(GatedDeltaKernelTest, AStatePassedOnContinuesTheSequence) {
  for (const Shape& shape : Taken(backend(), kUsualShapes)) {
    const DeltaSequence whole(shape, {.length = 1000}, 1);
    DeltaSequence start = whole;
    start.tokens.resize(333);
    DeltaResult<float> joined = RunAlone(backend(), shape, start);
    DeltaSequence rest = whole;
    rest.tokens.erase(rest.tokens.begin(), rest.tokens.begin() + 333);
    rest.initial_state = joined.state;
    const DeltaResult<float> end = RunAlone(backend(), shape, rest);
    joined.out.insert(joined.out.end(), end.out.begin(), end.out.end());

    const DeltaResult<float> at_once = RunAlone(backend(), shape, whole);
    EXPECT_LT(Error(joined.out, at_once.out), DeltaTolerance(shape)) << whole.Describe(shape);
    EXPECT_LT(Error(end.state, at_once.state), DeltaTolerance(shape)) << whole.Describe(shape);
  }
}

TEST_P(GatedDeltaKernelTest, ASequenceHasTheSameBitsAloneAsInABatch) {
  Dice dice(3);
  for (const Shape& shape : Taken(backend(), kAllShapes)) {
    ExpectTheSameBitsAlone(backend(), shape, DrawSequences(dice, shape, 5, 400));
  }
}

TEST_P(ShortGatedDeltaTest, SequencesWithDifferentOptionsMatchTheReferenceAndThemselvesAlone) {
  Dice dice(5);
  for (const Shape& shape : Taken(backend(), kAllShapes)) {
    std::vector<DeltaSpec> specs;
    for (const int32_t length : {0, 3, 8, 15, 16, 17, 32}) {
      specs.emplace_back(DrawDeltaSpec(dice, length)).length = length;
    }
    const Sequences sequences = MakeSequences(shape, specs);
    ExpectTheReference(backend(), shape, sequences);
    ExpectTheSameBitsAlone(backend(), shape, sequences);
  }
}

TEST_P(ShortGatedDeltaTest, SteepAndAbsentDecaysMatchTheReference) {
  ExpectTheReference(backend(), SteepAndAbsentDecays(30), EveryKernelsShape(backend()));
}

TEST_P(ShortGatedDeltaTest, PaddingAndHiddenTokensChangeNothing) {
  const std::vector<DeltaSpec> specs = {
      {.length = 30, .hides = [](int32_t t) { return t < 7 || (15 <= t && t < 18); }},
      {.length = 20, .initial_state = true, .hides = [](int32_t) { return true; }}};
  for (const Shape& shape : EveryKernelsShape(backend())) {
    for (const int32_t length : {5, 29}) ExpectPaddingToChangeNoBit(backend(), shape, length);
    ExpectTheStateWithoutHiddenTokens(backend(), shape, specs);
    ExpectHiddenTokensToChangeNoBit(backend(), shape, 30);
  }
}

constexpr Opener<GatedDeltaBackend> kCpu = {"Vectors",
                                            &OpenCpu<GatedDeltaBackend, cpu::GatedDelta>};
INSTANTIATE_TEST_SUITE_P(Cpu, GatedDeltaKernelTest, ::testing::Values(kCpu),
                         ::testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Cpu, ShortGatedDeltaTest, ::testing::Values(kCpu),
                         ::testing::PrintToStringParamName());

TEST(ReferenceGatedDelta, RunWritesWhatItsHeadsCompute) {
  Dice dice(4);
  constexpr Shape kShape = {DType::kFloat16, 4, 1, 2, 9, 5};
  ExpectTheReference({std::make_unique<HostMemory>(), std::make_unique<reference::GatedDelta>()},
                     kShape, DrawSequences(dice, kShape, 6, 70));
}

}  // namespace
}  // namespace attnd::testing
