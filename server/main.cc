#include <iostream>
#include <optional>
#include <string>
#include <string_view>
#include <thread>

#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "server/allocator.h"
#include "server/flags.h"
#include "server/rpc/health.h"
#include "server/rpc/serve.h"
#include "server/sizing.h"

namespace {

void PrintAddresses(const attnd::Server& server) {
  const auto print = [](std::string_view what, const std::string& address) {
    if (!address.empty()) std::cout << what << " on " << address << '\n' << std::flush;
  };
  print("health", server.health_address());
  print("metrics", server.metrics_address());
  print("listening", server.address());
}

}  // namespace

int main(int argc, char** argv) {
  attnd::Flags flags;
  if (const std::optional<int> status = attnd::ParseFlags(argc, argv, flags)) return *status;
  absl::InitializeLog();
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kInfo);

  if (flags.check_health) {
    const absl::Status health = attnd::CheckHealth(*flags.check_health);
    std::cout << (health.ok() ? "SERVING" : health.message()) << '\n';
    return health.ok() ? 0 : 1;
  }
  if (const absl::Status fits = attnd::FitToMachine(attnd::ThisMachine(), flags); !fits.ok()) {
    std::cerr << "attnd: " << fits.message() << '\n';
    return 1;
  }
  std::jthread returning_memory;
  return attnd::Serve(
      flags.server, [&] { return attnd::OpenDevices(flags.device, flags.devices); },
      [&](const attnd::Server& server) {
        returning_memory = attnd::StartReturningMemory(flags.server.limits.in_flight_bytes / 8);
        PrintAddresses(server);
      });
}
