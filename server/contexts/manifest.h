// The object that describes one saved context. docs/context-format.md defines its bytes.
#ifndef ATTND_SERVER_CONTEXTS_MANIFEST_H_
#define ATTND_SERVER_CONTEXTS_MANIFEST_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/contexts/keys.h"
#include "server/store/layer.h"

namespace attnd::contexts {

inline constexpr int64_t kMaxNameBytes = 256;
inline constexpr int64_t kMaxMetadataBytes = 64 << 10;
inline constexpr int64_t kMaxTokens = 1 << 22;
// With the rest of a reply, this fits in one message.
inline constexpr int64_t kMaxClientStateBytes = 60 << 20;
inline constexpr int64_t kMaxHeadBytes = 64 << 20;
inline constexpr int32_t kMaxBlobPages = 1 << 16;

// A blob is pages of one size, end to end, and then a checksum of each.
struct BlobInfo {
  Id id{};
  int64_t page_bytes = 0;
  int32_t pages = 0;

  bool operator==(const BlobInfo&) const = default;
  int64_t data_bytes() const { return pages * page_bytes; }
  int64_t bytes() const { return data_bytes() + pages * int64_t{sizeof(uint64_t)}; }
};

// Consecutive pages of one of a manifest's blobs.
struct Run {
  int32_t blob = 0;
  int32_t first = 0;
  int32_t count = 0;
};

struct SavedLayer {
  store::LayerInfo info;
  std::vector<Run> runs;
};

// A manifest's head. The tokens and the client's state follow it, so that a server can know all
// contexts without reading those.
struct Manifest {
  // Of the request that saved it, by which a retry is known.
  Id request{};
  int64_t saved_at_micros = 0;
  std::string name;
  std::string model;
  std::string metadata;
  bool whole_only = false;
  store::CacheOptions options;
  std::vector<BlobInfo> blobs;
  std::map<int32_t, SavedLayer> layers;
  int32_t token_count = 0;
  std::vector<uint64_t> token_chain;
  int64_t client_state_bytes = 0;
  uint64_t client_state_checksum = 0;

  int64_t tail_bytes() const { return token_count * int64_t{sizeof(int32_t)} + client_state_bytes; }
};

int32_t PageCountOf(const store::LayerInfo& layer);
// Whether its first tokens alone still make a whole layer.
bool CanBeCut(const store::LayerInfo& layer);

std::vector<std::byte> EncodeHead(const Manifest& manifest);
// From a manifest's first 16 bytes or more.
absl::StatusOr<int64_t> HeadBytesOf(std::span<const std::byte> start);
// DATA_LOSS unless all of it is sound, or FAILED_PRECONDITION if a later release wrote it.
absl::StatusOr<Manifest> ParseHead(std::span<const std::byte> head);

}  // namespace attnd::contexts

#endif  // ATTND_SERVER_CONTEXTS_MANIFEST_H_
