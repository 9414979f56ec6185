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

// One token at a time in float32, for every shape and GPU.
class RecurrentGatedDelta final : public GatedDeltaKernel {
 public:
  // Either runs any length. kDecode, whose path is "recurrent", is built to move states at the
  // speed of memory; kGeneral, "general", to get through tokens.
  enum class Tuning : uint8_t { kDecode, kGeneral };

  RecurrentGatedDelta(const Gpu& gpu, Tuning tuning)
      : multiprocessors_(gpu.multiprocessors), tuning_(tuning) {}

  std::string_view name() const override {
    return tuning_ == Tuning::kDecode ? "recurrent" : "general";
  }
  GatedDeltaTraits Traits(const GatedDeltaShape& shape,
                          std::span<const int32_t> lengths) const override;
  absl::Status Run(const GatedDeltaBatch& batch, StreamHandle stream) const override;

 private:
  int multiprocessors_;
  Tuning tuning_;
};

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_GATED_DELTA_H_
