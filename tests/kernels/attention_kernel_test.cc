#include <array>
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
    if (!backend().kernel->Takes(shape)) continue;
    ExpectTheReference(backend(), shape, RandomBatch(shape, 12, {70, 400}, seed),
                       {.split_keys = seed % 2 == 0 ? 128 : 0});
  }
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

TEST_P(AttentionKernelTest, LongContextsMatchTheReferenceWithAnyGroupSize) {
  for (const int32_t group : {1, 7, 12, 40}) {
    const AttentionShape shape = {DType::kFloat16, group, 1, 32, 32};
    const RandomBatch batch(shape, 10, {5, 7000}, group);
    ExpectTheReference(backend(), shape, batch, {.paged_every = 2});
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

TEST_P(AttentionKernelTest, ASequenceHasTheSameBitsAloneInPagesAsInABatchInRows) {
  uint32_t seed = 100;
  for (const AttentionShape& shape : kShapes) {
    ++seed;
    if (!backend().kernel->Takes(shape)) continue;
    const RandomBatch batch(shape, 6, {300, 300}, seed);
    const RandomBatch::Outputs together =
        batch.Run(backend(), 0, batch.size(), {.split_keys = 128});
    for (int index = 0; index < batch.size(); ++index) {
      const RandomBatch::Outputs alone =
          batch.Run(backend(), index, 1, {.paged_every = 1, .split_keys = 128});
      EXPECT_TRUE(batch.BytesOf(alone, index) == batch.BytesOf(together, index))
          << batch.Describe(index);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Cpu, AttentionKernelTest,
                         ::testing::Values(Opener{"Vectors",
                                                  &OpenCpu<AttentionBackend, cpu::Attention>}),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace attnd::testing
