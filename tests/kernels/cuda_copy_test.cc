#include <cuda_runtime_api.h>

#include <algorithm>
#include <memory>
#include <random>
#include <span>
#include <vector>

#include "gtest/gtest.h"
#include "kernels/cuda/copy/launch.h"
#include "kernels/cuda/kernels.h"
#include "tests/kernels/cuda_memory.h"
#include "tests/support/gpu.h"

namespace attnd::testing {
namespace {

TEST(CudaMappedCopy, MovesExactlyItsBytesAtAnyAlignment) {
  if (const auto gpu = cuda::SelectGpu(0); !gpu.ok()) return SkipForLackOfGpu(gpu.status());
  constexpr size_t kRoom = 600'000;
  std::vector<std::byte> noise(kRoom);
  std::ranges::generate(noise, [random = std::minstd_rand()]() mutable {
    return static_cast<std::byte>(random() >> 8);
  });
  void* pinned = nullptr;
  ASSERT_EQ(cudaMallocHost(&pinned, kRoom), cudaSuccess);
  const DeviceBuffer host(static_cast<std::byte*>(pinned), &cudaFreeHost);
  const DeviceBuffer device = Allocate(kRoom);

  for (const bool in : {true, false}) {
    std::byte* from = (in ? host : device).get();
    std::byte* to = (in ? device : host).get();
    ASSERT_EQ(cudaMemcpy(from, noise.data(), kRoom, cudaMemcpyDefault), cudaSuccess);
    for (const size_t bytes : {0, 1, 15, 16, 33, 16'384, 550'007}) {
      for (const auto& [read, write] : {std::pair(0, 0), {3, 0}, {0, 13}, {7, 9}}) {
        std::vector<std::byte> expected(kRoom);
        ASSERT_EQ(cudaMemcpy(to, expected.data(), kRoom, cudaMemcpyDefault), cudaSuccess);
        ASSERT_EQ(cuda::LaunchMappedCopy(to + write, from + read, bytes, in, nullptr), cudaSuccess);
        ASSERT_EQ(cudaDeviceSynchronize(), cudaSuccess);
        std::vector<std::byte> found(kRoom);
        ASSERT_EQ(cudaMemcpy(found.data(), to, kRoom, cudaMemcpyDefault), cudaSuccess);
        std::ranges::copy(std::span(noise).subspan(read, bytes), expected.begin() + write);
        EXPECT_TRUE(found == expected) << bytes << " bytes from " << read << " to " << write;
      }
    }
  }
}

}  // namespace
}  // namespace attnd::testing
