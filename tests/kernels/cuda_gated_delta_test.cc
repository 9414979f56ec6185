#include <memory>
#include <utility>
#include <vector>

#include "gtest/gtest.h"
#include "kernels/cuda/gated_delta.h"
#include "tests/kernels/backend.h"
#include "tests/kernels/cuda_memory.h"
#include "tests/kernels/delta_launch.h"

namespace attnd::testing {
namespace {

// In place of a segment length: the kernel's own choice, or one that differs within a batch.
constexpr int32_t kOwnChoice = -1;
constexpr int32_t kMixed = -2;

// The chunked kernel, made to cut sequences that it would find too short.
class Segmented final : public GatedDeltaKernel {
 public:
  Segmented(cuda::ChunkedGatedDelta kernel, int32_t segment_length)
      : kernel_(std::move(kernel)), segment_length_(segment_length) {}

  std::string_view name() const override { return kernel_.name(); }
  GatedDeltaTraits Traits(const GatedDeltaShape& shape,
                          std::span<const int32_t> lengths) const override {
    GatedDeltaTraits traits = kernel_.Traits(shape, lengths);
    if (segment_length_ == kOwnChoice) return traits;
    traits.segment_length = segment_length_ == kMixed ? lengths.front() % 4 * 64 : segment_length_;
    return traits;
  }

  absl::Status Run(const GatedDeltaBatch& batch, StreamHandle stream) const override {
    return kernel_.Run(batch, stream);
  }

 private:
  cuda::ChunkedGatedDelta kernel_;
  int32_t segment_length_;
};

// On a small GPU, each block takes many tiles.
template <int32_t SegmentLength, bool AsSm86 = false, bool Small = false>
absl::StatusOr<GatedDeltaBackend> OpenChunked() {
  absl::StatusOr<cuda::Gpu> gpu = cuda::SelectGpu(0);
  if (!gpu.ok()) return gpu.status();
  if (AsSm86) {
    gpu->capability = 86;
    gpu->shared_bytes = 99 << 10;
  }
  if (Small) gpu->multiprocessors = 3;
  const cuda::ChunkedGatedDelta kernel(*gpu);
  return GatedDeltaBackend{std::make_unique<CudaMemory>(),
                           std::make_unique<Segmented>(kernel, SegmentLength),
                           &cuda::ChunkedGatedDelta::Takes};
}

absl::StatusOr<GatedDeltaBackend> OpenShort() {
  absl::StatusOr<cuda::Gpu> gpu = cuda::SelectGpu(0);
  if (!gpu.ok()) return gpu.status();
  // So that most blocks have a successor to prefetch.
  gpu->multiprocessors = 3;
  return GatedDeltaBackend{std::make_unique<CudaMemory>(),
                           std::make_unique<cuda::ShortGatedDelta>(*gpu),
                           &cuda::ChunkedGatedDelta::Takes};
}

// With one multiprocessor, most batches are large launches, and most lone sequences small ones.
template <bool OneMultiprocessor>
absl::StatusOr<GatedDeltaBackend> OpenRecurrent() {
  absl::StatusOr<cuda::Gpu> gpu = cuda::SelectGpu(0);
  if (!gpu.ok()) return gpu.status();
  if (OneMultiprocessor) gpu->multiprocessors = 1;
  return GatedDeltaBackend{std::make_unique<CudaMemory>(),
                           std::make_unique<cuda::RecurrentGatedDelta>(*gpu)};
}

TEST(ChunkedGatedDelta, CutsSoThatBothHalvesOfTheWorkFillAnH100) {
  const cuda::ChunkedGatedDelta kernel({.capability = 90, .multiprocessors = 132});
  const auto segments = [&](int32_t heads, const std::vector<int32_t>& lengths) {
    const GatedDeltaShape shape = {DType::kBFloat16, heads / 2, heads / 2, heads, 128, 128};
    const int32_t segment_length = kernel.Traits(shape, lengths).segment_length;
    return GatedDeltaSequence{.length = lengths[0], .segment_length = segment_length}.segments();
  };
  EXPECT_EQ(segments(8, {32768}), 17);
  EXPECT_EQ(segments(32, {8192}), 5);
  EXPECT_EQ(segments(32, {8192, 8192, 8192}), 1);
  EXPECT_EQ(segments(8, {200}), 1);
}

INSTANTIATE_TEST_SUITE_P(Cuda, GatedDeltaKernelTest,
                         ::testing::Values(Opener{"Whole", &OpenChunked<0>},
                                           Opener{"Segments64", &OpenChunked<64>},
                                           Opener{"Segments128", &OpenChunked<128>},
                                           Opener{"Segments192", &OpenChunked<192>},
                                           Opener{"SegmentsMixed", &OpenChunked<kMixed>},
                                           Opener{"SegmentsChosen", &OpenChunked<kOwnChoice>},
                                           Opener{"Sm86Whole", &OpenChunked<0, true>},
                                           Opener{"Sm86Segments64", &OpenChunked<64, true>},
                                           Opener{"Sm86SegmentsMixed", &OpenChunked<kMixed, true>},
                                           Opener{"SmallGpu", &OpenChunked<kMixed, false, true>},
                                           Opener{"SmallSm86", &OpenChunked<kMixed, true, true>},
                                           Opener{"Recurrent", &OpenRecurrent<false>},
                                           Opener{"RecurrentLarge", &OpenRecurrent<true>}),
                         ::testing::PrintToStringParamName());

INSTANTIATE_TEST_SUITE_P(Cuda, ShortGatedDeltaTest,
                         ::testing::Values(Opener{"Short", &OpenShort},
                                           Opener{"Recurrent", &OpenRecurrent<false>},
                                           Opener{"RecurrentLarge", &OpenRecurrent<true>}),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace attnd::testing
