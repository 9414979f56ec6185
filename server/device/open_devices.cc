#include "server/device/open_devices.h"

#include <algorithm>
#include <utility>

#include "absl/log/absl_log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "server/device/cuda_device.h"

namespace attnd {
namespace {

absl::StatusOr<std::unique_ptr<Device>> OpenCpu(const DeviceOptions& options) {
  CpuDeviceOptions cpu = options.cpu;
  if (options.memory_bytes > 0) cpu.memory_bytes = options.memory_bytes;
  if (options.cache_bytes > 0) cpu.cache_bytes = options.cache_bytes;
  if (options.slots > 0) cpu.slots = options.slots;
  return OpenCpuDevice(cpu);
}

absl::StatusOr<std::unique_ptr<Device>> OpenCuda(int ordinal, const DeviceOptions& options) {
  CudaDeviceOptions cuda{.ordinal = ordinal,
                         .memory_bytes = options.memory_bytes,
                         .cache_bytes = options.cache_bytes,
                         .shared = options.share_gpu,
                         .sm80 = options.sm80};
  if (options.slots > 0) cuda.slots = options.slots;
  absl::StatusOr<std::unique_ptr<Device>> device = OpenCudaDevice(cuda);
  if (device.ok()) return device;
  return absl::Status(
      device.status().code(),
      absl::StrCat("cuda:", ordinal, " is not usable: ", device.status().message()));
}

absl::StatusOr<std::unique_ptr<Device>> OpenBest(const DeviceOptions& options) {
  absl::StatusOr<std::unique_ptr<Device>> gpu = OpenCuda(0, options);
  if (gpu.ok()) {
    ABSL_LOG(INFO) << "--device auto chose cuda:0 because it is a usable GPU";
    return gpu;
  }
  // Whoever has a GPU expects it to be used.
  ABSL_LOG(LEVEL(absl::IsNotFound(gpu.status()) ? absl::LogSeverity::kInfo
                                                : absl::LogSeverity::kWarning))
      << "--device auto chose cpu because " << gpu.status().message();
  return OpenCpu(options);
}

absl::StatusOr<std::vector<int>> ParseOrdinals(std::string_view choice) {
  absl::Status malformed = absl::InvalidArgumentError(
      absl::StrCat("--device is \"", absl::CEscape(choice),
                   "\", but must be auto, cpu or cuda:N[,N...], naming each GPU once"));
  if (!absl::ConsumePrefix(&choice, "cuda:")) return malformed;
  std::vector<int> ordinals;
  for (const std::string_view text : absl::StrSplit(choice, ',')) {
    int ordinal = 0;
    if (!absl::SimpleAtoi(text, &ordinal) || ordinal < 0 ||
        std::ranges::count(ordinals, ordinal) > 0) {
      return malformed;
    }
    ordinals.push_back(ordinal);
  }
  return ordinals;
}

}  // namespace

absl::StatusOr<std::vector<std::unique_ptr<Device>>> OpenDevices(std::string_view choice,
                                                                 const DeviceOptions& options) {
  std::vector<std::unique_ptr<Device>> devices;
  if (choice == "auto" || choice == "cpu") {
    ABSL_ASSIGN_OR_RETURN(devices.emplace_back(),
                          choice == "cpu" ? OpenCpu(options) : OpenBest(options));
  } else {
    ABSL_ASSIGN_OR_RETURN(const std::vector<int> ordinals, ParseOrdinals(choice));
    for (const int ordinal : ordinals) {
      ABSL_ASSIGN_OR_RETURN(devices.emplace_back(), OpenCuda(ordinal, options));
    }
  }
  for (const auto& device : devices) {
    ABSL_LOG(INFO) << device->name() << ": " << device->description() << "; "
                   << device->slot_count() << " slots, " << (device->memory().size() >> 20)
                   << " MiB for batches, " << (device->cache_memory().size() >> 20)
                   << " MiB for caches";
  }
  return devices;
}

}  // namespace attnd
