#ifndef ATTND_KERNELS_HOST_DEVICE_H_
#define ATTND_KERNELS_HOST_DEVICE_H_

// Marks the small functions that CPU and CUDA kernels share, so that both follow one definition.
#ifdef __CUDACC__
#define ATTND_HOST_DEVICE __host__ __device__
#else
#define ATTND_HOST_DEVICE
#endif

#endif  // ATTND_KERNELS_HOST_DEVICE_H_
