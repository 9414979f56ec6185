// Objects that are in memory as a whole.
#ifndef ATTND_SERVER_CONTEXTS_SMALL_OBJECTS_H_
#define ATTND_SERVER_CONTEXTS_SMALL_OBJECTS_H_

#include <algorithm>
#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "server/contexts/object_store.h"

namespace attnd::contexts {

inline std::span<const std::byte> BytesOf(std::string_view text) {
  return std::as_bytes(std::span(text));
}

// An ObjectStore::Producer of these, end to end.
class Pieces {
 public:
  explicit Pieces(std::vector<std::span<const std::byte>> pieces) : pieces_(std::move(pieces)) {
    std::erase_if(pieces_, [](const auto& piece) { return piece.empty(); });
  }

  std::span<const std::byte> operator()() const {
    return next_ < pieces_.size() ? pieces_[next_++] : std::span<const std::byte>();
  }

 private:
  std::vector<std::span<const std::byte>> pieces_;
  mutable size_t next_ = 0;
};

// Up to its first KiB. Unset if it is not there.
inline absl::StatusOr<std::optional<std::string>> GetSmall(ObjectStore& store,
                                                           std::string_view key) {
  std::string bytes(1024, 0);
  const absl::StatusOr<int64_t> size = store.Get(key, 0, std::as_writable_bytes(std::span(bytes)));
  if (absl::IsNotFound(size.status())) return std::nullopt;
  if (!size.ok()) return size.status();
  bytes.resize(std::min(*size, std::ssize(bytes)));
  return bytes;
}

inline absl::Status DeleteIfThere(ObjectStore& store, std::string_view key) {
  absl::Status status = store.Delete(key);
  return absl::IsNotFound(status) ? absl::OkStatus() : status;
}

}  // namespace attnd::contexts

#endif  // ATTND_SERVER_CONTEXTS_SMALL_OBJECTS_H_
