#include "server/sizing.h"

#include <algorithm>
#include <cstdint>

#include "absl/log/absl_log.h"

namespace attnd {
namespace {

constexpr int64_t kMiB = int64_t{1} << 20;
// The program, its threads and the self-test.
constexpr int64_t kBaseBytes = 64 * kMiB;

}  // namespace

void FitToMachine(const Machine& machine, Flags& flags) {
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

  ABSL_LOG(INFO) << "this process may use " << machine.memory_bytes / kMiB << " MiB and "
                 << machine.processors << " processors; " << limits.in_flight_bytes / kMiB
                 << " MiB for requests and replies, " << limits.cache_host_bytes / kMiB
                 << " MiB for caches' records";
}

}  // namespace attnd
