#include "server/store/digest.h"

#include <string_view>

#define XXH_INLINE_ALL
#include "xxhash.h"

namespace attnd::store {

Digest DigestOf(const absl::Cord& bytes) {
  XXH3_state_t state;
  XXH3_128bits_reset(&state);
  for (const std::string_view chunk : bytes.Chunks()) {
    XXH3_128bits_update(&state, chunk.data(), chunk.size());
  }
  const XXH128_hash_t hash = XXH3_128bits_digest(&state);
  return {hash.low64, hash.high64};
}

uint64_t ChecksumOf(std::span<const std::byte> bytes) {
  return XXH3_64bits(bytes.data(), bytes.size());
}

}  // namespace attnd::store
