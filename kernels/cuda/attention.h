// The CUDA attention kernels. Each runs on the calling thread's current GPU.
#ifndef ATTND_KERNELS_CUDA_ATTENTION_H_
#define ATTND_KERNELS_CUDA_ATTENTION_H_

#include <cstdint>

#include "kernels/attention_kernel.h"
#include "kernels/cuda/gpu.h"
#include "kernels/problem.h"

namespace attnd::cuda {

struct TileSizes;

// Many queries at a time on tensor cores, in float16 and bfloat16, at the sizes of tile_sizes.h.
class PrefillAttention final : public AttentionKernel {
 public:
  enum class Kind : uint8_t {
    // wgmma and TMA, on sm_90 alone.
    kHopper,
    // The same with small tiles, for head sizes up to 128.
    kShortHopper,
    // mma.sync and cp.async, from sm_80.
    kAmpere,
  };

  PrefillAttention(const Gpu& gpu, Kind kind)
      : kind_(kind), capability_(gpu.capability), multiprocessors_(gpu.multiprocessors) {}

  bool Takes(const AttentionShape& shape) const { return SizesFor(shape) != nullptr; }

  std::string_view name() const override;
  AttentionTraits Traits(const AttentionShape& shape) const override;
  absl::Status Run(const AttentionBatch& batch, StreamHandle stream) const override;

 private:
  const TileSizes* SizesFor(const AttentionShape& shape) const;

  Kind kind_;
  int capability_;
  int multiprocessors_;
};

// Few queries and many keys, which it splits, on the tensor cores of any GPU.
class DecodeAttention final : public AttentionKernel {
 public:
  explicit DecodeAttention(const Gpu& gpu)
      : has_dependent_launch_(gpu.capability >= 90), multiprocessors_(gpu.multiprocessors) {}

  // float16 and bfloat16 with head sizes up to 256.
  static bool Takes(const AttentionShape& shape);
  // Whether it beats a kernel with larger tiles.
  static bool Suits(const AttentionShape& shape, const AttentionExtent& extent);

  std::string_view name() const override { return "decode"; }
  AttentionTraits Traits(const AttentionShape& shape) const override;
  absl::Status Run(const AttentionBatch& batch, StreamHandle stream) const override;

 private:
  bool has_dependent_launch_;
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

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_ATTENTION_H_
