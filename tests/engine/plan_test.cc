#include <cmath>
#include <string>
#include <vector>

#include "tests/engine/engine_fixture.h"

namespace attnd::engine {
namespace {

using Plan = EngineFixture;

// Four sequences in 4 heads over 2, with sizes 5 and 3 in float16, all of which need padding.
AttentionHeader Ragged(Layout layout, int64_t kv_batches = 4) {
  const auto spec = [&](int32_t batches, int32_t tokens, int32_t heads, int32_t size) {
    const bool packed = layout == Layout::kPacked;
    return TokenTensor{layout, DType::kFloat16, batches, packed ? 4 * tokens : tokens, heads, size}
        .spec();
  };
  return {.q = spec(4, 6, 4, 5),
          .k = spec(kv_batches, 11, 2, 5),
          .v = spec(kv_batches, 11, 2, 3),
          .options = {
              .layout = layout, .q_lens = {6, 0, 2, 3}, .kv_lens = {9, 11, 0, 10}, .verify = true}};
}

std::vector<AttentionHeader> EveryKindOfRequest() {
  std::vector<AttentionHeader> headers = {Ragged(Layout::kPacked),  Ragged(Layout::kPacked),
                                          Ragged(Layout::kBhld),    Ragged(Layout::kBlhd),
                                          Ragged(Layout::kBhld, 1), Ragged(Layout::kBlhd, 1)};
  headers[0].options.alibi_slopes = {0.5, 0.25, 0.125, 1};
  headers[0].options.sinks = {0, 1, 2, -INFINITY};
  headers[1].masks = {.indices = {1, -1, -1, 0},
                      .dtypes = {DType::kBool, DType::kBool},
                      .shapes = {2, 3, 10, 1, 1, 9}};
  headers[2].mask = {DType::kFloat32, {2, 2, 6, 11}};
  headers[2].options.max_bias = 8;
  headers[2].options.return_lse = true;
  headers[3].mask = {DType::kBool, {6, 1}};
  headers[4].mask = {DType::kBFloat16, {4, 1, 1, 11}};
  headers[5].options.causal = true;
  headers[5].options.q_offsets = {-2, 0, 0, 4};
  headers[5].options.return_lse = true;
  return headers;
}

TEST_F(Plan, LayoutsMasksAndOptionsShareOneLaunchAndKeepTheirBits) {
  Start(1);
  const std::vector<AttentionHeader> headers = EveryKindOfRequest();
  OccupySlot();
  std::vector<Pending> together;
  together.reserve(headers.size());
  for (const AttentionHeader& header : headers) together.push_back(Send(header));
  fake().Release();
  for (const Pending& pending : together) pending.outcome.wait();
  EXPECT_EQ(fake().launches(), 2);

  for (size_t i = 0; i < headers.size(); ++i) {
    const Outcome outcome = together[i].outcome.get().value();
    EXPECT_EQ(outcome.stats.batch_size, 6) << i;
    EXPECT_TRUE(outcome.verification->passed) << i;
    EXPECT_EQ(outcome.verification->rows_checked, 11 * 4) << i;
    EXPECT_TRUE(outcome.payload == Call(headers[i]).value().payload) << i;
  }
}

TEST_F(Plan, RowsPastTheLengthsHaveZerosAndAnLseOfMinusInfinity) {
  Start(1);
  AttentionHeader header = SelfAttention(2, 1, 1);
  header.options = {.q_lens = {1}, .return_lse = true};
  const std::string reply(Call(header).value().payload);
  ASSERT_EQ(reply.size(), 16);
  EXPECT_NE(LoadFloat(DType::kFloat32, reply.data(), 0), 0);
  EXPECT_EQ(LoadFloat(DType::kFloat32, reply.data(), 1), 0);
  EXPECT_TRUE(std::isfinite(LoadFloat(DType::kFloat32, reply.data(), 2)));
  EXPECT_EQ(LoadFloat(DType::kFloat32, reply.data(), 3), -INFINITY);
}

TEST_F(Plan, PaddingSharedKeysAndBroadcastMasksTakeNoDeviceMemory) {
  Start(1);
  // 1,000 rows of 100 with one valid query each, and one prefix of 1,000 keys. A head is 512 bytes.
  const TensorSpec keys{DType::kFloat32, {1, 2000, 1, 128}};
  const auto operation = OperationOf({.q = {DType::kFloat32, {1000, 100, 1, 128}},
                                      .k = keys,
                                      .v = keys,
                                      .mask = TensorSpec{DType::kBool, {2000}},
                                      .options = {.layout = Layout::kBlhd,
                                                  .q_lens = std::vector(1000, 1),
                                                  .kv_lens = std::vector(1000, 1000)}});
  const int64_t tensors = 4 * 1000 * 512;
  const int64_t tables = 1000 * (sizeof(AttentionSequence) + sizeof(AttentionTile));
  EXPECT_NEAR(operation->CostOn(fake()).device_bytes, tensors + tables + 1024, 1024);
}

TEST_F(Plan, LseTakesDeviceMemoryOnlyWhenAskedFor) {
  Start(1);
  AttentionHeader header = SelfAttention(32);
  const int64_t without = Call(header).value().stats.device_bytes;
  header.options.return_lse = true;
  EXPECT_EQ(Call(header).value().stats.device_bytes, without + 32 * 2 * 4);
}

TEST_F(Plan, RequestWithNoQueriesNeverReachesTheDevice) {
  Start(1);
  const TensorSpec empty{DType::kFloat32, {limits.sequences, kMaxHeads, 0, 576}};
  Pending pending = Send(
      {.q = empty, .k = empty, .v = empty, .options = {.layout = Layout::kBhld, .verify = true}});
  EXPECT_TRUE(pending.outcome.get().value().verification->passed);
  EXPECT_EQ(engine->load().in_flight_bytes, 0);
  EXPECT_EQ(fake().uploads(), 0);
}

}  // namespace
}  // namespace attnd::engine
