#include "server/store/host_memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <utility>

#include "absl/log/absl_log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "kernels/integer_math.h"

namespace attnd::store {

HostMemory::HostMemory(Device& device, int64_t bytes)
    : device_(&device), size_(bytes), segments_(CeilDiv(bytes, kSegmentBytes)) {
  if (bytes == 0) return;
  void* mapping = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) {
    mapped_ = absl::ErrnoToStatus(errno, absl::StrCat("cannot map ", bytes, " bytes for pages"));
    return;
  }
  data_ = static_cast<std::byte*>(mapping);
  madvise(mapping, bytes, MADV_HUGEPAGE);
}

HostMemory::~HostMemory() {
  segments_.clear();
  if (data_ != nullptr) munmap(data_, size_);
}

absl::Status HostMemory::Prepare(Extent extent) {
  constexpr int64_t kMinSystemPageBytes = 4096;
  ABSL_RETURN_IF_ERROR(mapped_);
  for (int64_t i = extent.offset / kSegmentBytes; i * kSegmentBytes < extent.end(); ++i) {
    std::call_once(segments_[i].prepared, [&] {
      const std::span bytes(data_ + i * kSegmentBytes,
                            std::min(kSegmentBytes, size_ - i * kSegmentBytes));
      // Or the faults would be taken inside the driver, where they can hold up other threads.
      for (size_t at = 0; at < bytes.size(); at += kMinSystemPageBytes) bytes[at] = std::byte{0};
      if (auto pin = device_->Pin(bytes); pin.ok()) {
        segments_[i].pin = *std::move(pin);
      } else {
        ABSL_LOG_FIRST_N(WARNING, 1) << pin.status().message() << "; pages will move slowly";
      }
    });
  }
  return absl::OkStatus();
}

}  // namespace attnd::store
