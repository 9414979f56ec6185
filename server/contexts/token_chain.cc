#include "server/contexts/token_chain.h"

#include <algorithm>

#include "server/store/digest.h"

namespace attnd::contexts {

std::vector<uint64_t> ChainOf(std::span<const int32_t> tokens) {
  std::vector<uint64_t> chain;
  while (!tokens.empty()) {
    const auto block = tokens.first(std::min<size_t>(tokens.size(), kBlockTokens));
    chain.push_back(store::ChecksumOf(std::as_bytes(block), chain.empty() ? 0 : chain.back()));
    tokens = tokens.subspan(block.size());
  }
  return chain;
}

}  // namespace attnd::contexts
