#include "attnd/merge.h"

#include <cfloat>
#include <cmath>
#include <vector>

#include "gmock/gmock.h"
#include "tests/support/host_layer.h"
#include "tests/support/test_server.h"

namespace attnd::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::FloatEq;
using ::testing::IsNan;

// Rows of one head of size 1.
v1::AttentionReply Part(const std::vector<float>& out, const std::vector<float>& lse) {
  v1::AttentionReply part;
  *part.mutable_out() = TensorFromFloats(v1::DTYPE_FLOAT32, {std::ssize(out), 1, 1}, out);
  *part.mutable_lse() = TensorFromFloats(v1::DTYPE_FLOAT32, {std::ssize(lse), 1}, lse);
  return part;
}

TEST(Merge, WeighsEachPartByItsLse) {
  // 1 key against 3, scores too large for exp, and what a mask of -FLT_MAX leaves.
  const v1::AttentionReply merged = Merge({Part({0, 2, 2}, {0, 1000, -FLT_MAX}),
                                           Part({4, 4, 4}, {std::log(3.0F), 1000, -FLT_MAX})})
                                        .value();
  EXPECT_THAT(Floats(merged.out()), ElementsAre(FloatEq(3), 3, 3));
  EXPECT_THAT(Floats(merged.lse()),
              ElementsAre(FloatEq(std::log(4.0F)), FloatEq(1000 + std::log(2.0F)), -FLT_MAX));
}

TEST(Merge, EmptyRowsCountForNothingAndNanIsNotHidden) {
  const v1::AttentionReply merged =
      Merge({Part({kNan, 0, 1}, {-kInf, -kInf, kNan}), Part({7, 0, 1}, {2, -kInf, 0})}).value();
  EXPECT_THAT(Floats(merged.out()), ElementsAre(7, 0, IsNan()));
  EXPECT_THAT(Floats(merged.lse()), ElementsAre(2, -kInf, IsNan()));
  EXPECT_THAT(Floats(Merge({Part({}, {})}).value().out()), ElementsAre());
}

TEST(Merge, AnLseOfPlusInfinityMarksAnEmptyRow) {
  const v1::AttentionReply merged =
      Merge({Part({kNan, 0, kInf}, {kInf, kInf, kInf}), Part({7, 3, kNan}, {2, 1, kInf})}).value();
  EXPECT_THAT(Floats(merged.out()), ElementsAre(7, 3, 0));
  EXPECT_THAT(Floats(merged.lse()), ElementsAre(2, 1, -kInf));
}

TEST(Merge, ShardsOfACausalContextWithOneSinkGiveTheWhole) {
  FakeServer server;
  for (const v1::DType dtype : {v1::DTYPE_FLOAT32, v1::DTYPE_FLOAT16, v1::DTYPE_BFLOAT16}) {
    Request whole = NormalStep(30, 1, {.dtype = dtype, .value_size = 24});
    Assign(whole.mutable_sinks(), {1, -1});
    std::vector<v1::AttentionReply> parts;
    for (const int32_t first : {0, 10, 20}) {
      Request shard = whole;
      *shard.mutable_k() = Rows(whole.k(), first, 10);
      *shard.mutable_v() = Rows(whole.v(), first, 10);
      shard.set_kv_lens(0, 10);
      shard.add_q_offsets(-first);
      if (first != 10) shard.clear_sinks();
      parts.push_back(server.Attend(shard).value());
    }
    EXPECT_TRUE(MatchesReference(whole, Merge(parts)));
  }
}

TEST(Merge, RefusesPartsThatDoNotGoTogether) {
  const v1::AttentionReply good = Part({1, 2}, {0, 0});
  EXPECT_TRUE(IsInvalid(Merge({}), {"parts"}));
  EXPECT_TRUE(IsInvalid(Merge({v1::AttentionReply()}), {"parts[0].out"}));
  EXPECT_TRUE(IsInvalid(Merge({good, Part({1}, {0})}), {"parts[1].out", "[1, 1, 1]", "[2, 1, 1]"}));
  EXPECT_TRUE(IsInvalid(Merge({Part({1, 2}, {0})}), {"parts[0].lse", "[1, 1]", "[2, 1]"}));
  v1::AttentionReply bad = good;
  bad.clear_lse();
  EXPECT_TRUE(IsInvalid(Merge({good, bad}), {"parts[1]", "return_lse"}));
  bad = good;
  bad.mutable_out()->set_data("abc");
  EXPECT_TRUE(IsInvalid(Merge({good, bad}), {"parts[1].out", "3", "8"}));
  *bad.mutable_out() = TensorFromFloats(v1::DTYPE_FLOAT16, {2, 1, 1}, {1, 2});
  EXPECT_TRUE(IsInvalid(Merge({good, bad}), {"parts[1].out", "float16", "float32"}));
}

}  // namespace
}  // namespace attnd::testing
