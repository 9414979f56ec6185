// Requests and replies larger than gRPC's defaults allow, with default client settings.
#include "tests/support/test_server.h"

namespace attnd::testing {
namespace {

class Large : public ::testing::Test {
 protected:
  void ExpectRight(const RequestSpec& spec) {
    const Request request = NormalRequest(spec);
    // A prime, so that the sample falls at every place in a chunk.
    EXPECT_TRUE(MatchesReference(request, server.Attend(request), /*step=*/13));
  }

  TestServer server{CpuDeviceForTest()};
};

TEST_F(Large, FiveMegabytesEachWay) {
  ExpectRight({.q_lens = {2500}, .kv_lens = {3}, .heads = 1, .key_size = 512});
}

TEST_F(Large, RequestOfTwoHundredMegabytes) {
  ExpectRight({.q_lens = {90000}, .kv_lens = {3}, .heads = 1, .key_size = 576, .value_size = 4});
}

TEST_F(Large, ReplyOfTwoHundredMegabytes) {
  ExpectRight({.q_lens = {90000}, .kv_lens = {3}, .heads = 1, .key_size = 4, .value_size = 576});
}

TEST_F(Large, RepliesAtTheEdgeOfOneMessage) {
  // A row is 2 KiB with its lse, so 32,768 fill a message.
  for (const int32_t rows : {32765, 32766, 32767, 32768}) {
    ExpectRight({.q_lens = {rows}, .kv_lens = {2}, .heads = 1, .key_size = 1, .value_size = 511});
  }
}

TEST_F(Large, VerifySamplesRows) {
  Request request = NormalRequest({.q_lens = {3000}, .kv_lens = {3000}, .key_size = 64});
  request.set_verify(true);
  const Answer answer = server.Attend(request);
  ASSERT_EQ(answer.status(), absl::OkStatus());
  EXPECT_TRUE(answer->verification().passed());
  EXPECT_EQ(answer->verification().rows_total(), 6000);
  EXPECT_GT(answer->verification().rows_checked(), 0);
  EXPECT_LT(answer->verification().rows_checked(), 6000);
}

}  // namespace
}  // namespace attnd::testing
