// What every kernel of an operation must do is one suite, which each back end instantiates.
#ifndef ATTND_TESTS_KERNELS_BACKEND_H_
#define ATTND_TESTS_KERNELS_BACKEND_H_

#include <algorithm>
#include <functional>
#include <memory>
#include <ostream>
#include <thread>
#include <tuple>

#include "absl/status/statusor.h"
#include "gtest/gtest.h"
#include "kernels/cpu/thread_pool.h"
#include "kernels/kernels.h"
#include "kernels/reference/kernels.h"
#include "tests/kernels/memory.h"
#include "tests/support/gpu.h"

namespace attnd::testing {

// A kernel under test and the memory that it works in.
template <typename Kernel, typename Shape>
struct Backend {
  std::unique_ptr<Memory> memory;
  std::unique_ptr<const Kernel> kernel;
  std::function<bool(const Shape&)> takes = [](const Shape&) { return true; };
};

using AttentionBackend = Backend<AttentionKernel, AttentionShape>;
using SoftmaxBackend = Backend<SoftmaxKernel, SoftmaxProblem>;
using GatedDeltaBackend = Backend<GatedDeltaKernel, GatedDeltaShape>;
using StoreBackend = Backend<Kernels, PageLayout>;

template <typename Opened>
struct Opener {
  const char* name;
  absl::StatusOr<Opened> (*open)();

  friend std::ostream& operator<<(std::ostream& out, const Opener& opener) {
    return out << opener.name;
  }
};

template <typename Opened>
class KernelTest : public ::testing::TestWithParam<Opener<Opened>> {
 protected:
  void SetUp() override {
    absl::StatusOr<Opened> opened = this->GetParam().open();
    if (opened.ok()) {
      backend_ = *std::move(opened);
    } else {
      SkipForLackOfGpu(opened.status());
    }
  }

  const Opened& backend() const { return backend_; }

 private:
  Opened backend_;
};

using StoreKernelTest = KernelTest<StoreBackend>;
using AttentionKernelTest = KernelTest<AttentionBackend>;
// For kernels that take only plain sequences, too.
class PlainAttentionKernelTest : public AttentionKernelTest {};
using SoftmaxKernelTest = KernelTest<SoftmaxBackend>;
using GatedDeltaKernelTest = KernelTest<GatedDeltaBackend>;

// For the CPU kernels, and for making inputs and references, which take longer than any kernel.
inline cpu::ThreadPool& Threads() {
  static cpu::ThreadPool pool(std::max(3, static_cast<int>(std::thread::hardware_concurrency())));
  return pool;
}

// A device that has one kernel for an operation, so that Plan can choose no other.
class OnlyKernel final : public Kernels {
 public:
  template <typename Kernel>
  OnlyKernel(const Kernel& kernel, Memory& memory) : memory_(&memory) {
    std::get<const Kernel*>(kernels_) = &kernel;
  }
  template <typename Kernel, typename Shape>
  explicit OnlyKernel(const Backend<Kernel, Shape>& backend)
      : OnlyKernel(*backend.kernel, *backend.memory) {}

  // In a workspace that starts as NaN.
  absl::Status PlanAndRun(const auto& problems) const {
    absl::StatusOr<KernelPlan> plan = Plan(problems);
    if (!plan.ok()) return plan.status();
    const auto bytes = static_cast<size_t>(plan->workspace_bytes);
    return plan->Run({memory_->Poisoned(bytes), bytes});
  }

  const AttentionKernel& AttentionKernelFor(const AttentionShape& /*shape*/,
                                            const AttentionExtent& /*extent*/) const override {
    return *std::get<const AttentionKernel*>(kernels_);
  }
  const SoftmaxKernel& softmax_kernel() const override {
    return *std::get<const SoftmaxKernel*>(kernels_);
  }
  const GatedDeltaKernel& GatedDeltaKernelFor(const GatedDeltaShape& /*shape*/,
                                              std::span<const int32_t> /*lengths*/) const override {
    return *std::get<const GatedDeltaKernel*>(kernels_);
  }
  double StoreSecondsPerByte() const override { return 0; }
  absl::Status RunStore(std::span<const StoreTile> /*tiles*/,
                        StreamHandle /*stream*/) const override {
    return absl::UnimplementedError("this device has no store kernel");
  }
  absl::Status Upload(std::span<const std::byte> from, std::byte* to,
                      StreamHandle /*stream*/) const override {
    memory_->Overwrite(to, from);
    return absl::OkStatus();
  }

 private:
  std::tuple<const AttentionKernel*, const SoftmaxKernel*, const GatedDeltaKernel*> kernels_;
  Memory* memory_;
};

template <typename Opened, typename Kernel>
absl::StatusOr<Opened> OpenCpu() {
  return Opened{std::make_unique<HostMemory>(), std::make_unique<Kernel>(Threads())};
}

// The relative error, in the 2-norm, that attention and softmax promise.
inline double Tolerance(DType dtype) {
  if (dtype == DType::kFloat32) return 1e-5;
  return dtype == DType::kFloat16 ? 1e-3 : 5e-3;
}

}  // namespace attnd::testing

#endif  // ATTND_TESTS_KERNELS_BACKEND_H_
