// The entry point of every operation: describe a problem, plan it on the host, and run the plan.
#ifndef ATTND_KERNELS_KERNELS_H_
#define ATTND_KERNELS_KERNELS_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/problem.h"
#include "kernels/store.h"
#include "kernels/stream_handle.h"

namespace attnd {

class AttentionKernel;
class GatedDeltaKernel;
class Kernels;
class SoftmaxKernel;

// How some problems will be computed. It keeps their addresses, and needs nothing else of them.
struct KernelPlan {
  struct Launch {
    std::function<absl::Status(std::byte* workspace, StreamHandle stream)> run;
    // Long work was cut here, so that a caller can let other work in or give up. Before any other
    // launch, the device should not wait for the host.
    bool follows_cut = false;
  };

  // Queues all the work. `workspace` is device memory of at least workspace_bytes, aligned to
  // kRowAlignment, which may hold anything. It and the plan are in use until that work ends.
  absl::Status Run(std::span<std::byte> workspace, StreamHandle stream = nullptr);

  // Run does this, copies `tables` to the start of the workspace, and runs `launches` in order. A
  // caller may take those steps itself, to join that copy to its own or to capture a CUDA graph.
  // While the tables are there, the launches can run again.
  void PointTablesAt(const std::byte* workspace);

  // Adds the work of another plan, but not its `kernels`. All of this plan's workspace then counts
  // as tables, so it should have little else.
  void Append(KernelPlan next);

  // For each problem, the name of its kernel, as a literal.
  std::vector<std::string_view> kernels;
  // Problems of one shape can be planned together if their own plans have the same.
  std::string_view family;
  int64_t workspace_bytes = 0;
  // A cautious estimate of the device's time.
  double seconds = 0;

  // Planning::kCostOnly leaves the rest empty.
  std::vector<Launch> launches;
  std::vector<std::byte> tables;
  // The pointers in `tables` that lead into the workspace.
  struct Pointer {
    int64_t in_tables;
    int64_t in_workspace;
  };
  std::vector<Pointer> pointers;
  const Kernels* owner = nullptr;
};

enum class Planning : bool {
  // The same kernels, bytes and seconds, but nothing to run. It lists no tiles, so it takes time
  // linear in the sequences, however long they are.
  kCostOnly,
  kFull,
};

// The kernels of one device, from cpu/kernels.h or cuda/kernels.h. They must outlive their plans.
// Thread-safe.
class Kernels {
 public:
  virtual ~Kernels() = default;

  // Problems that are planned together share launches, and each has the bits that it would have
  // alone. Softmaxes may differ in every way. The others must be different sequences of the same
  // tensors, and have the same family. Every error is an INVALID_ARGUMENT that names its cause.
  absl::StatusOr<KernelPlan> Plan(std::span<const AttentionProblem> problems,
                                  Planning planning = Planning::kFull) const;
  absl::StatusOr<KernelPlan> Plan(std::span<const SoftmaxProblem> problems,
                                  Planning planning = Planning::kFull) const;
  absl::StatusOr<KernelPlan> Plan(std::span<const GatedDeltaProblem> problems,
                                  Planning planning = Planning::kFull) const;
  // Its workspace holds only its tables.
  absl::StatusOr<KernelPlan> Plan(const StoreProblem& problem,
                                  Planning planning = Planning::kFull) const;

  template <typename Problem>
    requires requires(Problem problem) { problem.out; }
  absl::StatusOr<KernelPlan> Plan(const Problem& problem,
                                  Planning planning = Planning::kFull) const {
    return Plan(std::span(&problem, 1), planning);
  }

  // The rest is what a back end gives Plan and Run. To others, a kernel is only an identity.
  virtual const AttentionKernel& AttentionKernelFor(const AttentionShape& shape,
                                                    const AttentionExtent& extent) const = 0;
  virtual const SoftmaxKernel& softmax_kernel() const = 0;
  virtual const GatedDeltaKernel& GatedDeltaKernelFor(const GatedDeltaShape& shape,
                                                      std::span<const int32_t> lengths) const = 0;
  // The store kernel: a cautious estimate, and one launch. `tiles` are on the device.
  virtual double StoreSecondsPerByte() const = 0;
  virtual absl::Status RunStore(std::span<const StoreTile> tiles, StreamHandle stream) const = 0;
  // In the order of `stream`. By default, the device's memory is the host's.
  virtual absl::Status Upload(std::span<const std::byte> from, std::byte* to,
                              StreamHandle stream) const;
};

}  // namespace attnd

#endif  // ATTND_KERNELS_KERNELS_H_
