#ifndef ATTND_KERNELS_STREAM_HANDLE_H_
#define ATTND_KERNELS_STREAM_HANDLE_H_

namespace attnd {

// A cudaStream_t for a CUDA kernel, which queues its work there. A host kernel ignores it and
// returns when it is done.
using StreamHandle = void*;

}  // namespace attnd

#endif  // ATTND_KERNELS_STREAM_HANDLE_H_
