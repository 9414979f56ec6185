#ifndef ATTND_TESTS_KERNELS_BACKEND_H_
#define ATTND_TESTS_KERNELS_BACKEND_H_

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "gtest/gtest.h"
#include "kernels/attention_kernel.h"
#include "tests/support/gpu.h"

namespace attnd::testing {

// A kernel under test and the memory that it works in.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual const AttentionKernel& kernel() const = 0;
  virtual bool Takes(const AttentionShape& /*shape*/) const { return true; }

  // A copy in an allocation of its own, so that sanitizers see any overrun. It lasts until Clear.
  virtual void* UploadBytes(std::span<const std::byte> bytes) = 0;
  // Waits for launches first.
  virtual void Download(const void* source, std::span<std::byte> bytes) = 0;
  virtual void Clear() = 0;

  // Null if there are no values.
  template <typename T>
  T* Upload(const std::vector<T>& values) {
    if (values.empty()) return nullptr;
    return static_cast<T*>(UploadBytes(std::as_bytes(std::span(values))));
  }
};

using BackendFactory = absl::StatusOr<std::unique_ptr<Backend>> (*)();

// What every attention kernel must do. Each back end instantiates it.
class AttentionKernelTest : public ::testing::TestWithParam<BackendFactory> {
 protected:
  void SetUp() override {
    absl::StatusOr<std::unique_ptr<Backend>> opened = GetParam()();
    if (opened.ok()) {
      backend_ = *std::move(opened);
    } else {
      SkipForLackOfGpu(opened.status());
    }
  }

  Backend& backend() { return *backend_; }

 private:
  std::unique_ptr<Backend> backend_;
};

}  // namespace attnd::testing

#endif  // ATTND_TESTS_KERNELS_BACKEND_H_
