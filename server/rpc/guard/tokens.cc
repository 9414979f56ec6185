#include "server/rpc/guard/tokens.h"

#include <openssl/crypto.h>
#include <openssl/sha.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <map>
#include <optional>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "server/base/errors.h"

namespace attnd::rpc {
namespace {

// Every call is compared with every token.
constexpr size_t kMaxFileBytes = size_t{1} << 20;
// Half of the metadata that gRPC accepts.
constexpr size_t kMaxTokenBytes = 4096;
constexpr size_t kMaxOwnerBytes = 256;

// Windows PowerShell writes UTF-16, and Notepad can begin UTF-8 with a byte order mark.
std::string AsAscii(std::string_view text) {
  const bool low_byte_first = absl::ConsumePrefix(&text, "\xFF\xFE");
  if (!low_byte_first && !absl::ConsumePrefix(&text, "\xFE\xFF")) {
    return std::string(absl::StripPrefix(text, "\xEF\xBB\xBF"));
  }
  const size_t low = low_byte_first ? 0 : 1;
  std::string narrow;
  for (size_t at = 0; at + 1 < text.size(); at += 2) {
    narrow += text[at + 1 - low] == 0 ? text[at + low] : '\xFF';
  }
  return narrow;
}

absl::StatusOr<std::string> ReadText(const std::string& path, std::string_view name) {
  std::string bytes(kMaxFileBytes + 1, 0);
  std::ifstream file(path, std::ios::binary);
  file.read(bytes.data(), std::ssize(bytes));
  if (file.good()) return Invalid(name, " is larger than ", kMaxFileBytes, " bytes");
  if (!file.eof()) return absl::ErrnoToStatus(errno, absl::StrCat("cannot read ", name));
  bytes.resize(file.gcount());
  return AsAscii(bytes);
}

struct TokenLine {
  // Empty for a bare token.
  std::string_view owner;
  std::string_view token;
};

std::optional<TokenLine> ParseTokenLine(std::string_view line) {
  const std::vector<std::string_view> words =
      absl::StrSplit(line, absl::ByAnyChar(" \t"), absl::SkipEmpty());
  TokenLine parsed = {words.size() == 2 ? words.front() : "", words.back()};
  const auto is_word = [](std::string_view word, size_t max_bytes) {
    return !word.empty() && word.size() <= max_bytes && !word.starts_with('#') &&
           std::ranges::all_of(word, absl::ascii_isgraph);
  };
  const bool named = words.size() == 2 && absl::ConsumeSuffix(&parsed.owner, ":") &&
                     is_word(parsed.owner, kMaxOwnerBytes);
  if ((words.size() != 1 && !named) || !is_word(parsed.token, kMaxTokenBytes)) return std::nullopt;
  return parsed;
}

}  // namespace

absl::StatusOr<Tokens> Tokens::Load(const std::string& path) {
  Tokens tokens;
  if (path.empty()) return tokens;
  const std::string name = absl::StrCat("--token-file \"", absl::CEscape(path), "\"");
  ABSL_ASSIGN_OR_RETURN(const std::string text, ReadText(path, name));
  std::map<std::string, uint64_t> numbers;
  std::map<Digest, uint64_t> owners;
  int number = 0;
  for (const std::string_view padded : absl::StrSplit(text, '\n')) {
    ++number;
    const std::string_view line = absl::StripAsciiWhitespace(padded);
    if (line.empty() || line.starts_with('#')) continue;
    const std::optional<TokenLine> parsed = ParseTokenLine(line);
    if (!parsed) {
      return Invalid("line ", number, " of ", name,
                     " is not TOKEN or \"OWNER: TOKEN\"; a token is ", "up to ", kMaxTokenBytes,
                     " printable ASCII characters with no space and no ",
                     "\"Bearer\", and an owner likewise up to ", kMaxOwnerBytes);
    }
    const Digest digest = DigestOf(parsed->token);
    // An operator can write this name in the file, to keep a bare token's contexts.
    const std::string_view half(reinterpret_cast<const char*>(digest.data()), digest.size() / 2);
    const std::string owner = parsed->owner.empty() ? "token-" + absl::BytesToHexString(half)
                                                    : std::string(parsed->owner);
    const auto [known, is_new] = numbers.emplace(owner, tokens.names_.size());
    if (is_new) tokens.names_.push_back(owner);
    if (owners.emplace(digest, known->second).first->second != known->second) {
      return Invalid("line ", number, " of ", name, " has a token of another owner's");
    }
  }
  tokens.digests_.assign(owners.begin(), owners.end());
  if (tokens.digests_.empty()) return Invalid(name, " holds no token");
  return tokens;
}

absl::StatusOr<uint64_t> Tokens::Identify(std::string_view authorization) const {
  constexpr std::string_view kScheme = "Bearer ";
  if (digests_.empty()) return 0;
  if (!absl::StartsWithIgnoreCase(authorization, kScheme)) {
    return absl::UnauthenticatedError(
        "this server needs a token, in the metadata \"authorization: Bearer TOKEN\"");
  }
  const Digest shown = DigestOf(absl::StripAsciiWhitespace(authorization.substr(kScheme.size())));
  uint64_t number = 0;
  for (const auto& [digest, owner] : digests_) {
    if (CRYPTO_memcmp(shown.data(), digest.data(), shown.size()) == 0) number = owner;
  }
  if (number == 0) return absl::UnauthenticatedError("the token is not one of this server's");
  return number;
}

Tokens::Digest Tokens::DigestOf(std::string_view token) {
  Digest digest{};
  SHA256(reinterpret_cast<const unsigned char*>(token.data()), token.size(), digest.data());
  return digest;
}

}  // namespace attnd::rpc
