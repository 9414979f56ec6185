#ifndef ATTND_KERNELS_CPU_COPY_H_
#define ATTND_KERNELS_CPU_COPY_H_

#include <span>

#include "kernels/copy_kernel.h"
#include "kernels/cpu/thread_pool.h"

namespace attnd::cpu {

class Copier final : public CopyKernel {
 public:
  // `pool` must outlive this.
  explicit Copier(ThreadPool& pool) : pool_(&pool) {}

  // Page faults included.
  double SecondsPerByte() const override { return 0.5e-9; }

  absl::Status Run(const Copy* copies, int32_t count, StreamHandle /*stream*/) const override {
    double bytes = 0;
    for (const Copy& copy : std::span(copies, count))
      bytes += 1.0 * copy.heads * copy.rows * copy.bytes;
    pool_->ShareIfWorthIt(bytes * SecondsPerByte(), count,
                          [&](int64_t index) { copies[index].RunOnHost(); });
    return absl::OkStatus();
  }

 private:
  ThreadPool* pool_;
};

}  // namespace attnd::cpu

#endif  // ATTND_KERNELS_CPU_COPY_H_
