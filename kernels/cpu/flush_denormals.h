#ifndef ATTND_KERNELS_CPU_FLUSH_DENORMALS_H_
#define ATTND_KERNELS_CPU_FLUSH_DENORMALS_H_

#ifdef __x86_64__
#include <pmmintrin.h>
#endif

namespace attnd::cpu {

// While it lives, this thread takes denormal floats as zero. Many x86 processors need over a
// hundred cycles to multiply one, and a peaked softmax makes them in bulk.
class FlushDenormals {
 public:
  FlushDenormals(const FlushDenormals&) = delete;
  FlushDenormals& operator=(const FlushDenormals&) = delete;

#ifdef __x86_64__
  FlushDenormals() { _mm_setcsr(saved_ | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON); }
  ~FlushDenormals() { _mm_setcsr(saved_); }

 private:
  unsigned saved_ = _mm_getcsr();
#else
  FlushDenormals() = default;
#endif
};

}  // namespace attnd::cpu

#endif  // ATTND_KERNELS_CPU_FLUSH_DENORMALS_H_
