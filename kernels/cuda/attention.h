// The CUDA attention kernels. Each runs on the calling thread's current GPU.
#ifndef ATTND_KERNELS_CUDA_ATTENTION_H_
#define ATTND_KERNELS_CUDA_ATTENTION_H_

#include "kernels/attention_kernel.h"
#include "kernels/cuda/gpu.h"

namespace attnd::cuda {

// Tensor cores and the copy engine of sm_90.
class HopperAttention final : public AttentionKernel {
 public:
  explicit HopperAttention(const Gpu& gpu)
      : is_hopper_(gpu.capability == 90), multiprocessors_(gpu.multiprocessors) {}

  // float16 and bfloat16 with head sizes up to 256, on sm_90.
  bool Takes(const AttentionShape& shape) const;

  std::string_view name() const override { return "hopper"; }
  AttentionTraits Traits(const AttentionShape& shape) const override;
  absl::Status Run(const AttentionBatch& batch, StreamHandle stream) const override;

 private:
  bool is_hopper_;
  int multiprocessors_;
};

// Few queries and many keys, which it splits, on the tensor cores of any GPU.
class DecodeAttention final : public AttentionKernel {
 public:
  explicit DecodeAttention(const Gpu& gpu)
      : has_early_launch_(gpu.capability >= 90), multiprocessors_(gpu.multiprocessors) {}

  // float16 and bfloat16 with head sizes up to 256.
  static bool Takes(const AttentionShape& shape);
  // Whether it beats a kernel with larger tiles.
  static bool Suits(const AttentionShape& shape, const AttentionExtent& extent);

  std::string_view name() const override { return "decode"; }
  AttentionTraits Traits(const AttentionShape& shape) const override;
  absl::Status Run(const AttentionBatch& batch, StreamHandle stream) const override;

 private:
  bool has_early_launch_;
  int multiprocessors_;
};

// Float32 arithmetic for every shape and GPU.
class GeneralAttention final : public AttentionKernel {
 public:
  explicit GeneralAttention(const Gpu& gpu) : multiprocessors_(gpu.multiprocessors) {}

  std::string_view name() const override { return "general"; }
  AttentionTraits Traits(const AttentionShape& shape) const override;
  absl::Status Run(const AttentionBatch& batch, StreamHandle stream) const override;

 private:
  int multiprocessors_;
};

// All of them, for one GPU.
class AttentionKernels {
 public:
  explicit AttentionKernels(const Gpu& gpu) : hopper_(gpu), decode_(gpu), general_(gpu) {}

  // The fastest for one request.
  const AttentionKernel& For(const AttentionShape& shape, const AttentionExtent& extent) const {
    if (DecodeAttention::Takes(shape) && DecodeAttention::Suits(shape, extent)) return decode_;
    if (hopper_.Takes(shape)) return hopper_;
    return general_;
  }

 private:
  HopperAttention hopper_;
  DecodeAttention decode_;
  GeneralAttention general_;
};

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_ATTENTION_H_
