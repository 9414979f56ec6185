#include "server/rpc/file_limit.h"

#include <sys/resource.h>

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <iterator>

#include "absl/log/absl_log.h"
#include "absl/strings/str_cat.h"
#include "server/rpc/guard/connection_table.h"

namespace attnd::rpc {
namespace {

// The metrics port's 24 sockets, up to 32 for the poller, listeners, and certificates being read.
constexpr int64_t kOtherFiles = 64;
constexpr int64_t kMinSockets = 16;

}  // namespace

absl::StatusOr<SocketLimits> FitFileLimit(SocketLimits wanted) {
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
  getrlimit(RLIMIT_NOFILE, &files);
  const auto limit = static_cast<int64_t>(std::min<rlim_t>(files.rlim_cur, INT32_MAX));

  // Each GPU's driver has dozens.
  std::error_code ignored;
  const int64_t open = std::distance(std::filesystem::directory_iterator("/proc/self/fd", ignored),
                                     std::filesystem::directory_iterator());
  const int64_t kept =
      open + kOtherFiles + wanted.store + int64_t{2} * ConnectionTable::kMaxExcessSockets;
  const int64_t spare = limit - kept;
  if (spare < kMinSockets) {
    return absl::FailedPreconditionError(absl::StrCat("the limit on open files (ulimit -Hn) is ",
                                                      limit, ", but must be at least ",
                                                      kept + kMinSockets));
  }
  SocketLimits fitted = {.health = std::min(wanted.health, static_cast<int>(spare / 16)),
                         .regions = std::min(wanted.regions, static_cast<int>(spare / 4)),
                         .store = wanted.store};
  fitted.connections =
      std::min(wanted.connections, static_cast<int>(spare) - fitted.health - fitted.regions);
  if (fitted.connections < wanted.connections) {
    ABSL_LOG(WARNING) << "the limit of " << limit << " open files (ulimit -Hn) leaves room for "
                      << fitted.connections << " connections, not " << wanted.connections
                      << " (--max-connections)";
  }
  return fitted;
}

}  // namespace attnd::rpc
