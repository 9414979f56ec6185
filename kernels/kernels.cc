#include "kernels/kernels.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "absl/status/status_macros.h"
#include "kernels/planner.h"

namespace attnd {

void KernelPlan::PointTablesAt(const std::byte* workspace) {
  for (const Pointer& pointer : pointers) {
    const std::byte* target = workspace + pointer.in_workspace;
    std::memcpy(&tables[pointer.in_tables], static_cast<const void*>(&target), sizeof(target));
  }
}

void KernelPlan::Append(KernelPlan next) {
  const int64_t start = RoundUp(workspace_bytes, kRowAlignment);
  workspace_bytes = start + next.workspace_bytes;
  seconds += next.seconds;
  if (owner == nullptr) return;
  tables.resize(start);
  tables.insert(tables.end(), next.tables.begin(), next.tables.end());
  for (const Pointer& pointer : next.pointers) {
    pointers.push_back({start + pointer.in_tables, start + pointer.in_workspace});
  }
  for (Launch& launch : next.launches) {
    launches.push_back(
        {[start, run = std::move(launch.run)](std::byte* workspace, StreamHandle stream) {
           return run(workspace + start, stream);
         },
         launch.follows_cut});
  }
}

absl::Status KernelPlan::Run(std::span<std::byte> workspace, StreamHandle stream) {
  if (owner == nullptr) return Refuse("a plan of the cost only cannot run");
  if (std::ssize(workspace) < workspace_bytes || !IsRowAligned(workspace.data())) {
    return Refuse("the workspace has ", workspace.size(), " bytes, but needs ", workspace_bytes,
                  ", aligned to ", kRowAlignment);
  }
  PointTablesAt(workspace.data());
  if (!tables.empty()) {
    ABSL_RETURN_IF_ERROR(owner->Upload(tables, workspace.data(), stream));
  }
  for (const Launch& launch : launches) ABSL_RETURN_IF_ERROR(launch.run(workspace.data(), stream));
  return absl::OkStatus();
}

absl::Status Kernels::Upload(std::span<const std::byte> from, std::byte* to,
                             StreamHandle /*stream*/) const {
  std::ranges::copy(from, to);
  return absl::OkStatus();
}

}  // namespace attnd
