#ifndef ATTND_TESTS_KERNELS_CUDA_MEMORY_H_
#define ATTND_TESTS_KERNELS_CUDA_MEMORY_H_

#include <cuda_runtime_api.h>

#include <memory>
#include <vector>

#include "gtest/gtest.h"
#include "tests/kernels/memory.h"

namespace attnd::testing {

using DeviceBuffer = std::unique_ptr<std::byte, decltype(&cudaFree)>;

inline DeviceBuffer Allocate(size_t bytes) {
  void* memory = nullptr;
  EXPECT_EQ(cudaMalloc(&memory, bytes), cudaSuccess);
  return {static_cast<std::byte*>(memory), &cudaFree};
}

inline void CopyToDevice(std::span<const std::byte> bytes, void* to) {
  EXPECT_EQ(cudaMemcpy(to, bytes.data(), bytes.size(), cudaMemcpyHostToDevice), cudaSuccess);
}

class CudaMemory final : public Memory {
 public:
  void* UploadBytes(std::span<const std::byte> bytes) override {
    void* copy = copies_.emplace_back(Allocate(bytes.size())).get();
    CopyToDevice(bytes, copy);
    return copy;
  }
  void Overwrite(void* target, std::span<const std::byte> bytes) override {
    CopyToDevice(bytes, target);
  }
  void Download(const void* source, std::span<std::byte> bytes) override {
    EXPECT_EQ(cudaMemcpy(bytes.data(), source, bytes.size(), cudaMemcpyDeviceToHost), cudaSuccess);
  }
  void Clear() override { copies_.clear(); }

 private:
  std::vector<DeviceBuffer> copies_;
};

}  // namespace attnd::testing

#endif  // ATTND_TESTS_KERNELS_CUDA_MEMORY_H_
