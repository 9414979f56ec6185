#ifndef ATTND_KERNELS_CUDA_GATED_DELTA_H_
#define ATTND_KERNELS_CUDA_GATED_DELTA_H_

#include <span>
#include <utility>

#include "kernels/cuda/gpu.h"
#include "kernels/gated_delta_kernel.h"

namespace attnd::cuda {

// Chunks of 16 tokens on tensor cores. Its path is "chunked", or "context-parallel" when
// cutting a request's sequences into segments would fill more of the GPU. It runs any
// segment_length that is a multiple of 64.
class ChunkedGatedDelta final : public GatedDeltaKernel {
 public:
  explicit ChunkedGatedDelta(Gpu gpu) : gpu_(std::move(gpu)) {}

  // float16 and bfloat16.
  static bool Takes(const GatedDeltaShape& shape);

  std::string_view name() const override { return "chunked"; }
  GatedDeltaTraits Traits(const GatedDeltaShape& shape,
                          std::span<const int32_t> lengths) const override;
  absl::Status Run(const GatedDeltaBatch& batch, StreamHandle stream) const override;

 private:
  Gpu gpu_;
};

// The same chunks, for sequences of at most kMaxShortTokens, whose time goes to moving states.
// Its path is "chunked" too.
class ShortGatedDelta final : public GatedDeltaKernel {
 public:
  explicit ShortGatedDelta(const Gpu& gpu) : multiprocessors_(gpu.multiprocessors) {}

  std::string_view name() const override { return "short-chunked"; }
  GatedDeltaTraits Traits(const GatedDeltaShape& shape,
                          std::span<const int32_t> lengths) const override;
  absl::Status Run(const GatedDeltaBatch& batch, StreamHandle stream) const override;

 private:
  int multiprocessors_;
};

// One token at a time in float32, for every shape and GPU.
class RecurrentGatedDelta final : public GatedDeltaKernel {
 public:
  explicit RecurrentGatedDelta(const Gpu& gpu) : multiprocessors_(gpu.multiprocessors) {}

  std::string_view name() const override { return "recurrent"; }
  GatedDeltaTraits Traits(const GatedDeltaShape& shape,
                          std::span<const int32_t> lengths) const override;
  absl::Status Run(const GatedDeltaBatch& batch, StreamHandle stream) const override;

 private:
  int multiprocessors_;
};

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_GATED_DELTA_H_
