#ifndef ATTND_SERVER_DEVICE_OPEN_DEVICES_H_
#define ATTND_SERVER_DEVICE_OPEN_DEVICES_H_

#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "server/device/cpu_device.h"
#include "server/device/device.h"

namespace attnd {

// 0 leaves each of these to the kind of device.
struct DeviceOptions {
  int slots = 0;
  int64_t memory_bytes = 0;
  int64_t cache_bytes = 0;
  bool share_gpu = false;
  bool sm80 = false;
  // Those above outrank its own.
  CpuDeviceOptions cpu;
};

// `choice` is "cpu", "cuda:N[,N...]", or "auto" for cuda:0 if it is usable and else the CPU.
// Logs what it opened, and for "auto" why.
absl::StatusOr<std::vector<std::unique_ptr<Device>>> OpenDevices(std::string_view choice,
                                                                 const DeviceOptions& options);

}  // namespace attnd

#endif  // ATTND_SERVER_DEVICE_OPEN_DEVICES_H_
