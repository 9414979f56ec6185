#include "server/sizing.h"

#include <linux/magic.h>
#include <sys/vfs.h>

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <string>
#include <system_error>

#include "absl/log/absl_log.h"
#include "absl/status/status_macros.h"
#include "server/contexts/s3/settings.h"
#include "server/store/spill_file.h"

namespace attnd {
namespace {

constexpr int64_t kMiB = int64_t{1} << 20;
// The program, its threads and the self-test.
constexpr int64_t kBaseBytes = 64 * kMiB;
constexpr int64_t kMaxSpillMemoryBytes = int64_t{64} << 30;
constexpr int64_t kMaxSpillDiskBytes = int64_t{64} << 30;

int64_t DefaultSpillDisk(const std::string& folder) {
  if (const absl::Status usable = store::SpillFile(folder).Open(); !usable.ok()) {
    ABSL_LOG(INFO) << "no page will spill to disk: " << usable.message();
    return 0;
  }
  struct statfs disk = {};
  if (statfs(folder.c_str(), &disk) != 0 || disk.f_type == TMPFS_MAGIC ||
      disk.f_type == RAMFS_MAGIC) {
    ABSL_LOG(INFO) << "no page will spill to disk: " << folder << " (--spill-folder) is not on one";
    return 0;
  }
  // Some file systems claim more than 63 bits can count.
  const double free = static_cast<double>(disk.f_bavail) * static_cast<double>(disk.f_bsize);
  return static_cast<int64_t>(std::min<double>(free / 4, kMaxSpillDiskBytes)) / kMiB * kMiB;
}

// Of the disk on which that folder lies or would be made. 0 if it does not say.
int64_t DiskBytes(const std::filesystem::path& folder) {
  std::error_code error;
  for (auto path = std::filesystem::absolute(folder, error);; path = path.parent_path()) {
    const std::filesystem::space_info space = std::filesystem::space(path, error);
    if (!error) return static_cast<int64_t>(std::min<uintmax_t>(space.capacity, INT64_MAX));
    if (!path.has_relative_path()) return 0;
  }
}

}  // namespace

absl::Status FitToMachine(const Machine& machine, Flags& flags) {
  // A quarter is left for gRPC's buffers, connections and what the allocator keeps.
  const int64_t budget = std::max(machine.memory_bytes - kBaseBytes, kBaseBytes) / 4 * 3;
  const bool shares_memory = !flags.server.shared_memory_socket.empty();
  const int64_t all_parts = shares_memory ? 14 : 12;
  const auto share = [&](int64_t parts, int64_t max_bytes) {
    return std::min(budget / all_parts * parts / kMiB * kMiB, max_bytes);
  };
  const auto fill = [&](int64_t& bytes, int64_t parts, int64_t max_bytes) {
    if (bytes == 0) bytes = share(parts, max_bytes);
  };

  Limits& limits = flags.server.limits;
  fill(limits.in_flight_bytes, 4, Limits().in_flight_bytes);
  fill(limits.cache_host_bytes, 1, Limits().cache_host_bytes);
  fill(flags.server.shared_memory_bytes, 2, ServerOptions().shared_memory_bytes);
  CpuDeviceOptions& cpu = flags.devices.cpu;
  cpu.memory_bytes = share(3, CpuDeviceOptions().memory_bytes);
  cpu.cache_bytes = share(4, CpuDeviceOptions().cache_bytes);
  // With a GPU it has both of the CPU's shares.
  limits.spill_memory_bytes = flags.spill_memory_bytes.value_or(share(7, kMaxSpillMemoryBytes));
  limits.cpu_spills_to_memory = flags.spill_memory_bytes.has_value();
  if (flags.spill_disk_bytes.value_or(0) > 0) {
    ABSL_RETURN_IF_ERROR(store::SpillFile(limits.spill_folder).Open());
  }
  limits.spill_disk_bytes =
      flags.spill_disk_bytes ? *flags.spill_disk_bytes : DefaultSpillDisk(limits.spill_folder);
  if (int64_t& saved = flags.server.saved_bytes_per_caller; saved == 0) {
    const std::string& data = flags.server.data;
    const int64_t disk = data.starts_with(contexts::s3::kScheme) ? 0 : DiskBytes(data);
    saved = disk > 0 ? disk / 2 : ServerOptions().saved_bytes_per_caller;
  }

  ABSL_LOG(INFO) << "this process may use " << machine.memory_bytes / kMiB << " MiB and "
                 << machine.processors << " processors; " << limits.in_flight_bytes / kMiB
                 << " MiB for requests and replies, " << limits.cache_host_bytes / kMiB
                 << " MiB for caches' records";
  ABSL_LOG(INFO) << "pages may spill to " << limits.spill_memory_bytes / kMiB << " MiB of memory"
                 << (limits.cpu_spills_to_memory ? "" : " if there is a GPU,") << " and to "
                 << limits.spill_disk_bytes / kMiB << " MiB of disk in " << limits.spill_folder;
  return absl::OkStatus();
}

}  // namespace attnd
