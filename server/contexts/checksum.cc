#include "server/contexts/checksum.h"

#include <algorithm>

#define XXH_INLINE_ALL
#include "xxhash.h"

namespace attnd::contexts {

uint64_t Checksum(std::span<const std::byte> bytes, uint64_t seed) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

std::vector<uint64_t> ChainOf(std::span<const int32_t> tokens) {
  std::vector<uint64_t> chain;
  while (!tokens.empty()) {
    const auto block = tokens.first(std::min<size_t>(tokens.size(), kBlockTokens));
    chain.push_back(Checksum(std::as_bytes(block), chain.empty() ? 0 : chain.back()));
    tokens = tokens.subspan(block.size());
  }
  return chain;
}

}  // namespace attnd::contexts
