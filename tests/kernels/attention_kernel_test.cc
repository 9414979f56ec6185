#include <array>
#include <span>
#include <vector>

#include "gtest/gtest.h"
#include "kernels/cpu/operations.h"
#include "tests/kernels/backend.h"
#include "tests/kernels/random_batch.h"

namespace attnd::testing {
namespace {

// Head counts and sizes that reach every tile shape and every amount of padding.
constexpr std::array<AttentionShape, 16> kShapes = {{
    {DType::kFloat16, 2, 2, 64, 64},
    {DType::kBFloat16, 6, 2, 40, 33},
    {DType::kBFloat16, 16, 1, 8, 8},
    {DType::kFloat16, 4, 1, 128, 128},
    {DType::kBFloat16, 2, 2, 72, 112},
    {DType::kBFloat16, 3, 1, 80, 96},
    {DType::kFloat16, 7, 1, 72, 80},
    {DType::kBFloat16, 2, 2, 160, 160},
    {DType::kFloat16, 2, 1, 256, 256},
    {DType::kBFloat16, 1, 1, 192, 128},
    {DType::kFloat16, 2, 1, 576, 512},
    {DType::kBFloat16, 4, 1, 264, 260},
    {DType::kFloat32, 4, 2, 64, 64},
    {DType::kFloat32, 3, 1, 1, 9},
    {DType::kFloat32, 2, 2, 130, 200},
    {DType::kFloat32, 1, 1, 70, 576},
}};

constexpr KvFormat Aliased(DType dtype) { return {dtype, dtype, true}; }

// Every kernel takes the first two.
constexpr std::array<AttentionShape, 8> kOtherFormats = {{
    {DType::kFloat16, 4, 2, 64, 64, Aliased(DType::kFloat16)},
    {DType::kBFloat16, 6, 2, 120, 35, Aliased(DType::kBFloat16)},
    {DType::kBFloat16, 4, 1, 576, 512, Aliased(DType::kBFloat16)},
    {DType::kFloat32, 2, 2, 20, 9, Aliased(DType::kFloat16)},
    {DType::kFloat32, 4, 2, 66, 9, {DType::kBFloat16}},
    {DType::kFloat16, 3, 1, 9, 68, {DType::kFloat32}},
    {DType::kFloat16, 2, 2, 64, 64, {DType::kFloat16, DType::kBFloat16}},
    {DType::kBFloat16, 2, 1, 40, 300, {DType::kFloat32, DType::kBFloat16}},
}};

// Sizes of one block and of several, in one group and in several.
constexpr std::array<AttentionShape, 12> kCodedShapes = {{
    {DType::kBFloat16, 8, 2, 128, 128, {DType::kCodes}},
    {DType::kFloat16, 4, 2, 64, 64, {DType::kCodes}},
    {DType::kFloat16, 3, 1, 72, 101, {DType::kCodes}},
    {DType::kBFloat16, 16, 1, 1, 33, {DType::kCodes}},
    {DType::kFloat16, 2, 1, 256, 136, {DType::kCodes}},
    {DType::kBFloat16, 2, 2, 96, 80, {DType::kBFloat16, DType::kCodes}},
    {DType::kFloat16, 7, 1, 192, 128, {DType::kFloat16, DType::kCodes}},
    {DType::kFloat16, 2, 2, 40, 40, {DType::kCodes, DType::kFloat16}},
    {DType::kFloat32, 4, 2, 66, 9, {DType::kCodes}},
    {DType::kFloat32, 2, 2, 20, 140, {DType::kFloat32, DType::kCodes}},
    {DType::kBFloat16, 4, 1, 576, 512, Aliased(DType::kCodes)},
    {DType::kFloat16, 4, 2, 200, 35, Aliased(DType::kCodes)},
}};

void ExpectTheReference(const AttentionBackend& backend, const AttentionShape& shape,
                        const RandomBatch& batch, const RandomBatch::Storage& storage) {
  const RandomBatch::Outputs outputs = batch.Run(backend, 0, batch.size(), storage);
  EXPECT_TRUE(batch.GapsAreUntouched(outputs));
  for (int index = 0; index < batch.size(); ++index) {
    const RandomBatch::Errors errors = batch.Check(outputs, index);
    ASSERT_LT(errors.out, Tolerance(shape.dtype)) << batch.Describe(index);
    ASSERT_LT(errors.lse, Tolerance(shape.dtype)) << batch.Describe(index);
  }
}

TEST_P(AttentionKernelTest, SequencesWithDifferentOptionsMatchTheReference) {
  uint32_t seed = 0;
  for (const AttentionShape& shape : kShapes) {
    ++seed;
    if (!backend().kernel->Takes(shape)) continue;
    ExpectTheReference(backend(), shape, RandomBatch(shape, 40, {420, 420}, seed),
                       {.paged_every = 2});
  }
}

TEST_P(AttentionKernelTest, OtherStoredFormatsMatchTheReference) {
  ASSERT_TRUE(backend().kernel->Takes(kOtherFormats[0]) &&
              backend().kernel->Takes(kOtherFormats[1]));
  uint32_t seed = 300;
  for (const AttentionShape& shape : kOtherFormats) {
    ++seed;
    if (!backend().kernel->Takes(shape)) continue;
    ExpectTheReference(backend(), shape, RandomBatch(shape, 16, {150, 400}, seed),
                       {.paged_every = 2, .split_keys = 128});
  }
}

TEST_P(AttentionKernelTest, CodesMatchTheReferenceOnTheirStoredValues) {
  uint32_t seed = 400;
  for (const AttentionShape& shape : kCodedShapes) {
    ++seed;
    if (!backend().kernel->Takes(Expanded(shape))) continue;
    ExpectTheReference(backend(), shape, RandomBatch(shape, 12, {70, 400}, seed),
                       {.split_keys = seed % 2 == 0 ? 128 : 0});
  }
}

void ExpectTheSameBitsInAnyRounds(const AttentionBackend& backend) {
  for (const KvFormat& format :
       {KvFormat{DType::kCodes}, {DType::kFloat16, DType::kCodes}, Aliased(DType::kCodes)}) {
    const AttentionShape shape = {DType::kFloat16, 10, 5, 72, 24, format};
    const RandomBatch batch(shape, 10, {30, 600}, 7);
    ExpectTheReference(backend, shape, batch, {.split_keys = 128, .max_expanded_bytes = 1});
    const RandomBatch::Outputs whole = batch.Run(backend, 0, batch.size(), {.split_keys = 128});
    for (const int64_t bytes : {1, 300'000, 1'000'000}) {
      const RandomBatch::Outputs in_rounds =
          batch.Run(backend, 0, batch.size(), {.split_keys = 128, .max_expanded_bytes = bytes});
      for (int index = 0; index < batch.size(); ++index) {
        EXPECT_TRUE(batch.BytesOf(in_rounds, index) == batch.BytesOf(whole, index))
            << batch.Describe(index);
      }
    }
  }
}

TEST_P(AttentionKernelTest, CodesGiveTheSameBitsInAnyWorkspace) {
  ExpectTheSameBitsInAnyRounds(backend());
}

// The CPU's kernel, made to need its codes decoded as most of a GPU's do.
template <bool kNeedsPlain = false>
class FloatsOnly final : public AttentionKernel {
 public:
  explicit FloatsOnly(cpu::ThreadPool& pool) : kernel_(pool) {}

  std::string_view name() const override { return "floats only"; }
  bool Takes(const AttentionShape& shape) const override { return !shape.format.has_codes(); }
  AttentionTraits Traits(const AttentionShape& shape) const override {
    AttentionTraits traits = kernel_.Traits(shape);
    traits.needs_plain = kNeedsPlain;
    return traits;
  }
  absl::Status Run(const AttentionBatch& batch, StreamHandle stream) const override {
    EXPECT_TRUE(Takes(batch.shape));
    for (const AttentionTile& tile : std::span(batch.tiles, batch.tile_count)) {
      EXPECT_TRUE(!kNeedsPlain || batch.sequences[tile.sequence].IsPlain());
    }
    return kernel_.Run(batch, stream);
  }
  absl::Status Expand(const Expansion& expansion, StreamHandle /*stream*/) const override {
    for (int32_t i = 0; i < expansion.page_count * expansion.heads; ++i) {
      for (int32_t half = 0; half < expansion.halves; ++half) {
        expansion.TileOf(i / expansion.heads, i % expansion.heads, half).RunOnHost();
      }
    }
    return absl::OkStatus();
  }

 private:
  cpu::Attention kernel_;
};

TEST(Expander, RoundsChangeNoBit) {
  ExpectTheSameBitsInAnyRounds(OpenCpu<AttentionBackend, FloatsOnly<>>().value());
}

TEST(Expander, ItsWorkspaceIsBoundedByTheLongestHead) {
  const AttentionBackend backend = OpenCpu<AttentionBackend, FloatsOnly<>>().value();
  const auto mebibytes_for = [&](int32_t keys, int32_t window) {
    const std::byte pool{};
    const int32_t page = 0;
    const InputView codes = {nullptr, 0, 8, 128, DType::kCodes};
    const AttentionSequence sequence = {.q_len = 600,
                                        .kv_len = keys,
                                        .q_offset = keys - 600,
                                        .window_left = window,
                                        .pages = &page};
    const AttentionProblem problem = {.q = {nullptr, 600, 8, 128, DType::kFloat16},
                                      .k = codes,
                                      .v = codes,
                                      .out = {nullptr, 600, 8, 128, DType::kFloat16},
                                      .pool = {&pool, 1},
                                      .sequences = {sequence, sequence}};
    return OnlyKernel(backend).Plan(problem, Planning::kCostOnly).value().workspace_bytes >> 20;
  };
  EXPECT_EQ(mebibytes_for(1 << 10, kUnbounded), 8);
  EXPECT_EQ(mebibytes_for(1 << 18, kUnbounded), 256);
  EXPECT_EQ(mebibytes_for(1 << 20, kUnbounded), 512);
  EXPECT_EQ(mebibytes_for(1 << 20, 424), 8);
}

TEST_P(AttentionKernelTest, ManyMoreTilesThanWorkersMatchTheReference) {
  for (const int32_t size : {16, 72, 136}) {
    const AttentionShape shape = {DType::kBFloat16, 6, 6, size, 16};
    if (!backend().kernel->Takes(shape)) continue;
    ExpectTheReference(backend(), shape, RandomBatch(shape, 150, {140, 140}, size),
                       {.paged_every = 3});
  }
}

TEST_P(AttentionKernelTest, FewQueriesOverSplitKeysMatchTheReference) {
  uint32_t seed = 200;
  for (const AttentionShape& shape : kShapes) {
    ++seed;
    if (!backend().kernel->Takes(shape)) continue;
    ExpectTheReference(backend(), shape, RandomBatch(shape, 24, {20, 700}, seed),
                       {.paged_every = 2, .split_keys = 128});
  }
}

TEST_P(AttentionKernelTest, ManySplitRowsOfSmallHeadsHaveTheBitsThatTheyHaveAlone) {
  const AttentionShape shape = {DType::kFloat16, 9, 3, 40, 40};
  const RandomBatch batch(shape, 40, {61, 700}, 9);
  ExpectTheReference(backend(), shape, batch, {.split_keys = 128});
  const RandomBatch::Outputs together = batch.Run(backend(), 0, batch.size(), {.split_keys = 128});
  for (int index = 0; index < 8; ++index) {
    const RandomBatch::Outputs alone = batch.Run(backend(), index, 1, {.split_keys = 128});
    EXPECT_TRUE(batch.BytesOf(alone, index) == batch.BytesOf(together, index))
        << batch.Describe(index);
  }
}

TEST_P(AttentionKernelTest, LongContextsMatchTheReferenceWithAnyGroupSize) {
  for (const int32_t group : {1, 7, 12, 40}) {
    const AttentionShape shape = {DType::kFloat16, group, 1, 32, 32};
    const RandomBatch batch(shape, 10, {5, 7000}, group);
    ExpectTheReference(backend(), shape, batch, {.paged_every = 2});
    ExpectTheReference(backend(), shape, batch, {.split_keys = 128});
  }
}

TEST_P(AttentionKernelTest, LatentStepsMatchTheReferenceWithAnyGroupSize) {
  for (const int32_t group : {16, 128}) {
    const AttentionShape shape = {DType::kBFloat16, group, 1, 576, 512, Aliased(DType::kBFloat16)};
    if (!backend().kernel->Takes(shape)) continue;
    const RandomBatch batch(shape, 12, {3, 300}, group);
    ExpectTheReference(backend(), shape, batch, {.paged_every = 1});
    ExpectTheReference(backend(), shape, batch, {.split_keys = 128});
  }
}

TEST_P(AttentionKernelTest, MasksOfThousandsOfKeysMatchTheReference) {
  for (const int32_t size : {16, 104, 200}) {
    const AttentionShape shape = {DType::kBFloat16, 2, size == 104 ? 1 : 2, size, 8};
    if (!backend().kernel->Takes(shape)) continue;
    ExpectTheReference(backend(), shape, RandomBatch(shape, 24, {200, 5000}, size),
                       {.paged_every = 3});
  }
}

void ExpectTheSameBitsAlone(const AttentionBackend& backend, int32_t split_keys, auto make_batch) {
  uint32_t seed = 100;
  for (const AttentionShape& shape : kShapes) {
    ++seed;
    if (!backend.kernel->Takes(shape)) continue;
    const RandomBatch batch = make_batch(shape, seed);
    const RandomBatch::Outputs together =
        batch.Run(backend, 0, batch.size(), {.split_keys = split_keys});
    for (int index = 0; index < batch.size(); ++index) {
      const RandomBatch::Outputs alone =
          batch.Run(backend, index, 1, {.paged_every = 1, .split_keys = split_keys});
      EXPECT_TRUE(batch.BytesOf(alone, index) == batch.BytesOf(together, index))
          << batch.Describe(index);
    }
  }
}

TEST_P(AttentionKernelTest, ASequenceHasTheSameBitsAloneInPagesAsInABatchInRows) {
  ExpectTheSameBitsAlone(backend(), 128, [](const AttentionShape& shape, uint32_t seed) {
    return RandomBatch(shape, 6, {300, 300}, seed);
  });
}

RandomBatch PlainBatch(const AttentionShape& shape, int sequences, int32_t keys, uint32_t seed) {
  return {shape, sequences, {40, keys}, seed, RandomBatch::Options::kPlain};
}

TEST_P(PlainAttentionKernelTest, SequencesMatchTheReferenceInEveryFormat) {
  uint32_t seed = 500;
  for (const auto shapes :
       {std::span<const AttentionShape>(kShapes), {kOtherFormats}, {kCodedShapes}}) {
    for (const AttentionShape& shape : shapes) {
      ++seed;
      if (!backend().kernel->Takes(shape.format.has_codes() ? Expanded(shape) : shape)) continue;
      // The reference does not round decoded keys, which shows in a head of a single element.
      if (shape.format.has_codes() && shape.key_size == 1) continue;
      // A launch's memory follows its longest sequence.
      for (const int32_t keys : {20, 140}) {
        ExpectTheReference(backend(), shape, PlainBatch(shape, 24, keys, seed), {.paged_every = 2});
      }
    }
  }
}

TEST_P(PlainAttentionKernelTest, ASequenceHasTheSameBitsAloneInPagesAsInABatchInRows) {
  ExpectTheSameBitsAlone(backend(), 0, [](const AttentionShape& shape, uint32_t seed) {
    return PlainBatch(shape, 8, 140, seed);
  });
}

INSTANTIATE_TEST_SUITE_P(Cpu, PlainAttentionKernelTest,
                         ::testing::Values(Opener{"FloatsOnly",
                                                  &OpenCpu<AttentionBackend, FloatsOnly<true>>}),
                         ::testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Cpu, AttentionKernelTest,
                         ::testing::Values(Opener{"Vectors",
                                                  &OpenCpu<AttentionBackend, cpu::Attention>}),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace attnd::testing
