#include <cuda_runtime_api.h>

#include <memory>
#include <vector>

#include "gtest/gtest.h"
#include "kernels/cuda/softmax.h"
#include "kernels/reference/softmax.h"
#include "tests/kernels/backend.h"
#include "tests/kernels/cuda_memory.h"
#include "tests/support/dice.h"

namespace attnd::testing {
namespace {

// An older card has no clusters and only the default limit of shared memory.
template <bool AsOlderCard>
absl::StatusOr<SoftmaxBackend> Open() {
  absl::StatusOr<cuda::Gpu> gpu = cuda::SelectGpu(0);
  if (!gpu.ok()) return gpu.status();
  if (AsOlderCard) {
    gpu->shared_bytes = 48 << 10;
    gpu->cluster_blocks = 1;
  }
  return SoftmaxBackend{std::make_unique<CudaMemory>(), std::make_unique<cuda::Softmax>(*gpu)};
}

constexpr Opener kThisCard{"ThisCard", &Open<false>};

INSTANTIATE_TEST_SUITE_P(Cuda, SoftmaxKernelTest,
                         ::testing::Values(kThisCard, Opener{"OlderCard", &Open<true>}),
                         ::testing::PrintToStringParamName());

class HugeSoftmaxTest : public SoftmaxKernelTest {};

TEST_P(HugeSoftmaxTest, RowsPastTwoToThe31ElementsAreAddressedRightly) {
  // One tensor serves as x and mask. It is zero but for its last row, which lies past 2^31.
  constexpr DType kDType = DType::kBFloat16;
  constexpr int64_t kFar = int64_t{1} << 31;
  constexpr int32_t kLongest = 1'500'001;
  constexpr int64_t kBytes = ByteCount(kDType, kFar + int64_t{4} * kLongest);
  const DeviceBuffer x = Allocate(kBytes);
  const DeviceBuffer out = Allocate(kBytes);
  Memory& memory = *backend().memory;
  Dice dice(1);
  struct Rows {
    int32_t length;
    int32_t step;
  };
  for (const auto [length, step] :
       {Rows{77, 1}, {1024, 1}, {20'001, 1}, {151'936, 1}, {kLongest, 1}, {1000, 2}}) {
    const int64_t pitch = int64_t{length} * step;
    const auto last = static_cast<int32_t>(CeilDiv(kFar, pitch));
    const int64_t start = ByteCount(kDType, last * pitch);
    std::vector<std::byte> row(ByteCount(kDType, pitch));
    for (int64_t i = 0; i < pitch; ++i) StoreFloat(kDType, row.data(), i, dice.Uniform());
    ASSERT_EQ(cudaMemset(x.get(), 0, kBytes), cudaSuccess);
    CopyToDevice(row, x.get() + start);

    for (const bool masked : {false, true}) {
      const auto over = [&](const void* data, int32_t rows) {
        const SoftmaxStrides strides = {.row = pitch, .column = step};
        return SoftmaxProblem{.dtype = kDType,
                              .shape = {1, 1, rows, length},
                              .x = data,
                              .x_strides = strides,
                              .out = out.get(),
                              .out_strides = strides,
                              .mask = {.data = masked ? data : nullptr,
                                       .dtype = kDType,
                                       .row_stride = pitch,
                                       .column_stride = step}};
      };
      const SoftmaxProblem problem = over(x.get(), last + 1);
      ASSERT_EQ(cudaMemset(out.get(), 0xff, kBytes), cudaSuccess);
      ASSERT_EQ(OnlyKernel(backend()).PlanAndRun(problem), absl::OkStatus());

      std::vector<double> expected(length);
      reference::SoftmaxLine(over(row.data(), 1), 0, expected);
      std::vector<std::byte> result(row.size());
      memory.Download(out.get() + start, result);
      for (int64_t i = 0; i < length; ++i) {
        ASSERT_NEAR(LoadFloat(kDType, result.data(), i * step), expected[i],
                    Tolerance(kDType) * expected[i])
            << "element " << i << " of " << length << ", masked " << masked;
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Cuda, HugeSoftmaxTest, ::testing::Values(kThisCard),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace attnd::testing
