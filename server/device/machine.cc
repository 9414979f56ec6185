#include "server/device/machine.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "kernels/cpu/thread_pool.h"
#include "kernels/integer_math.h"

namespace attnd {
namespace {

namespace fs = std::filesystem;
using Fields = std::vector<std::string>;

std::vector<Fields> ReadTable(const fs::path& path, auto separator) {
  std::vector<Fields> rows;
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) rows.push_back(absl::StrSplit(line, separator));
  return rows;
}

// Version 1 mounts a hierarchy for each list of controllers, and version 2 one with none named.
bool IsMountOf(const Fields& mount, std::string_view controllers) {
  const auto type = std::ranges::find(mount, "-");
  if (type - mount.begin() < 6 || mount.end() - type < 4) return false;
  if (controllers.empty()) return type[1] == "cgroup2";
  return type[1] == "cgroup" &&
         absl::StrContains(absl::StrCat(type[3], ","), absl::StrCat(",", controllers, ","));
}

// The kernel writes spaces and backslashes in octal.
fs::path MountPath(std::string_view field) {
  std::string path;
  absl::CUnescape(field, &path);
  return path;
}

// A missing file, "max" and -1 all mean no limit.
void ApplyLimits(const fs::path& group, Machine& machine) {
  for (const char* name : {"memory.max", "memory.high", "memory.limit_in_bytes"}) {
    if (int64_t bytes = 0; std::ifstream(group / name) >> bytes && bytes > 0) {
      machine.memory_bytes = std::min(machine.memory_bytes, bytes);
    }
  }
  int64_t quota = 0;
  int64_t period = 0;
  if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return;
  machine.processors =
      static_cast<int>(std::min<int64_t>(machine.processors, CeilDiv(quota, period)));
}

}  // namespace

Machine ThisMachine() {
  return WithinCgroups({.memory_bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE),
                        .processors = cpu::UsableProcessors()},
                       "/proc/self");
}

Machine WithinCgroups(Machine machine, const fs::path& proc) {
  const std::vector<Fields> mounts = ReadTable(proc / "mountinfo", ' ');
  for (const Fields& group : ReadTable(proc / "cgroup", absl::MaxSplits(':', 2))) {
    for (const Fields& mount : mounts) {
      if (group.size() != 3 || !IsMountOf(mount, group[1])) continue;
      // A container's mount shows only its own part of the hierarchy.
      const fs::path below = fs::path(group[2]).lexically_relative(MountPath(mount[3]));
      if (below.empty() || *below.begin() == "..") continue;
      fs::path folder = MountPath(mount[4]);
      ApplyLimits(folder, machine);
      for (const fs::path& name : below) ApplyLimits(folder /= name, machine);
    }
  }
  return machine;
}

}  // namespace attnd
