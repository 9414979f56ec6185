// The reference as kernels, which run on the calling thread and round to the output's dtype.
#ifndef ATTND_KERNELS_REFERENCE_KERNELS_H_
#define ATTND_KERNELS_REFERENCE_KERNELS_H_

#include "kernels/attention_kernel.h"
#include "kernels/gated_delta_kernel.h"
#include "kernels/softmax_kernel.h"

namespace attnd::reference {

class Attention : public AttentionKernel {
 public:
  std::string_view name() const override { return "reference"; }
  AttentionTraits Traits(const AttentionShape& shape) const override;
  absl::Status Run(const AttentionBatch& batch, StreamHandle stream) const override;
};

class Softmax final : public SoftmaxKernel {
 public:
  SoftmaxTraits Traits(const SoftmaxProblem& problem) const override;
  absl::Status Run(std::span<const SoftmaxProblem> problems, void* scratch,
                   StreamHandle stream) const override;
};

class GatedDelta final : public GatedDeltaKernel {
 public:
  std::string_view name() const override { return "reference"; }
  GatedDeltaTraits Traits(const GatedDeltaShape& shape,
                          std::span<const int32_t> lengths) const override;
  absl::Status Run(const GatedDeltaBatch& batch, StreamHandle stream) const override;
};

}  // namespace attnd::reference

#endif  // ATTND_KERNELS_REFERENCE_KERNELS_H_
