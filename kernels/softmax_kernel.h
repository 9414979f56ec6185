#ifndef ATTND_KERNELS_SOFTMAX_KERNEL_H_
#define ATTND_KERNELS_SOFTMAX_KERNEL_H_

#include <cstdint>
#include <span>
#include <string_view>

#include "absl/status/status.h"
#include "kernels/softmax.h"
#include "kernels/stream_handle.h"

namespace attnd {

struct SoftmaxTraits {
  // How the problem will be computed, such as "registers". It is a literal.
  std::string_view strategy;
  // A multiple of 16.
  int64_t scratch_bytes = 0;
  // A cautious estimate.
  double seconds = 0;
};

// One implementation of softmax. The bits of a result depend on its own problem alone, in which
// only the last four bits of each address count. Problems are valid and not empty. Thread-safe.
class SoftmaxKernel {
 public:
  virtual ~SoftmaxKernel() = default;

  // Reads through none of the problem's pointers, so null may stand for any 16-byte aligned x
  // and out.
  virtual SoftmaxTraits Traits(const SoftmaxProblem& problem) const = 0;

  // `problems` is in host memory, and they may differ in every way; those that are alike enough
  // share a launch. `scratch` is device memory, 16-byte aligned, of their scratch_bytes in all.
  virtual absl::Status Run(std::span<const SoftmaxProblem> problems, void* scratch,
                           StreamHandle stream) const = 0;
};

}  // namespace attnd

#endif  // ATTND_KERNELS_SOFTMAX_KERNEL_H_
