#ifndef ATTND_SERVER_STORE_HOST_MEMORY_H_
#define ATTND_SERVER_STORE_HOST_MEMORY_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "absl/status/status.h"
#include "server/device/device.h"
#include "server/device/extent_allocator.h"

namespace attnd::store {

// Address space that becomes pinned memory a segment at a time, as it is first used. Pinning it all
// would take seconds at start-up, and memory that may never be needed. Thread-safe.
class HostMemory {
 public:
  // No copy to or from a device may cross a multiple of this. In a batch, longer ones are no
  // faster. Pinning it holds up all other calls to the driver for about 0.14 ms.
  static constexpr int64_t kSegmentBytes = int64_t{2} << 20;

  HostMemory(Device& device, int64_t bytes);
  HostMemory(const HostMemory&) = delete;
  HostMemory& operator=(const HostMemory&) = delete;
  ~HostMemory();

  // Needed before the extent is first written.
  absl::Status Prepare(Extent extent);
  std::byte* data() const { return data_; }
  int64_t size() const { return size_; }

 private:
  struct Segment {
    std::once_flag prepared;
    std::shared_ptr<void> pin;
  };

  Device* device_;
  int64_t size_;
  std::byte* data_ = nullptr;
  absl::Status mapped_;
  std::vector<Segment> segments_;
};

}  // namespace attnd::store

#endif  // ATTND_SERVER_STORE_HOST_MEMORY_H_
