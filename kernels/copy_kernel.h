#ifndef ATTND_KERNELS_COPY_KERNEL_H_
#define ATTND_KERNELS_COPY_KERNEL_H_

#include <cstdint>

#include "absl/status/status.h"
#include "kernels/copy.h"
#include "kernels/stream_handle.h"

namespace attnd {

// Thread-safe.
class CopyKernel {
 public:
  virtual ~CopyKernel() = default;

  // A cautious estimate.
  virtual double SecondsPerByte() const = 0;

  // `copies` are in the device's memory. They run in any order, so none may write what another
  // reads or writes.
  virtual absl::Status Run(const Copy* copies, int32_t count, StreamHandle stream) const = 0;
};

}  // namespace attnd

#endif  // ATTND_KERNELS_COPY_KERNEL_H_
