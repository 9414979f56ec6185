#ifndef ATTND_SERVER_DEVICE_CPU_DEVICE_H_
#define ATTND_SERVER_DEVICE_CPU_DEVICE_H_

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "server/device/device.h"

namespace attnd {

struct CpuDeviceOptions {
  // Shared by all slots. 0 takes one for each processor that this process may use.
  int threads = 0;
  int slots = 3;
  // Address space, which becomes memory only as batches touch it.
  int64_t memory_bytes = int64_t{8} << 30;
  // Likewise for caches.
  int64_t cache_bytes = int64_t{4} << 30;
};

absl::StatusOr<std::unique_ptr<Device>> OpenCpuDevice(const CpuDeviceOptions& options);

}  // namespace attnd

#endif  // ATTND_SERVER_DEVICE_CPU_DEVICE_H_
