#ifndef ATTND_SERVER_STORE_PAGE_COPIER_H_
#define ATTND_SERVER_STORE_PAGE_COPIER_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "server/device/device.h"
#include "server/store/host_memory.h"
#include "server/store/placement.h"
#include "server/store/spill_file.h"

namespace attnd::store {

// Owns a pool's spill tiers, and copies bytes between all its tiers. What is consecutive on both
// sides goes in one transfer. Its calls block. Thread-safe.
class PageCopier {
 public:
  // Calls of up to `staging_bytes` allocate no memory after the first few.
  PageCopier(Device& device, int64_t host_bytes, std::string folder, int64_t staging_bytes);

  // Reads all before it writes any, so the two sides may overlap. Sets the checksums in `move.to`.
  absl::Status Execute(Move& move);
  // Calls `use` with the pages end to end, each padded to its size.
  absl::Status Read(std::span<const PageCopy> pages,
                    absl::FunctionRef<absl::Status(std::byte* staged)> use);
  // Pins that part of the host tier, which its first use would otherwise do.
  void PrepareHost(Extent extent) { host_.Prepare(extent).IgnoreError(); }

 private:
  // Consecutive bytes of a tier, and where they are in some host memory.
  struct Run {
    Tier tier;
    const PageSource* source;
    Extent extent;
    int64_t at;
  };

  static void AddRun(const Run& run, std::vector<Run>& runs);
  absl::Status CopyWithDevice(Device::Direction direction, std::span<const Run> runs,
                              std::byte* memory);
  absl::Status CopyDirectly(const Move& move);
  absl::Status Stage(std::span<const PageCopy> pages, std::byte* staging);
  absl::Status Unstage(std::byte* staged, Move& move);

  Device* device_;
  HostMemory host_;
  SpillFile file_;
  const int64_t staging_bytes_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<HostMemory>> idle_staging_;
};

}  // namespace attnd::store

#endif  // ATTND_SERVER_STORE_PAGE_COPIER_H_
