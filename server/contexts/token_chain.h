#ifndef ATTND_SERVER_CONTEXTS_TOKEN_CHAIN_H_
#define ATTND_SERVER_CONTEXTS_TOKEN_CHAIN_H_

#include <cstdint>
#include <span>
#include <vector>

namespace attnd::contexts {

inline constexpr int32_t kBlockTokens = 1024;

// A checksum for each block of tokens, the last of which may be short. Each is the seed of the
// next, so two sequences can be compared as far as the block where they part, without their tokens.
std::vector<uint64_t> ChainOf(std::span<const int32_t> tokens);

}  // namespace attnd::contexts

#endif  // ATTND_SERVER_CONTEXTS_TOKEN_CHAIN_H_
