#ifndef ATTND_SERVER_RPC_GUARD_TOKENS_H_
#define ATTND_SERVER_RPC_GUARD_TOKENS_H_

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"

namespace attnd::rpc {

// The bearer tokens that a server accepts. It keeps only their digests. Immutable.
class Tokens {
 public:
  // A line is TOKEN or "OWNER: TOKEN". With no path, every caller is accepted as owner 0.
  static absl::StatusOr<Tokens> Load(const std::string& path);

  // The number, from 1, of the owner of the token in a call's `authorization` metadata. The time
  // that it takes does not depend on how nearly that matches.
  absl::StatusOr<uint64_t> Identify(std::string_view authorization) const;
  // Unlike its number, this is the same in any order of the lines. Empty for owner 0.
  std::string_view OwnerName(uint64_t owner) const { return names_[owner]; }
  int owners() const { return static_cast<int>(names_.size()) - 1; }

 private:
  using Digest = std::array<unsigned char, 32>;

  static Digest DigestOf(std::string_view token);

  // With the owner of each.
  std::vector<std::pair<Digest, uint64_t>> digests_;
  std::vector<std::string> names_ = {""};
};

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_GUARD_TOKENS_H_
