#include <cuda_runtime_api.h>

#include <memory>
#include <type_traits>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "kernels/cuda/attention.h"
#include "kernels/cuda/copy.h"
#include "kernels/pages.h"
#include "tests/kernels/backend.h"
#include "tests/kernels/cuda_memory.h"

namespace attnd::testing {
namespace {

using ::testing::Each;

// With few blocks, each takes many tiles, and only the last are cut into strips.
constexpr int kFewMultiprocessors = 7;
constexpr int kAll = 0;

template <typename Kernel, int kMultiprocessors = kAll, auto... kArguments>
absl::StatusOr<AttentionBackend> Open() {
  absl::StatusOr<cuda::Gpu> gpu = cuda::SelectGpu(0);
  if (!gpu.ok()) return gpu.status();
  if (kMultiprocessors != kAll) gpu->multiprocessors = kMultiprocessors;
  AttentionBackend backend = {std::make_unique<CudaMemory>(),
                              std::make_unique<Kernel>(*gpu, kArguments...)};
  if constexpr (std::is_same_v<Kernel, cuda::PrefillAttention>) {
    backend.takes =
        std::bind_front(&Kernel::Takes, static_cast<const Kernel*>(backend.kernel.get()));
  } else if constexpr (std::is_same_v<Kernel, cuda::DecodeAttention>) {
    backend.takes = &Kernel::Takes;
  }
  if (!backend.takes({DType::kFloat16, 1, 1, 64, 64})) {
    return absl::FailedPreconditionError("this kernel does not run on " + gpu->name);
  }
  return backend;
}

auto CudaBackends() {
  using enum cuda::PrefillAttention::Kind;
  return ::testing::Values(
      Opener{"Hopper", &Open<cuda::PrefillAttention, kAll, kHopper>},
      Opener{"NarrowHopper", &Open<cuda::PrefillAttention, kFewMultiprocessors, kHopper>},
      Opener{"ShortHopper", &Open<cuda::PrefillAttention, kAll, kShortHopper>},
      Opener{"Ampere", &Open<cuda::PrefillAttention, kAll, kAmpere>},
      Opener{"Decode", &Open<cuda::DecodeAttention>},
      Opener{"General", &Open<cuda::GeneralAttention>});
}

INSTANTIATE_TEST_SUITE_P(Cuda, AttentionKernelTest, CudaBackends(),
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
  const std::vector<AttentionSequence> sequences = {{.q_row = kFirst,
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
  const PageLayout layout = PageLayout::Of(kShape);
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
  std::vector<Copy> copies;
  for (const int64_t start : {layout.KeyStart(0), layout.ValueStart(0)}) {
    const int32_t bytes = layout.key_bytes;
    copies.push_back({.from = {tokens, bytes, 2 * bytes},
                      .to = {pool.get() + kStart + start, kPageTokens * bytes, bytes},
                      .heads = 2,
                      .rows = kKeys,
                      .bytes = bytes});
  }
  ASSERT_EQ(cuda::Copier().Run(memory.Upload(copies), 2, nullptr), absl::OkStatus());

  // With a scale of 0, the one query averages the values 0 to 4.
  const std::vector<AttentionSequence> sequences = {
      {.q_len = 1,
       .kv_len = kKeys,
       .scale = 0,
       .pages = memory.Upload(std::vector{static_cast<int32_t>(kStart / kPoolUnit)})}};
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

INSTANTIATE_TEST_SUITE_P(Cuda, HugeTensorTest, CudaBackends(), ::testing::PrintToStringParamName());

}  // namespace
}  // namespace attnd::testing
