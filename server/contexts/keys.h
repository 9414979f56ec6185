// The names of objects. They are all hexadecimal, so no caller's text reaches a path.
#ifndef ATTND_SERVER_CONTEXTS_KEYS_H_
#define ATTND_SERVER_CONTEXTS_KEYS_H_

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace attnd::contexts {

inline constexpr std::string_view kManifestFolder = "contexts";
inline constexpr std::string_view kBlobFolder = "blobs";
inline constexpr std::string_view kClaimFolder = "claims";
inline constexpr std::string_view kHolderFolder = "holders";
// What the running servers show to each other.
inline constexpr std::string_view kRunFolder = "run";
inline constexpr std::array kFolders = {kManifestFolder, kBlobFolder, kClaimFolder, kHolderFolder,
                                        kRunFolder};

// Starts the name in the manifest of a cache that was handed over. It is never part of UTF-8.
inline constexpr char kHandOverMark = '\xff';

using Id = std::array<uint8_t, 16>;

Id RandomId();
// The first half of its SHA-256.
Id IdOf(std::string_view text);
std::string Hex(const Id& id);
std::optional<Id> ParseId(std::string_view hex);

// Of a manifest or a blob.
struct Key {
  // IdOf the owner's name.
  Id owner{};
  // IdOf a context's name, or a blob's random one.
  Id id{};

  auto operator<=>(const Key&) const = default;
  template <typename Hash>
  friend Hash AbslHashValue(Hash hash, const Key& key) {
    return Hash::combine(std::move(hash), key.owner, key.id);
  }

  // Unset for a name that is none of ours.
  static std::optional<Key> Parse(std::string_view name);
  std::string In(std::string_view folder) const;
};

// Whether FOLDER/NAME is an object that a server may have written, and not another program's.
bool IsOurs(std::string_view key);

}  // namespace attnd::contexts

#endif  // ATTND_SERVER_CONTEXTS_KEYS_H_
