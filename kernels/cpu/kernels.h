#ifndef ATTND_KERNELS_CPU_KERNELS_H_
#define ATTND_KERNELS_CPU_KERNELS_H_

#include <memory>

#include "kernels/cpu/thread_pool.h"
#include "kernels/kernels.h"

namespace attnd::cpu {

// They take any shape, and a plan's Run returns when it is done. `pool` must outlive them.
std::unique_ptr<const Kernels> MakeKernels(ThreadPool& pool);

}  // namespace attnd::cpu

#endif  // ATTND_KERNELS_CPU_KERNELS_H_
