#include "server/contexts/stored_manifest.h"

#include <algorithm>
#include <cstring>
#include <span>

#include "absl/status/status_macros.h"
#include "server/contexts/token_chain.h"
#include "server/store/digest.h"

namespace attnd::contexts {
namespace {

// Most heads are within this.
constexpr int64_t kFirstReadBytes = 8 << 10;

absl::Status TakeTail(std::span<const std::byte> tail, StoredManifest& stored) {
  stored.tokens.resize(stored.head.token_count);
  const std::span<std::byte> tokens = std::as_writable_bytes(std::span(stored.tokens));
  std::ranges::copy(tail.first(tokens.size()), tokens.begin());
  const std::span<const std::byte> state = tail.subspan(tokens.size());
  if (ChainOf(stored.tokens) != stored.head.token_chain ||
      store::ChecksumOf(state) != stored.head.client_state_checksum) {
    return absl::DataLossError("its tokens or its client state fail their checksum");
  }
  stored.client_state.assign(reinterpret_cast<const char*>(state.data()), state.size());
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<StoredManifest> ReadManifest(ObjectStore& store, const Key& key, ManifestPart part) {
  // It may be replaced between two reads, so each starts from the beginning, until one has enough.
  for (int64_t wanted = kFirstReadBytes;;) {
    std::vector<std::byte> buffer(wanted);
    ABSL_ASSIGN_OR_RETURN(const int64_t size, store.Get(key.In(kManifestFolder), 0, buffer));
    const auto bytes = std::span<const std::byte>(buffer).first(std::min(size, wanted));
    StoredManifest stored;
    ABSL_ASSIGN_OR_RETURN(stored.head_bytes, HeadBytesOf(bytes));
    if (stored.head_bytes > size) return absl::DataLossError("its manifest is cut short");
    wanted = stored.head_bytes;
    if (wanted > std::ssize(bytes)) continue;

    ABSL_ASSIGN_OR_RETURN(stored.head, ParseHead(bytes.first(stored.head_bytes)));
    std::memcpy(&stored.head_checksum, &bytes[stored.head_bytes - sizeof(uint64_t)],
                sizeof(uint64_t));
    if (IdOf(stored.head.name) != key.id) return absl::DataLossError("its manifest is another's");
    wanted += stored.head.tail_bytes();
    if (wanted != size) return absl::DataLossError("its manifest has a wrong size");
    if (part == ManifestPart::kHead) return stored;
    if (wanted > std::ssize(bytes)) continue;
    ABSL_RETURN_IF_ERROR(TakeTail(bytes.subspan(stored.head_bytes), stored));
    return stored;
  }
}

}  // namespace attnd::contexts
