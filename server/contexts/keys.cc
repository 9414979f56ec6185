#include "server/contexts/keys.h"

#include <openssl/sha.h>
#include <unistd.h>

#include <algorithm>

#include "absl/log/absl_check.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"

namespace attnd::contexts {

Id RandomId() {
  Id id;
  ABSL_PCHECK(getentropy(id.data(), id.size()) == 0);
  return id;
}

Id IdOf(std::string_view text) {
  std::array<uint8_t, SHA256_DIGEST_LENGTH> digest{};
  SHA256(reinterpret_cast<const uint8_t*>(text.data()), text.size(), digest.data());
  Id id;
  std::copy_n(digest.begin(), id.size(), id.begin());
  return id;
}

std::string Hex(const Id& id) {
  return absl::BytesToHexString({reinterpret_cast<const char*>(id.data()), id.size()});
}

std::optional<Id> ParseId(std::string_view hex) {
  Id id{};
  std::string bytes;
  if (hex.size() != 2 * id.size() || !absl::HexStringToBytes(hex, &bytes)) return std::nullopt;
  std::ranges::copy(bytes, id.begin());
  return Hex(id) == hex ? std::optional(id) : std::nullopt;
}

std::optional<Key> Key::Parse(std::string_view name) {
  const size_t dash = name.find('-');
  if (dash == std::string_view::npos) return std::nullopt;
  const std::optional<Id> owner = ParseId(name.substr(0, dash));
  const std::optional<Id> id = ParseId(name.substr(dash + 1));
  return owner && id ? std::optional(Key{*owner, *id}) : std::nullopt;
}

std::string Key::In(std::string_view folder) const {
  return absl::StrCat(folder, "/", Hex(owner), "-", Hex(id));
}

bool IsOurs(std::string_view key) {
  const size_t slash = key.find('/');
  if (slash == std::string_view::npos) return false;
  const std::string_view folder = key.substr(0, slash);
  const std::string_view name = key.substr(slash + 1);
  if (folder == kRunFolder) return ParseId(name).has_value();
  return std::ranges::count(kFolders, folder) > 0 && Key::Parse(name);
}

}  // namespace attnd::contexts
