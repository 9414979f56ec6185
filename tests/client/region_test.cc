// A reply that comes late must not land in another call's tensors.
#include <unistd.h>

#include <future>
#include <span>
#include <string>
#include <utility>

#include "tests/support/test_server.h"

namespace attnd::testing {
namespace {

TEST(RegionTest, RoomOfAnUnansweredCallServesNoOther) {
  const std::string socket = ::testing::TempDir() + "attnd-region-" + std::to_string(getpid());
  FakeServer server({.shared_memory_socket = socket});
  const Request request = NormalRequest();
  const size_t size = Region::BytesFor(request);
  const Region region = server.client().OpenRegion(socket, 2 * size).value();
  const std::span<std::byte> first = region.bytes().first(size);
  const std::span<std::byte> second = region.bytes().subspan(size);
  const auto is_refused = [&] {
    return FailsWith(region.Attention(request, first).status(),
                     absl::StatusCode::kFailedPrecondition, {"may still write"});
  };
  // An answer frees the room, whatever it says.
  Request malformed = request;
  malformed.set_softcap(-1);
  EXPECT_TRUE(IsInvalid(region.Attention(malformed, first), {"softcap"}));
  EXPECT_TRUE(MatchesReference(request, region.Attention(request, first)));

  server.device().Hold();
  std::promise<Answer> answer;
  const CallHandle call = region.AttentionAsync(
      request, first, [&](Answer ended) { answer.set_value(std::move(ended)); });
  server.device().WaitUntilHolding(1);
  EXPECT_TRUE(is_refused());
  call.Cancel();
  EXPECT_TRUE(FailsWith(answer.get_future().get().status(), absl::StatusCode::kCancelled));
  server.device().Release();
  EXPECT_TRUE(is_refused());
  EXPECT_TRUE(MatchesReference(request, region.Attention(request, second)));
}

}  // namespace
}  // namespace attnd::testing
