#include <array>
#include <cmath>
#include <string>
#include <vector>

#include "server/ops/attention/query_order.h"
#include "tests/engine/engine_fixture.h"

namespace attnd::ops {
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

TEST(QueryOrder, ForksWithTheSameOptionsLieSideBySide) {
  const std::vector<std::vector<int32_t>> tables = {{1, 2}, {1, 3}, {1, 4}, {1, 5}, {0, 6}};
  QueryOrder order;
  for (int32_t job = 0; job < std::ssize(tables); ++job) {
    order.Add({job, {.count = 1}, tables[job], {.split_keys = job % 2 == 0 ? 128 : 256}});
  }
  order.Arrange();
  std::vector<int32_t> jobs;
  for (const QueryOrder::Step* step : order.by_row()) jobs.push_back(step->job);
  EXPECT_EQ(jobs, (std::vector{4, 0, 2, 1, 3}));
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
  EXPECT_NEAR(operation.work->CostOn(fake())->device_bytes, tensors + tables + 1024, 1024);
}

TEST_F(Plan, TheCostIsWhatTheLayoutTakesAndLessMemoryIsAnError) {
  Start(1);
  const absl::Cord payload;
  const std::array payloads = {&payload};
  const auto expect_exact = [&](const Operation& operation) {
    const auto lay_out = [&](int64_t bytes) {
      PlanBuilder builder(payloads, fake().memory().first(bytes));
      EXPECT_EQ(operation.work->Plan(std::array{operation.work.get()}, fake(), builder),
                absl::OkStatus());
      return std::move(builder).Finish().status();
    };
    const int64_t bytes = operation.work->CostOn(fake())->device_bytes;
    EXPECT_EQ(lay_out(bytes), absl::OkStatus());
    EXPECT_EQ(lay_out(bytes - kDeviceAlignment).code(), absl::StatusCode::kInternal);
  };
  for (const AttentionHeader& header : EveryKindOfRequest()) expect_exact(OperationOf(header));
  expect_exact(SoftmaxOf({2000}));
  expect_exact(GatedDeltaOf({3, 400}));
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

TEST_F(Plan, SoftmaxesShareOneLaunchAndReportTheirOwnStrategies) {
  Start(1);
  OccupySlot();
  std::array calls = {Send(SoftmaxOf({3, 7})), Send(SoftmaxOf({0})), Send(SoftmaxOf({2000}))};
  fake().Release();
  std::vector<std::string> strategies;
  for (Pending& call : calls) {
    const Stats stats = call.outcome.get().value().stats;
    EXPECT_EQ(stats.batch_size, 3);
    strategies.push_back(stats.kernel);
  }
  EXPECT_THAT(strategies, ::testing::ElementsAre("reference", "none", "scratch"));
  EXPECT_EQ(fake().launches(), 2);
}

TEST_F(Plan, GatedDeltasShareABatchOnlyWithTheirOwnKernel) {
  batch_limits.seconds = 1;
  Start(1);
  OccupySlot();
  std::array calls = {Send(GatedDeltaOf({5})), Send(GatedDeltaOf({1, 1})),
                      Send(SoftmaxOf({2, 8})), Send(GatedDeltaOf({3, 400})),
                      Send(GatedDeltaOf({1})), Send(GatedDeltaOf({1, 2}))};
  fake().Release();
  std::vector<std::string> batches;
  for (Pending& call : calls) {
    const Stats stats = call.outcome.get().value().stats;
    batches.push_back(stats.kernel + " of " + std::to_string(stats.batch_size));
  }
  EXPECT_THAT(batches, ::testing::ElementsAre("prefill of 3", "decode of 2", "reference of 1",
                                              "segments of 3", "decode of 2", "prefill of 3"));
}

TEST_F(Plan, PaddingAndSharedGatesTakeNoDeviceMemory) {
  Start(1);
  // 100 valid tokens of 10,000. A token is 512 bytes in q, k, v and out, and 2 in beta.
  const TensorSpec heads{DType::kFloat32, {1, 16, 10'000, 8}};
  const auto operation = MakeGatedDelta({.q = heads,
                                         .k = heads,
                                         .v = heads,
                                         .beta = TensorSpec{DType::kFloat16, {1, 1, 10'000}},
                                         .options = {.layout = Layout::kBhld, .lens = {100}}},
                                        limits)
                             .value();
  const int64_t tensors = 100 * (4 * 512 + 2) + 16 * 8 * 8 * 4;
  EXPECT_NEAR(operation.work->CostOn(fake())->device_bytes, tensors + 1024, 1024);
}

}  // namespace
}  // namespace attnd::ops
