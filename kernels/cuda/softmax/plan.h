// Chooses how a softmax is spread over threads and blocks.
#ifndef ATTND_KERNELS_CUDA_SOFTMAX_PLAN_H_
#define ATTND_KERNELS_CUDA_SOFTMAX_PLAN_H_

#include <compare>
#include <cstdint>

#include "kernels/softmax.h"

namespace attnd::cuda {

struct Gpu;

// All but kStrided need the elements of a row to be adjacent.
enum class SoftmaxStrategy : uint8_t {
  // Short rows that are not aligned, many to a block, staged together in shared memory.
  kShortRows,
  // Rows in registers, several to a block if they are short.
  kRegisters,
  // A row in one block's shared memory.
  kShared,
  // A row in the shared memory of a cluster of blocks.
  kCluster,
  // A row over any number of blocks, which read it twice.
  kTwoPass,
  // Any strides and axis.
  kStrided,
};

// What problems must have in common to share a launch.
struct SoftmaxVariant {
  SoftmaxStrategy strategy = SoftmaxStrategy::kStrided;
  DType dtype = DType::kFloat32;
  // No mask or sinks, and x and out dense and aligned.
  bool plain = false;
  int32_t threads = 0;
  // For kRegisters, the vectors that a thread holds of one row; for kShortRows, a row's lanes.
  int32_t width = 0;
  int32_t cluster_blocks = 1;

  auto operator<=>(const SoftmaxVariant&) const = default;
};

struct SoftmaxPlan {
  SoftmaxVariant variant;
  // The caller's problem, with a softmax along its rows turned into one along its columns.
  SoftmaxProblem problem;
  // problem.line_count()
  uint32_t lines = 0;
  // Threads to a line within a block.
  int32_t lanes = 0;
  int32_t lines_per_block = 1;
  // Blocks to a line, and the vectors (for kStrided, elements) that each takes.
  int32_t slices = 1;
  int32_t slice_size = 0;
  int32_t shared_bytes = 0;
  // For kStrided, whether neighbouring threads take neighbouring lines.
  bool lines_adjacent = false;

  int64_t blocks() const { return CeilDiv<int64_t>(lines, lines_per_block) * slices; }
  // Whether blocks meet in device memory, between two launches.
  ATTND_HOST_DEVICE bool takes_two_launches() const {
    return slices > 1 && variant.strategy != SoftmaxStrategy::kCluster;
  }
};

// Rows move 16 bytes at a time.
inline constexpr int32_t kVectorBytes = 16;
ATTND_HOST_DEVICE constexpr int32_t VectorSize(DType dtype) {
  return kVectorBytes * 8 / BitsPerElement(dtype);
}

// The vectors that a thread loads before it uses the first.
inline constexpr int32_t kVectorsInFlight = 4;
inline constexpr int32_t kMaxRegisterThreads = 512;
constexpr int32_t MaxSliceThreads(bool plain) { return plain ? 1024 : 512; }
inline constexpr int32_t kShortRowThreads = 256;
inline constexpr int32_t kShortRowElementsPerThread = 16;
inline constexpr int32_t kStridedThreads = 256;
inline constexpr int32_t kMaxClusterBlocks = 16;
// What the kernels that keep a row in shared memory need besides.
inline constexpr int32_t kStaticSharedBytes = 1024;

// `problem` is valid and not empty.
SoftmaxPlan PlanSoftmax(const SoftmaxProblem& problem, const Gpu& gpu);

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_SOFTMAX_PLAN_H_
