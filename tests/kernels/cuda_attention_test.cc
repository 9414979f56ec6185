#include <cuda_runtime_api.h>

#include <memory>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "kernels/attention_splits.h"
#include "kernels/cuda/attention.h"
#include "kernels/cuda/kernels.h"
#include "kernels/pages.h"
#include "tests/kernels/backend.h"
#include "tests/kernels/cuda_memory.h"

namespace attnd::testing {
namespace {

using ::testing::Each;
using ::testing::Pair;
using ::testing::StartsWith;

// With few blocks, each takes many tiles, and only the last are cut into strips.
constexpr int kFewMultiprocessors = 7;
constexpr int kAll = 0;

template <cuda::AttentionKind kKind, int kMultiprocessors = kAll>
absl::StatusOr<AttentionBackend> Open() {
  absl::StatusOr<cuda::Gpu> gpu = cuda::SelectGpu(0);
  if (!gpu.ok()) return gpu.status();
  if (kMultiprocessors != kAll) gpu->multiprocessors = kMultiprocessors;
  AttentionBackend backend = {std::make_unique<CudaMemory>(), cuda::MakeAttention(kKind, *gpu)};
  if (!backend.kernel->Takes({DType::kFloat16, 1, 1, 64, 64})) {
    return absl::FailedPreconditionError("this kernel does not run on " + gpu->name);
  }
  return backend;
}

auto CudaBackends(auto... more) {
  using enum cuda::AttentionKind;
  return ::testing::Values(
      Opener{"Hopper", &Open<kHopper>}, Opener{"NarrowHopper", &Open<kHopper, kFewMultiprocessors>},
      Opener{"PairedHopper", &Open<kPairedHopper>},
      Opener{"NarrowPairedHopper", &Open<kPairedHopper, kFewMultiprocessors>},
      Opener{"UngroupedHopper", &Open<kUngroupedHopper>},
      Opener{"GroupedPairHopper", &Open<kGroupedPairHopper>},
      Opener{"ShortHopper", &Open<kShortHopper>}, Opener{"Ampere", &Open<kAmpere>},
      Opener{"Decode", &Open<kDecode>}, Opener{"General", &Open<kGeneral>}, more...);
}

auto FewKeys() { return Opener{"FewKeys", &Open<cuda::AttentionKind::kFewKeys>}; }

absl::StatusOr<StoreBackend> OpenCudaStore() {
  const absl::StatusOr<cuda::Gpu> gpu = cuda::SelectGpu(0);
  if (!gpu.ok()) return gpu.status();
  return StoreBackend{std::make_unique<CudaMemory>(), cuda::MakeKernels(*gpu)};
}

INSTANTIATE_TEST_SUITE_P(Cuda, StoreKernelTest, ::testing::Values(Opener{"Gpu", &OpenCudaStore}),
                         ::testing::PrintToStringParamName());

AttentionExtent ExtentOf(int sequences, int32_t queries, int32_t keys) {
  AttentionExtent extent;
  for (int i = 0; i < sequences; ++i) extent.Add({.q_len = queries, .kv_len = keys});
  return extent;
}

TEST(KernelChoice, AnH100GetsTheLargestTilesThatARequestFills) {
  const auto kernel_for = [](DType dtype, int sequences, int32_t queries, int32_t keys) {
    const auto kernels = cuda::MakeKernels({.capability = 90, .multiprocessors = 132});
    return kernels->AttentionKernelFor({dtype, 32, 8, 128, 128}, ExtentOf(sequences, queries, keys))
        .name();
  };
  EXPECT_EQ(kernel_for(DType::kBFloat16, 64, 1, 256), "decode");
  EXPECT_EQ(kernel_for(DType::kBFloat16, 1, 1, 32768), "decode");
  EXPECT_EQ(kernel_for(DType::kBFloat16, 64, 1, 32768), "hopper-short");
  EXPECT_EQ(kernel_for(DType::kBFloat16, 64, 16, 16), "few-keys");
  EXPECT_EQ(kernel_for(DType::kBFloat16, 64, 16, 128), "hopper-short");
  EXPECT_EQ(kernel_for(DType::kBFloat16, 64, 8, 8192), "hopper-short");
  EXPECT_EQ(kernel_for(DType::kBFloat16, 1, 32, 8192), "hopper-short");
  EXPECT_EQ(kernel_for(DType::kBFloat16, 1, 32, 65536), "hopper");
  EXPECT_EQ(kernel_for(DType::kBFloat16, 1, 8192, 8192), "hopper-pair");
  EXPECT_EQ(kernel_for(DType::kBFloat16, 0, 0, 0), "few-keys");
  EXPECT_EQ(kernel_for(DType::kFloat32, 1, 1, 8192), "decode");
  EXPECT_EQ(kernel_for(DType::kFloat32, 1, 8192, 8192), "ampere");
}

TEST(KernelChoice, OnlySmallRequestsOfPlainSequencesGoToTheKernelForFewKeys) {
  const auto kernels = cuda::MakeKernels({.capability = 90, .multiprocessors = 132});
  const auto kernel_for = [&](int sequences, const AttentionSequence& last) {
    AttentionExtent extent = ExtentOf(sequences - 1, last.q_len, 12);
    extent.Add(last);
    return kernels->AttentionKernelFor({DType::kFloat16, 32, 8, 128, 128}, extent).name();
  };
  static constexpr float kFloats[32] = {};
  EXPECT_EQ(kernel_for(2, {.q_len = 1, .kv_len = 128, .window_left = 9, .sinks = kFloats}),
            "few-keys");
  EXPECT_EQ(kernel_for(100, {.q_len = 4, .kv_len = 12}), "few-keys");
  EXPECT_THAT(kernel_for(100, {.q_len = 4096, .kv_len = 12}), StartsWith("hopper"));
  for (const AttentionSequence& last :
       {AttentionSequence{.q_len = 1, .kv_len = 129, .window_right = 0},
        {.q_len = 1, .kv_len = 12, .softcap = 30},
        {.q_len = 1, .kv_len = 12, .first_kept = 1},
        {.q_len = 1, .kv_len = 12, .alibi_slopes = kFloats},
        {.q_len = 1, .kv_len = 12, .mask = {.data = kFloats}}}) {
    EXPECT_EQ(kernel_for(2, last), "decode");
  }
}

TEST(KernelChoice, AnExtentThatWronglySaysPlainIsRefused) {
  const auto kernels = cuda::MakeKernels({.capability = 90, .multiprocessors = 132});
  const InputView in = {nullptr, 12, 1, 64, DType::kFloat16};
  const AttentionProblem problem = {.q = in,
                                    .k = in,
                                    .v = in,
                                    .out = {nullptr, 12, 1, 64, DType::kFloat16},
                                    .sequences = {{.q_len = 1, .kv_len = 12, .softcap = 30}},
                                    .extent = ExtentOf(1, 1, 12)};
  EXPECT_THAT(kernels->Plan(problem).status().message(), StartsWith("a sequence is not plain"));
}

TEST(KernelChoice, StepsOnShortAndLongContextsArePlannedTogether) {
  const auto kernels = cuda::MakeKernels({.capability = 90, .multiprocessors = 132});
  const auto problem = [](int32_t q_row, int32_t queries, int32_t keys) {
    const InputView in = {nullptr, 9000, 1, 64, DType::kFloat16};
    return AttentionProblem{.q = in,
                            .k = in,
                            .v = in,
                            .out = {nullptr, 9000, 1, 64, DType::kFloat16},
                            .sequences = {{.q_row = q_row, .q_len = queries, .kv_len = keys}}};
  };
  const std::vector steps = {problem(0, 1, 9000), problem(1, 1, 12), problem(2, 1, 200)};
  const KernelPlan plan = kernels->Plan(steps).value();
  EXPECT_THAT(plan.kernels, ::testing::ElementsAre("decode", "few-keys", "decode"));
  int64_t bytes_apart = 0;
  for (const AttentionProblem& step : steps) {
    const KernelPlan alone = kernels->Plan(step, Planning::kCostOnly).value();
    EXPECT_EQ(alone.family, plan.family);
    bytes_apart += alone.workspace_bytes;
  }
  EXPECT_LE(plan.workspace_bytes, bytes_apart);
  EXPECT_EQ(kernels->Plan(steps, Planning::kCostOnly)->workspace_bytes, plan.workspace_bytes);
  EXPECT_THAT(kernels->Plan(std::vector{steps[1], problem(2, 8000, 8000)}).status().message(),
              ::testing::HasSubstr("kernel family"));
}

int32_t SplitLength(const AttentionShape& shape, int sequences, int32_t queries, int32_t keys) {
  const auto kernels = cuda::MakeKernels({.capability = 90, .multiprocessors = 132});
  const AttentionExtent extent = ExtentOf(sequences, queries, keys);
  AttentionSequence sequence = {.q_len = queries, .kv_len = keys};
  Splitter(shape, kernels->AttentionKernelFor(shape, extent).Traits(shape), extent).Split(sequence);
  return sequence.split_keys == 0 ? keys : sequence.split_keys;
}

TEST(KernelChoice, HeadsThatShareCacheLinesGetShortSplits) {
  EXPECT_GE(SplitLength({DType::kBFloat16, 32, 8, 64, 64}, 4, 1, 180'000), 4096);
  EXPECT_LE(SplitLength({DType::kBFloat16, 32, 8, 40, 40}, 4, 1, 180'000), 1024);
}

TEST(KernelChoice, UnequalTilesOverTheSameKeysGetShortSplits) {
  EXPECT_LE(SplitLength({DType::kBFloat16, 48, 12, 160, 160}, 2, 67, 121'000), 4200);
}

TEST(KernelChoice, ALoneStepWithLargeHeadsIsSplitSooner) {
  EXPECT_EQ(SplitLength({DType::kBFloat16, 32, 8, 128, 128}, 1, 1, 256), 256);
  EXPECT_LT(SplitLength({DType::kBFloat16, 32, 8, 256, 256}, 1, 1, 256), 256);
}

TEST(KernelChoice, ADraftDoesNotPayMuchForSplitsThatForksCouldShare) {
  EXPECT_GE(SplitLength({DType::kBFloat16, 64, 16, 192, 192}, 1, 12, 70'858), 4096);
}

TEST(KernelChoice, AnOddGroupGetsTheTilesThatItsQueriesFill) {
  const auto kernels = cuda::MakeKernels({.capability = 90, .multiprocessors = 132});
  const auto kernel_for = [&](const AttentionExtent& extent) {
    return kernels->AttentionKernelFor({DType::kBFloat16, 24, 8, 256, 256}, extent).name();
  };
  EXPECT_EQ(kernel_for(ExtentOf(2, 63, 30'000)), "hopper-pair-grouped");
  EXPECT_EQ(kernel_for(ExtentOf(64, 128, 128)), "hopper-ungrouped");
  EXPECT_EQ(kernel_for(ExtentOf(64, 126, 126)), "hopper");
  EXPECT_EQ(kernel_for(ExtentOf(2, 8192, 8192)), "hopper-pair");
}

TEST(KernelChoice, RowsThatFillSeveralDecodeTilesGoThereOnlyIfThoseAreFewOrShort) {
  const auto kernels = cuda::MakeKernels({.capability = 90, .multiprocessors = 132});
  const auto kernel_for = [&](int32_t kv_heads, int32_t size, AttentionExtent extent) {
    extent.plain = false;
    return kernels->AttentionKernelFor({DType::kBFloat16, 64, kv_heads, size, size}, extent).name();
  };
  EXPECT_EQ(kernel_for(1, 128, ExtentOf(8, 1, 500)), "decode");
  EXPECT_EQ(kernel_for(1, 128, ExtentOf(32, 1, 8192)), "hopper-short");
  EXPECT_EQ(kernel_for(8, 160, ExtentOf(2, 16, 16)), "decode");
  EXPECT_EQ(kernel_for(8, 160, ExtentOf(2, 16, 400)), "hopper");
  EXPECT_EQ(kernel_for(8, 256, ExtentOf(100, 4, 16)), "decode");
  EXPECT_EQ(kernel_for(8, 256, ExtentOf(100, 16, 16)), "hopper");
  EXPECT_EQ(kernel_for(8, 192, ExtentOf(32, 3, 500)), "hopper");
}

TEST(KernelChoice, ASmallFloat32RequestHasFewParts) {
  EXPECT_THAT(SplitLength({DType::kFloat32, 1, 1, 64, 64}, 1, 120, 1100),
              ::testing::AllOf(::testing::Ge(1100 / 5), ::testing::Lt(1100)));
}

TEST(KernelChoice, OnlyTheGeneralKernelTakesAStoredDTypeOtherThanThatOfQ) {
  const auto kernel_for = [](int capability, int32_t queries, const KvFormat& format) {
    const auto kernels = cuda::MakeKernels({.capability = capability, .multiprocessors = 132});
    const AttentionShape shape = {DType::kFloat16, 8, 8, 128, 128, format};
    return kernels->AttentionKernelFor(shape, ExtentOf(1, queries, 1024)).name();
  };
  constexpr KvFormat kAliased = {DType::kFloat16, DType::kFloat16, true};
  EXPECT_EQ(kernel_for(90, 1, kAliased), "decode");
  EXPECT_EQ(kernel_for(90, 8192, kAliased), "hopper-pair");
  EXPECT_EQ(kernel_for(80, 4096, kAliased), "ampere");
  for (const KvFormat format :
       {KvFormat{DType::kBFloat16, DType::kFloat16}, KvFormat{DType::kFloat16, DType::kFloat32}}) {
    EXPECT_EQ(kernel_for(90, 1, format), "general");
    EXPECT_EQ(kernel_for(90, 4096, format), "general");
  }
}

TEST(KernelChoice, CodesGoToTheDecodeKernelUnlessTheyAreWorthDecodingFirst) {
  const auto kernel_for = [](DType dtype, int32_t queries) {
    const auto kernels = cuda::MakeKernels({.capability = 90, .multiprocessors = 132});
    const AttentionShape shape = {dtype, 32, 8, 128, 128, {DType::kCodes}};
    const AttentionKernel& kernel =
        kernels->AttentionKernelFor(shape, ExtentOf(64, queries, 32768));
    return std::pair(kernel.name(), kernel.Takes(shape));
  };
  EXPECT_THAT(kernel_for(DType::kBFloat16, 1), Pair("decode", true));
  EXPECT_THAT(kernel_for(DType::kFloat16, 32), Pair("decode", true));
  EXPECT_THAT(kernel_for(DType::kFloat16, 512), Pair(StartsWith("hopper"), false));
  EXPECT_THAT(kernel_for(DType::kFloat32, 1), Pair("decode", false));
}

INSTANTIATE_TEST_SUITE_P(Cuda, AttentionKernelTest, CudaBackends(),
                         ::testing::PrintToStringParamName());

INSTANTIATE_TEST_SUITE_P(Cuda, PlainAttentionKernelTest, ::testing::Values(FewKeys()),
                         ::testing::PrintToStringParamName());

class HugeTensorTest : public AttentionKernelTest {};

TEST_P(HugeTensorTest, RowsPastTwoToThe31ElementsAreAddressedRightly) {
  // One tensor serves as q, k, v and mask. It is NaN but for its last rows, where the sequence
  // lies.
  constexpr AttentionShape kShape = {DType::kBFloat16, 8, 8, 128, 128};
  constexpr int64_t kRowElements = int64_t{8} * 128;
  constexpr int32_t kFirst = (int64_t{1} << 31) / kRowElements + 5;
  constexpr int32_t kLength = 4;
  constexpr int64_t kStart = ByteCount(kShape.dtype, kFirst * kRowElements);
  std::vector<std::byte> rows(ByteCount(kShape.dtype, kLength * kRowElements));
  for (int64_t i = 0; i < kLength * kRowElements; ++i) {
    const int64_t row = i / kRowElements;
    StoreFloat(kShape.dtype, rows.data(), i, static_cast<float>(row));
  }
  const DeviceBuffer in = Allocate(kStart + rows.size());
  const DeviceBuffer out = Allocate(kStart + rows.size());
  ASSERT_EQ(cudaMemset(in.get(), 0xff, kStart), cudaSuccess);
  CopyToDevice(rows, in.get() + kStart);

  // With a scale of 0 and a mask of zeros, query i averages the values 0 to i.
  std::vector<AttentionSequence> sequences = {{.q_row = kFirst,
                                               .kv_row = kFirst,
                                               .q_len = kLength,
                                               .kv_len = kLength,
                                               .window_right = 0,
                                               .scale = 0,
                                               .mask_batch = 1,
                                               .mask = {.data = in.get(),
                                                        .dtype = kShape.dtype,
                                                        .batches = 2,
                                                        .batch_stride = kFirst * kRowElements,
                                                        .column_stride = 1}}};
  if (backend().kernel->Traits(kShape).needs_plain) sequences[0].mask = {};
  Memory& memory = *backend().memory;
  const InputView all = {in.get(), kFirst + kLength, 8, 128, kShape.dtype};
  const AttentionProblem problem = {.q = all,
                                    .k = all,
                                    .v = all,
                                    .out = {out.get(), all.rows, 8, 128, kShape.dtype},
                                    .sequences = Sequences(sequences)};
  ASSERT_EQ(OnlyKernel(backend()).PlanAndRun(problem), absl::OkStatus());

  memory.Download(out.get() + kStart, rows);
  for (int64_t query = 0; query < kLength; ++query) {
    std::vector<float> row(kRowElements);
    for (int64_t i = 0; i < kRowElements; ++i) {
      row[i] = LoadFloat(kShape.dtype, rows.data(), query * kRowElements + i);
    }
    EXPECT_THAT(row, Each(static_cast<float>(query) / 2));
  }
}

TEST_P(HugeTensorTest, PagesPastTwoToThe31ElementsAreWrittenAndReadRightly) {
  constexpr AttentionShape kShape = {DType::kBFloat16, 2, 2, 128, 128};
  constexpr int32_t kKeys = 5;
  constexpr int32_t kRowElements = 2 * 128;
  constexpr int64_t kStart = (int64_t{1} << 32) + 3 * kPoolUnit;
  const PageLayout layout = kShape.page();
  const int64_t pool_bytes = kStart + layout.bytes();
  const DeviceBuffer pool = Allocate(pool_bytes);
  ASSERT_EQ(cudaMemset(pool.get(), 0xff, pool_bytes), cudaSuccess);
  std::vector<std::byte> rows(ByteCount(kShape.dtype, int64_t{kKeys} * kRowElements));
  for (int32_t i = 0; i < kKeys * kRowElements; ++i) {
    const int32_t row = i / kRowElements;
    StoreFloat(kShape.dtype, rows.data(), i, static_cast<float>(row));
  }
  Memory& memory = *backend().memory;
  std::byte* tokens = memory.Upload(rows);
  const std::vector pages = {static_cast<int32_t>(kStart / kPoolUnit)};
  const auto kernels = cuda::MakeKernels(cuda::SelectGpu(0).value());
  KernelPlan append =
      kernels
          ->Plan(StoreProblem{
              .pool = {pool.get(), static_cast<size_t>(pool_bytes)},
              .appends = {{{layout, {0, kKeys}, pages, kShape.dtype, tokens, tokens}}}})
          .value();
  ASSERT_EQ(append.Run({memory.Poisoned(append.tables.size()), append.tables.size()}),
            absl::OkStatus());

  // With a scale of 0, the one query averages the values 0 to 4.
  const std::vector<AttentionSequence> sequences = {
      {.q_len = 1, .kv_len = kKeys, .scale = 0, .pages = memory.Upload(pages)}};
  const InputView paged = {nullptr, 0, 2, 128, kShape.dtype};
  const AttentionProblem problem = {.q = {tokens, 1, 2, 128, kShape.dtype},
                                    .k = paged,
                                    .v = paged,
                                    .out = {memory.Poisoned(rows.size()), 1, 2, 128, kShape.dtype},
                                    .pool = {pool.get(), static_cast<size_t>(pool_bytes)},
                                    .sequences = Sequences(sequences)};
  ASSERT_EQ(OnlyKernel(backend()).PlanAndRun(problem), absl::OkStatus());
  memory.Download(problem.out.data, rows);
  for (int32_t i = 0; i < kRowElements; ++i) ASSERT_EQ(LoadFloat(kShape.dtype, rows.data(), i), 2);
}

INSTANTIATE_TEST_SUITE_P(Cuda, HugeTensorTest, CudaBackends(FewKeys()),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace attnd::testing
