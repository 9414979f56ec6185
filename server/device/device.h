// What the engine needs of a piece of hardware: memory, kernels, and queues to run them on.
#ifndef ATTND_SERVER_DEVICE_DEVICE_H_
#define ATTND_SERVER_DEVICE_DEVICE_H_

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <span>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/kernels.h"

namespace attnd {

// One in-order queue of copies and launches, which carries one batch at a time. Different slots
// overlap. A slot is used by one thread, and its calls block only that thread.
class Slot {
 public:
  // Each is called with the pieces of a transfer, in host memory, and the piece's offset in it. A
  // piece may end anywhere, and several may come at once on different threads.
  using Fill = absl::FunctionRef<void(int64_t offset, std::span<std::byte> piece)>;
  using Drain = absl::FunctionRef<void(int64_t offset, std::span<const std::byte> piece)>;

  virtual ~Slot() = default;

  // Queues a copy into device memory. What `fill` does not write is left over from earlier use.
  virtual absl::Status Upload(std::span<std::byte> target, Fill fill) = 0;

  // Calls `launch` to queue kernels. Returns once all launches before this one have finished, so a
  // caller that stops launching is idle soon after.
  virtual absl::Status Launch(absl::FunctionRef<absl::Status(StreamHandle)> launch) = 0;

  // Copies out of device memory after all that is queued, and returns when `drain` has had it all.
  virtual absl::Status Download(std::span<const std::byte> source, Drain drain) = 0;

  // These two are for host memory that Device::Pin has had, which needs no staging. They may only
  // queue the copy, so that memory is in use until Finish.
  virtual absl::Status UploadPinned(std::span<std::byte> target, const std::byte* from) {
    return Upload(target, [from](int64_t offset, std::span<std::byte> piece) {
      std::memcpy(piece.data(), from + offset, piece.size());
    });
  }
  virtual absl::Status DownloadPinned(std::span<const std::byte> source, std::byte* to) {
    return Download(source, [to](int64_t offset, std::span<const std::byte> piece) {
      std::memcpy(to + offset, piece.data(), piece.size());
    });
  }

  // Waits until nothing is queued, and returns the seconds that the launches since the last call
  // took. A batch calls it before it gives its memory back, after a failure too.
  virtual absl::StatusOr<double> Finish() = 0;
};

class Device {
 public:
  virtual ~Device() = default;

  // "cpu" or "cuda:N".
  virtual std::string name() const = 0;
  // The hardware, in words.
  virtual std::string description() const = 0;

  // Whether its memory is the host's own, which any thread can write, and which the system supplies
  // only as it is first written.
  virtual bool uses_host_memory() const { return true; }
  // Whether its kernels run off the host, so that a thread which polls takes nothing from them.
  virtual bool leaves_cores_idle() const { return false; }
  // Says that a batch is about to come, and returns at once. Thread-safe.
  virtual void Wake() {}

  // Asked after a batch has failed. An error if only a new process can use the device again.
  virtual absl::Status CheckUsable() { return absl::OkStatus(); }

  // All the memory that batches may use, reserved at start-up and aligned to 256 bytes. Only slots
  // and kernels may read or write it.
  virtual std::span<std::byte> memory() = 0;
  // Likewise for caches, and at most kMaxPoolBytes.
  virtual std::span<std::byte> cache_memory() const = 0;

  // Pins host memory for all devices, until the result is dropped. Null if this one has no need to.
  virtual absl::StatusOr<std::shared_ptr<void>> Pin(std::span<std::byte> /*host*/) {
    return nullptr;
  }

  enum class Direction : bool { kToDevice, kToHost };
  struct HostCopy {
    std::span<std::byte> device;
    // Within what one call of Pin has had, or else not pinned.
    std::byte* host;
  };
  // Copies outside the slots, and returns when all has arrived or nothing more will. Thread-safe.
  virtual absl::Status Copy(Direction direction, std::span<const HostCopy> copies) {
    const bool in = direction == Direction::kToDevice;
    for (const auto& [device, host] : copies) {
      std::memcpy(in ? device.data() : host, in ? host : device.data(), device.size());
    }
    return absl::OkStatus();
  }

  // Slot 0's launches go first where the device has priorities, so it suits small batches.
  virtual int slot_count() const = 0;
  virtual Slot& slot(int index) = 0;

  virtual const Kernels& kernels() const = 0;
};

// Null if none of them has a need to.
inline absl::StatusOr<std::shared_ptr<void>> PinForAll(
    std::span<const std::unique_ptr<Device>> devices, std::span<std::byte> host) {
  for (const auto& device : devices) {
    if (auto pin = device->Pin(host); !pin.ok() || *pin != nullptr) return pin;
  }
  return nullptr;
}

}  // namespace attnd

#endif  // ATTND_SERVER_DEVICE_DEVICE_H_
