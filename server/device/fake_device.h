#ifndef ATTND_SERVER_DEVICE_FAKE_DEVICE_H_
#define ATTND_SERVER_DEVICE_FAKE_DEVICE_H_

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "server/device/device.h"

namespace attnd {

struct FakeDeviceOptions {
  std::string name = "fake";
  int slots = 2;
  // All of both is written at the start.
  int64_t memory_bytes = int64_t{64} << 20;
  int64_t cache_bytes = int64_t{8} << 20;
};

// A device for tests that is as awkward as the Device interface allows. It runs the reference
// kernels on other threads, late and out of order across slots, moves data in odd-sized
// pieces, and keeps NaN in all memory and staging that no batch is using. Thread-safe.
class FakeDevice : public Device {
 public:
  enum class Step : uint8_t {
    kUpload,
    kLaunch,
    kDownload,
    kFinish,
    kPin,
    kCopyToDevice,
    kCopyToHost
  };

  static std::unique_ptr<FakeDevice> Create(const FakeDeviceOptions& options = {});

  // From Hold until Release, each launch stops before it computes, so its slot stays busy. Release
  // before shutting a server down.
  virtual void Hold() = 0;
  virtual void Release() = 0;
  // Blocks until `count` launches, each on a slot of its own, are stopped.
  virtual void WaitUntilHolding(int count) = 0;

  // The next such call on any slot returns `error`.
  virtual void FailNext(Step step, absl::Status error) = 0;
  // Every call from now on does, as after a sticky CUDA error.
  virtual void Break(absl::Status error) = 0;
  // The next launch overwrites the first element of its batch's output with `value`.
  virtual void CorruptNextLaunch(float value) = 0;

  // Calls so far, on all slots. A batch is one upload and any number of launches.
  virtual int64_t uploads() const = 0;
  virtual int64_t launches() const = 0;
  virtual int64_t pinned_downloads() const = 0;
  virtual int64_t uploads_on_slot(int index) const = 0;
  // All that Pin has had.
  virtual int64_t pinned_bytes() const = 0;
};

}  // namespace attnd

#endif  // ATTND_SERVER_DEVICE_FAKE_DEVICE_H_
