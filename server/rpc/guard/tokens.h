#ifndef ATTND_SERVER_RPC_GUARD_TOKENS_H_
#define ATTND_SERVER_RPC_GUARD_TOKENS_H_

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace attnd::rpc {

// The bearer tokens that a server accepts. It keeps only their digests. Immutable.
class Tokens {
 public:
  // One token a line. With no path, every caller is accepted as token 0.
  static absl::StatusOr<Tokens> Load(const std::string& path);

  // The number, from 1, of the token in a call's `authorization` metadata. The time that it takes
  // does not depend on how nearly that matches.
  absl::StatusOr<uint64_t> Identify(std::string_view authorization) const;

 private:
  using Digest = std::array<unsigned char, 32>;

  static Digest DigestOf(std::string_view token);

  std::vector<Digest> digests_;
};

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_GUARD_TOKENS_H_
