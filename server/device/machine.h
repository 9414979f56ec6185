#ifndef ATTND_SERVER_DEVICE_MACHINE_H_
#define ATTND_SERVER_DEVICE_MACHINE_H_

#include <cstdint>
#include <filesystem>

namespace attnd {

// What this process may use of its host.
struct Machine {
  int64_t memory_bytes = 0;
  int processors = 1;
};

// The physical memory and the usable processors, cut down to the limits of the process's control
// groups and their ancestors.
Machine ThisMachine();

// The second half of that. `proc` is the process's folder in /proc.
Machine WithinCgroups(Machine machine, const std::filesystem::path& proc);

}  // namespace attnd

#endif  // ATTND_SERVER_DEVICE_MACHINE_H_
