#ifndef ATTND_SERVER_STORE_DIGEST_H_
#define ATTND_SERVER_STORE_DIGEST_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "absl/strings/cord.h"

namespace attnd::store {

// XXH3's 128 bits. It guards against accidents only: a caller who forges a collision gets an
// earlier reply from a cache that is its own.
using Digest = std::array<uint64_t, 2>;

Digest DigestOf(std::string_view bytes);
// It does not depend on how the bytes are cut into chunks. Many are hashed on several threads.
Digest DigestOf(const absl::Cord& bytes);

uint64_t ChecksumOf(std::span<const std::byte> bytes, uint64_t seed = 0);

}  // namespace attnd::store

#endif  // ATTND_SERVER_STORE_DIGEST_H_
