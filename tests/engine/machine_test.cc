#include "server/device/machine.h"

#include <filesystem>
#include <fstream>
#include <string>

#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"
#include "tests/support/temporary_folder.h"

namespace attnd {
namespace {

constexpr int64_t kGiB = int64_t{1} << 30;

// Stands in for /proc/self and the mounted hierarchies.
class Cgroups : public ::testing::Test {
 protected:
  void Write(const std::string& name, const std::string& text) const {
    std::filesystem::create_directories((folder_.path() / name).parent_path());
    std::ofstream(folder_.path() / name, std::ios::app) << text << '\n';
  }
  void Mount(const std::string& root, const std::string& point, const std::string& kind) const {
    Write("mountinfo", absl::StrCat("40 36 0:36 ", root, " ", folder_.path().string(), "/", point,
                                    " rw shared:4 - ", kind));
  }
  Machine Limited() const {
    return WithinCgroups({.memory_bytes = 64 * kGiB, .processors = 16}, folder_.path());
  }

 private:
  testing::TemporaryFolder folder_;
};

TEST_F(Cgroups, VersionTwoTakesTheTightestLimitOfAnyAncestor) {
  Write("cgroup", "0::/pod/server");
  Mount("/", "with\\040space", "cgroup2 cgroup2 rw");
  Write("with space/pod/memory.max", "2147483648");
  Write("with space/pod/cpu.max", "max 100000");
  Write("with space/pod/server/memory.max", "max");
  Write("with space/pod/server/memory.high", "4294967296");
  Write("with space/pod/server/cpu.max", "150000 100000");
  Write("with space/other/memory.max", "1048576");
  EXPECT_EQ(Limited().memory_bytes, 2 * kGiB);
  EXPECT_EQ(Limited().processors, 2);
}

TEST_F(Cgroups, VersionOneIsReadThroughAContainersOwnMounts) {
  Write("cgroup", "4:memory:/docker/a\n2:cpu,cpuacct:/docker/a\n3:cpuset:/docker/a\n0::/");
  Mount("/docker/a", "memory", "cgroup cgroup rw,memory");
  Mount("/docker/a", "cpu", "cgroup cgroup rw,cpu,cpuacct");
  Mount("/docker/b", "other", "cgroup cgroup rw,memory");
  Write("memory/memory.limit_in_bytes", "3221225472");
  Write("other/memory.limit_in_bytes", "1048576");
  Write("cpu/cpu.cfs_quota_us", "50000");
  Write("cpu/cpu.cfs_period_us", "100000");
  EXPECT_EQ(Limited().memory_bytes, 3 * kGiB);
  EXPECT_EQ(Limited().processors, 1);
}

TEST_F(Cgroups, NoLimitLeavesTheMachine) {
  EXPECT_EQ(Limited().memory_bytes, 64 * kGiB);
  Write("cgroup", "4:memory:/\n1:cpu:/");
  Mount("/", "memory", "cgroup cgroup rw,memory");
  Mount("/", "cpu", "cgroup cgroup rw,cpu");
  Write("memory/memory.limit_in_bytes", "9223372036854771712");
  Write("cpu/cpu.cfs_quota_us", "-1");
  Write("cpu/cpu.cfs_period_us", "100000");
  EXPECT_EQ(Limited().memory_bytes, 64 * kGiB);
  EXPECT_EQ(Limited().processors, 16);
}

}  // namespace
}  // namespace attnd
