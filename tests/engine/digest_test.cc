#include "server/store/digest.h"

#include <random>
#include <string>
#include <string_view>

#include "gtest/gtest.h"

namespace attnd::store {
namespace {

// Servers with different processors compare their digests after a hand-over.
TEST(Digest, ACordInPiecesHasThatOfItsBytes) {
  std::mt19937 random(1);
  for (const size_t size : {0, 1, 240, 241, 1024, 12345, 800000}) {
    std::string bytes(size, 0);
    for (char& byte : bytes) byte = static_cast<char>(random());
    absl::Cord pieces;
    for (size_t at = 0; at < size; at = pieces.size()) {
      const std::string_view piece = std::string_view(bytes).substr(at, 1 + random() % 9000);
      pieces.Append(absl::MakeCordFromExternal(piece, [] {}));
    }
    EXPECT_EQ(DigestOf(pieces), DigestOf(std::string_view(bytes))) << size;
  }
}

}  // namespace
}  // namespace attnd::store
