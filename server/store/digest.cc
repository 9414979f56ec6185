#include "server/store/digest.h"

#include <algorithm>
#include <string_view>
#include <vector>

#include "absl/base/no_destructor.h"
#include "kernels/cpu/thread_pool.h"
#include "kernels/integer_math.h"
#include "server/store/digest_avx2.h"

namespace attnd::store {
namespace {

// Longer bytes are hashed in blocks of this size, and then the blocks' digests.
constexpr size_t kDigestBlockBytes = size_t{4} << 20;

Digest DigestOfChunks(const auto& chunks) {
  XXH3_state_t state;
  XXH3_128bits_reset(&state);
  for (const std::string_view chunk : chunks) {
    if (__builtin_cpu_supports("avx2")) {
      UpdateWithAvx2(&state, chunk.data(), chunk.size());
    } else {
      XXH3_128bits_update(&state, chunk.data(), chunk.size());
    }
  }
  const XXH128_hash_t hash = XXH3_128bits_digest(&state);
  return {hash.low64, hash.high64};
}

}  // namespace

Digest DigestOf(std::string_view bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return {hash.low64, hash.high64};
}

Digest DigestOf(const absl::Cord& bytes) {
  if (bytes.size() <= kDigestBlockBytes) return DigestOfChunks(bytes.Chunks());
  std::vector<std::vector<std::string_view>> blocks(CeilDiv(bytes.size(), kDigestBlockBytes));
  size_t offset = 0;
  for (std::string_view chunk : bytes.Chunks()) {
    while (!chunk.empty()) {
      const size_t size = std::min(chunk.size(), kDigestBlockBytes - offset % kDigestBlockBytes);
      blocks[offset / kDigestBlockBytes].push_back(chunk.substr(0, size));
      chunk.remove_prefix(size);
      offset += size;
    }
  }
  // Enough to keep up with PCIe.
  static absl::NoDestructor<cpu::ThreadPool> pool(std::clamp(cpu::UsableProcessors() / 2, 1, 8));
  std::vector<Digest> digests(blocks.size());
  pool->ParallelFor(std::ssize(blocks), [&](int64_t i) { digests[i] = DigestOfChunks(blocks[i]); });
  return DigestOf(std::string_view(reinterpret_cast<const char*>(digests.data()),
                                   digests.size() * sizeof(Digest)));
}

uint64_t ChecksumOf(std::span<const std::byte> bytes, uint64_t seed) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

}  // namespace attnd::store
