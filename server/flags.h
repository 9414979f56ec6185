#ifndef ATTND_SERVER_FLAGS_H_
#define ATTND_SERVER_FLAGS_H_

#include <cstdint>
#include <optional>
#include <string>

#include "server/device/open_devices.h"
#include "server/rpc/server.h"

namespace attnd {

struct Flags {
  std::string device = "auto";
  DeviceOptions devices;
  // The budgets of 0 are left to FitToMachine.
  ServerOptions server = {.limits = {.in_flight_bytes = 0, .cache_host_bytes = 0},
                          .drain_seconds = 10,
                          .shared_memory_bytes = 0,
                          .data = "",
                          .saved_bytes_per_caller = 0};
  // These too, if they are unset.
  std::optional<int64_t> spill_memory_bytes;
  std::optional<int64_t> spill_disk_bytes;
  std::optional<std::string> check_health;
};

// From the command line, and else from ATTND_* variables. Returns an exit status if it has printed
// the help, the version or an error.
std::optional<int> ParseFlags(int argc, char** argv, Flags& flags);

}  // namespace attnd

#endif  // ATTND_SERVER_FLAGS_H_
