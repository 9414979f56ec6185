// Lays a batch out in device memory. The same steps without memory give a job's cost.
#ifndef ATTND_SERVER_ENGINE_PLAN_BUILDER_H_
#define ATTND_SERVER_ENGINE_PLAN_BUILDER_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "kernels/kernels.h"
#include "server/device/arena.h"
#include "server/device/byte_source.h"
#include "server/device/strided_copy.h"

namespace attnd::engine {

// Less than this is packed sooner than a copy of its own is started.
inline constexpr int64_t kMinDirectBytes = 64 << 10;

struct Cost {
  // Device memory for a batch of this job alone. A multiple of kDeviceAlignment, as is the next.
  int64_t device_bytes = 0;
  // What it may take on top of that in company, for outputs that only the others want.
  int64_t batching_bytes = 0;
  // Of its inputs, those that would need no packing if they lay in pinned memory.
  int64_t direct_bytes = 0;
  // Estimated time in kernels.
  double seconds = 0;
  // As KernelPlan::family.
  std::string_view kernel_family;
};

// How one batch runs: one copy in, launches, and one copy out.
struct BatchPlan {
  using Kernel = absl::AnyInvocable<absl::Status(StreamHandle) const>;

  // How each job is computed, for its Stats.
  std::vector<std::string_view> kernels;

  std::span<std::byte> input;
  // Reads `sources`, of which the first are the jobs' payloads in order.
  StridedCopyList uploads;
  std::vector<ByteSource> sources;
  // What the other sources read.
  std::vector<std::shared_ptr<const void>> held;

  // The kernels of one launch are queued together. Between launches, a batch can stop. None if
  // there is nothing to compute.
  std::vector<std::vector<Kernel>> launches;

  std::span<std::byte> output;
  // Writes the jobs' replies, in order.
  StridedCopyList downloads;
};

// Fills a batch's memory from its start, describing each copy as it goes: the outputs, the inputs,
// and then the kernels' workspace. In that order, every address is known before a table needs it.
// A copy's `buffer` is its job's place in the batch, and its `offset` is set here. Each method
// that returns a pointer gives the device address of what it placed.
class PlanBuilder {
 public:
  // For a dry run, which only finds the cost. It keeps little, and its addresses are stand-ins.
  PlanBuilder() = default;
  // The payloads must outlive the plan.
  PlanBuilder(std::span<const absl::Cord* const> payloads, std::span<std::byte> memory);

  bool dry_run() const { return planning_ == Planning::kCostOnly; }
  Planning planning() const { return planning_; }

  // Where the next thing will go, which is otherwise straight after the last.
  std::byte* Align(int64_t alignment);
  // Memory that is not copied either way.
  std::byte* Reserve(int64_t bytes);

  std::byte* Download(StridedCopy copy);
  // Allows for an output that is placed only if another job of the batch wants it.
  void AllowForBatching(int64_t bytes) { cost_.batching_bytes += RoundUp(bytes, kDeviceAlignment); }

  // Ends the outputs, and aligns to kDeviceAlignment.
  void BeginInputs();
  std::byte* Upload(StridedCopy copy);

  // Aligned to kRowAlignment, or null if `size` is 0. A dry run does not read `table`, which
  // otherwise must outlive the plan.
  template <typename T>
  const T* UploadTable(const T* table, size_t size) {
    return reinterpret_cast<const T*>(
        UploadBytes(reinterpret_cast<const std::byte*>(table), size * sizeof(T)));
  }
  // Makes a table outlive the plan.
  template <typename T>
  const T* Keep(std::vector<T> table) {
    if (table.empty()) return nullptr;
    const auto kept = std::make_shared<std::vector<T>>(std::move(table));
    plan_.held.push_back(kept);
    return kept->data();
  }

  // Places the workspace, after all inputs, and adds the launches.
  void AddKernels(KernelPlan kernels);
  // Its two steps, for a plan whose workspace is only tables, and so may lie among the inputs.
  std::byte* AddWorkspace(KernelPlan& kernels);
  void AddLaunches(KernelPlan kernels, std::byte* workspace);
  // For a batch without AddKernels.
  void NameKernels(size_t jobs, std::string_view name) { plan_.kernels.assign(jobs, name); }

  Cost cost() const;
  // Fails if the memory was too small.
  absl::StatusOr<BatchPlan> Finish() &&;

 private:
  std::byte* UploadBytes(const std::byte* data, size_t size);
  bool fits() const { return !dry_run() && used_ <= std::ssize(memory_); }

  Planning planning_ = Planning::kCostOnly;
  std::span<std::byte> memory_;
  int64_t used_ = 0;
  int64_t inputs_start_ = 0;
  Cost cost_;
  BatchPlan plan_;
};

}  // namespace attnd::engine

#endif  // ATTND_SERVER_ENGINE_PLAN_BUILDER_H_
