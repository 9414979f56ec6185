// The fake device's kernels. They compute with the reference, but ask of a plan what a GPU's do:
// they fail on a misaligned tensor, choose by the request, and write all over their scratch memory.
#ifndef ATTND_SERVER_DEVICE_FAKE_KERNELS_H_
#define ATTND_SERVER_DEVICE_FAKE_KERNELS_H_

#include <cstddef>
#include <functional>
#include <memory>

#include "kernels/kernels.h"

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

// Attention is "reference". So is a softmax, or "scratch" for a line of over 1,000 elements. The
// gated delta rule is "decode" for single tokens, and otherwise another kernel: "prefill", or
// "segments" for a request with a sequence of over 256 tokens. Stores run last to first.
std::unique_ptr<const Kernels> MakeFakeKernels();

}  // namespace attnd

#endif  // ATTND_SERVER_DEVICE_FAKE_KERNELS_H_
