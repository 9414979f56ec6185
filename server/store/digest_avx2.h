#ifndef ATTND_SERVER_STORE_DIGEST_AVX2_H_
#define ATTND_SERVER_STORE_DIGEST_AVX2_H_

#define XXH_INLINE_ALL
#include "xxhash.h"

namespace attnd::store {

// XXH3_128bits_update, at twice its speed with the baseline's SSE2.
void UpdateWithAvx2(XXH3_state_t* state, const void* bytes, size_t size);

}  // namespace attnd::store

#endif  // ATTND_SERVER_STORE_DIGEST_AVX2_H_
