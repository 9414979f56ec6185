// The fake device's kernels. They compute with the reference, but ask of a plan what a GPU's do:
// they fail on a misaligned tensor, choose by the request, and write all over their scratch memory.
#ifndef ATTND_SERVER_DEVICE_FAKE_KERNELS_H_
#define ATTND_SERVER_DEVICE_FAKE_KERNELS_H_

#include <cstddef>
#include <functional>
#include <span>
#include <string_view>

#include "kernels/attention_kernel.h"
#include "kernels/copy_kernel.h"
#include "kernels/gated_delta_kernel.h"
#include "kernels/softmax_kernel.h"

namespace attnd {

// NaN in all three float types.
inline constexpr std::byte kPoison{0xff};

// What a StreamHandle points to on the fake device.
class FakeStream {
 public:
  virtual ~FakeStream() = default;

  // Calls `run` later, on another thread. `out` is the first element that it writes, or null
  // if that is no result.
  virtual void QueueKernel(std::function<absl::Status()> run, DType dtype, void* out) = 0;
};

class FakeAttention final : public AttentionKernel {
 public:
  std::string_view name() const override { return "reference"; }
  AttentionTraits Traits(const AttentionShape& shape) const override;
  absl::Status Run(const AttentionBatch& batch, StreamHandle stream) const override;
};

// Its strategy is "reference", or "scratch" for a line of over 1,000 elements.
class FakeSoftmax final : public SoftmaxKernel {
 public:
  SoftmaxTraits Traits(const SoftmaxProblem& problem) const override;
  absl::Status Run(std::span<const SoftmaxProblem> problems, void* scratch,
                   StreamHandle stream) const override;
};

// Its path is `path`, or "segments" for a request with a sequence of over 256 tokens.
class FakeGatedDelta final : public GatedDeltaKernel {
 public:
  explicit FakeGatedDelta(std::string_view path) : path_(path) {}

  GatedDeltaTraits Traits(const GatedDeltaShape& shape,
                          std::span<const int32_t> lengths) const override;
  absl::Status Run(const GatedDeltaBatch& batch, StreamHandle stream) const override;

 private:
  std::string_view path_;
};

// It copies last to first.
class FakeCopier final : public CopyKernel {
 public:
  double SecondsPerByte() const override { return 1e-9; }
  absl::Status Run(const Copy* copies, int32_t count, StreamHandle stream) const override;
};

}  // namespace attnd

#endif  // ATTND_SERVER_DEVICE_FAKE_KERNELS_H_
