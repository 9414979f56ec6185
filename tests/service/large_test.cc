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

TEST_F(Large, SoftmaxAndItsMaskTravelInChunksAndAreSampled) {
  // 64 MiB of copies of one row.
  v1::SoftmaxRequest request = NormalSoftmax(v1::DTYPE_FLOAT32, {1, 1 << 14});
  *request.mutable_mask() = RandomMask(v1::DTYPE_BOOL, {1 << 14});
  const SoftmaxAnswer row = server.Call(request);
  ASSERT_TRUE(MatchesReference(request, row));
  absl::Cord x;
  absl::Cord out;
  for (int i = 0; i < 1024; ++i) x.Append(request.x().data()), out.Append(row->out().data());
  request.mutable_x()->set_shape(0, 1024);
  request.mutable_x()->set_data(x);
  request.set_verify(true);
  const SoftmaxAnswer answer = server.Call(request);
  ASSERT_EQ(answer.status(), absl::OkStatus());
  EXPECT_TRUE(answer->out().data() == out);
  EXPECT_TRUE(answer->verification().passed());
  EXPECT_EQ(answer->verification().rows_total(), 1024);
  EXPECT_LT(answer->verification().rows_checked(), 1024);
}

TEST_F(Large, GatedDeltaStatesTravelInChunks) {
  // The states alone are 64 MiB, so without initial ones only the reply needs chunks.
  v1::GatedDeltaRequest request = NormalGatedDelta({.layout = v1::LAYOUT_BHLD,
                                                    .lens = std::vector(64, 2),
                                                    .q_heads = 1,
                                                    .v_heads = 4,
                                                    .key_size = 256});
  *request.mutable_token_mask() = RandomMask(v1::DTYPE_BOOL, {64, 2});
  EXPECT_TRUE(MatchesReference(request, server.Call(request)));
  request.clear_initial_state();
  EXPECT_TRUE(MatchesReference(request, server.Call(request)));
}

TEST_F(Large, VerifySamplesHeadsAndColumnsOfAGatedDelta) {
  v1::GatedDeltaRequest request =
      NormalGatedDelta({.lens = {2000, 1500}, .q_heads = 8, .key_size = 128, .value_size = 100});
  request.set_verify(true);
  const GatedDeltaAnswer answer = server.Call(request);
  ASSERT_EQ(answer.status(), absl::OkStatus());
  EXPECT_TRUE(answer->verification().passed());
  EXPECT_EQ(answer->verification().rows_total(), 28000);
  EXPECT_GT(answer->verification().rows_checked(), 0);
  EXPECT_LT(answer->verification().rows_checked(), 28000);
}

}  // namespace
}  // namespace attnd::testing
