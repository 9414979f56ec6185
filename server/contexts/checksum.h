#ifndef ATTND_SERVER_CONTEXTS_CHECKSUM_H_
#define ATTND_SERVER_CONTEXTS_CHECKSUM_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace attnd::contexts {

// XXH3's 64 bits.
uint64_t Checksum(std::span<const std::byte> bytes, uint64_t seed = 0);

inline constexpr int32_t kBlockTokens = 1024;

// A checksum for each block of tokens, the last of which may be short. Each is the seed of the
// next, so two sequences can be compared as far as the block where they part, without their tokens.
std::vector<uint64_t> ChainOf(std::span<const int32_t> tokens);

}  // namespace attnd::contexts

#endif  // ATTND_SERVER_CONTEXTS_CHECKSUM_H_
