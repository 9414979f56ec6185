#include "server/engine/plan_builder.h"

#include <algorithm>
#include <functional>
#include <iterator>
#include <utility>

#include "absl/strings/str_cat.h"

namespace attnd::engine {

PlanBuilder::PlanBuilder(std::span<const absl::Cord* const> payloads, std::span<std::byte> memory)
    : planning_(Planning::kFull), memory_(memory) {
  // With a page table, and those of two kernels.
  plan_.sources.reserve(payloads.size() + 3);
  for (const absl::Cord* payload : payloads) plan_.sources.emplace_back(*payload);
}

std::byte* PlanBuilder::Align(int64_t alignment) {
  used_ = RoundUp(used_, alignment);
  return Reserve(0);
}

std::byte* PlanBuilder::Reserve(int64_t bytes) {
  // Not null, which would say that a tensor is absent.
  alignas(kDeviceAlignment) static std::byte stand_in;
  const int64_t start = std::exchange(used_, used_ + bytes);
  return fits() ? memory_.data() + start : &stand_in;
}

std::byte* PlanBuilder::Download(StridedCopy copy) {
  copy.offset = used_;
  std::byte* data = Reserve(copy.end() - copy.offset);
  if (fits()) {
    plan_.downloads.Add(copy);
    plan_.output = memory_.first(used_);
  }
  return data;
}

void PlanBuilder::BeginInputs() {
  Align(kDeviceAlignment);
  inputs_start_ = used_;
}

std::byte* PlanBuilder::Upload(StridedCopy copy) {
  copy.offset = used_ - inputs_start_;
  std::byte* data = Reserve(copy.end() - copy.offset);
  if (fits()) plan_.input = memory_.subspan(inputs_start_, copy.end());
  if (fits() || copy.end() - copy.offset >= kMinDirectBytes) plan_.uploads.Add(copy);
  return data;
}

std::byte* PlanBuilder::UploadBytes(const std::byte* data, size_t size) {
  if (size == 0) return nullptr;
  const auto buffer = static_cast<int32_t>(plan_.sources.size());
  if (!dry_run()) plan_.sources.emplace_back(std::span(data, size));
  Align(kRowAlignment);
  return Upload(StridedCopy::Contiguous(buffer, 0, static_cast<int64_t>(size)));
}

void PlanBuilder::AddKernels(KernelPlan kernels) {
  Align(kDeviceAlignment);
  std::byte* workspace = AddWorkspace(kernels);
  cost_.kernel_family = kernels.family;
  plan_.kernels = std::move(kernels.kernels);
  AddLaunches(std::move(kernels), workspace);
}

std::byte* PlanBuilder::AddWorkspace(KernelPlan& kernels) {
  std::byte* workspace = Align(kRowAlignment);
  const size_t table_bytes = kernels.tables.size();
  kernels.PointTablesAt(workspace);
  UploadBytes(Keep(std::move(kernels.tables)), table_bytes);
  Reserve(kernels.workspace_bytes - static_cast<int64_t>(table_bytes));
  return workspace;
}

void PlanBuilder::AddLaunches(KernelPlan kernels, std::byte* workspace) {
  cost_.seconds += kernels.seconds;
  for (KernelPlan::Launch& launch : kernels.launches) {
    if (launch.follows_cut || plan_.launches.empty()) plan_.launches.emplace_back();
    plan_.launches.back().emplace_back(std::bind_front(std::move(launch.run), workspace));
  }
}

Cost PlanBuilder::cost() const {
  Cost cost = cost_;
  cost.device_bytes = RoundUp(std::max<int64_t>(used_, 1), kDeviceAlignment);
  for (const StridedCopy& run : plan_.uploads.ContiguousRuns(kMinDirectBytes)) {
    cost.direct_bytes += run.pitch;
  }
  return cost;
}

absl::StatusOr<BatchPlan> PlanBuilder::Finish() && {
  if (fits()) return std::move(plan_);
  return absl::InternalError(
      absl::StrCat("a batch needs ", used_, " bytes of memory, but was given ", memory_.size()));
}

}  // namespace attnd::engine
