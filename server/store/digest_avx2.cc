// Compiled for AVX2. So it may use no C++ header, whose inline functions other files would share.
#include "server/store/digest_avx2.h"

namespace attnd::store {

void UpdateWithAvx2(XXH3_state_t* state, const void* bytes, size_t size) {
  XXH3_128bits_update(state, bytes, size);
}

}  // namespace attnd::store
