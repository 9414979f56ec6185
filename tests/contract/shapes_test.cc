// Shapes that attention kernels are known to get wrong, and what a reply reports.
#include <utility>
#include <vector>

#include "tests/contract/contract.h"

namespace attnd::testing {
namespace {

TEST_P(AttentionContract, EmptyInputsGiveEmptyOrZeroOutputs) {
  using Lens = std::vector<int32_t>;
  for (const v1::Layout layout : kLayouts) {
    for (const auto& [q_lens, kv_lens] : std::vector<std::pair<Lens, Lens>>{{{1, 2, 1}, {0, 2, 0}},
                                                                            {{0, 3}, {2, 3}},
                                                                            {{0, 3}, {0, 3}},
                                                                            {{0}, {4}},
                                                                            {{4}, {0}},
                                                                            {{0, 0}, {0, 0}},
                                                                            {{}, {}}}) {
      EXPECT_TRUE(IsRight(Normal(
          {.layout = layout, .q_lens = q_lens, .kv_lens = kv_lens, .heads = 8, .kv_heads = 2})))
          << v1::Layout_Name(layout) << ::testing::PrintToString(std::pair(q_lens, kv_lens));
    }
    EXPECT_TRUE(
        IsRight(Normal({.layout = layout, .q_lens = {0}, .kv_lens = {0}, .spare_rows = 3})));
  }
}

TEST_P(AttentionContract, LengthsDefaultToWholeRows) {
  for (const v1::Layout layout : {v1::LAYOUT_BHLD, v1::LAYOUT_BLHD}) {
    Request request = Normal({.layout = layout, .q_lens = {3, 9}, .kv_lens = {11, 6}});
    request.set_causal(true);
    request.clear_q_lens();
    EXPECT_TRUE(IsRight(request));
    request.clear_kv_lens();
    EXPECT_TRUE(IsRight(request));
  }
}

TEST_P(AttentionContract, MaskRowsNeedNotBeAligned) {
  for (const int32_t keys : {43, 361}) {
    Request request =
        Normal({.layout = v1::LAYOUT_BHLD, .q_lens = {19, 19}, .kv_lens = {keys, keys}});
    for (const v1::DType mask : kMaskDTypes) {
      *request.mutable_mask() = RandomMask(mask, {2, 2, 19, keys});
      EXPECT_TRUE(IsRight(request)) << keys << " keys, " << v1::DType_Name(mask);
    }
  }
}

TEST_P(AttentionContract, EachMaskAxisMayBeOneOrFull) {
  Request request = Normal({.layout = v1::LAYOUT_BHLD,
                            .q_lens = {9, 9},
                            .kv_lens = {21, 21},
                            .heads = 8,
                            .kv_heads = 2});
  for (const v1::DType mask : kMaskDTypes) {
    for (uint32_t axes = 0; axes < 16; ++axes) {
      const auto size = [&](int axis, int64_t full) { return (axes >> axis & 1) != 0 ? full : 1; };
      const std::vector<int64_t> shape = {size(0, 2), size(1, 8), size(2, 9), size(3, 21)};
      *request.mutable_mask() = RandomMask(mask, shape, axes);
      EXPECT_TRUE(IsRight(request)) << v1::DType_Name(mask) << ::testing::PrintToString(shape);
    }
  }
}

TEST_P(AttentionContract, MaskBatchesAndHeadsMayBeDivisorsOrLeftOut) {
  Request request = Normal({.layout = v1::LAYOUT_BLHD,
                            .q_lens = {9, 4, 9, 7},
                            .kv_lens = {21, 21, 8, 17},
                            .heads = 8,
                            .kv_heads = 2});
  for (const v1::DType mask : {v1::DTYPE_BOOL, dtype()}) {
    for (const std::vector<int64_t>& shape : std::vector<std::vector<int64_t>>{
             {4, 2, 9, 21}, {1, 4, 9, 21}, {2, 4, 1, 21}, {2, 9, 21}, {9, 21}, {21}, {}}) {
      *request.mutable_mask() = RandomMask(mask, shape);
      EXPECT_TRUE(IsRight(request)) << v1::DType_Name(mask) << ::testing::PrintToString(shape);
    }
  }
}

TEST_P(AttentionContract, SequencesMayShareAListedMaskOrHaveNone) {
  Request request = Normal({.q_lens = {3, 6, 3, 2, 5}, .kv_lens = {11, 9, 11, 4, 9}});
  // The first has an odd number of bytes, so the floats after it are not aligned.
  *request.mutable_masks() =
      PackMaskList({RandomMask(v1::DTYPE_BOOL, {1, 3, 1}),
                    RandomMask(v1::DTYPE_FLOAT32, {2, 3, 11}), RandomMask(v1::DTYPE_FLOAT16, {9})},
                   {1, 2, 1, -1, 2})
          .value();
  EXPECT_TRUE(IsRight(request));
}

TEST_P(AttentionContract, AHugeScoreOutweighsAFiniteMaskThatTheBatchShares) {
  // Large enough for a GPU to skip tiles where the mask outweighs every score.
  constexpr int32_t kQueries = 512;
  constexpr int32_t kKeys = 1024;
  std::vector<float> mask(size_t{kQueries} * kKeys);
  for (size_t i = 0; i < mask.size(); ++i) mask[i] = i % kKeys < 200 ? 0 : -1e4F;
  for (const int64_t huge : {0, 1}) {
    Request request = Normal({.layout = v1::LAYOUT_BHLD,
                              .q_lens = {kQueries, kQueries},
                              .kv_lens = {kKeys, kKeys},
                              .kv_heads = 1});
    *request.mutable_mask() = TensorFromFloats(v1::DTYPE_FLOAT32, {kQueries, kKeys}, mask);
    FillTokens(*request.mutable_q(), request.layout(), 10,
               [&](int64_t batch, int64_t /*query*/) { return batch == huge; });
    FillTokens(*request.mutable_k(), request.layout(), 1000,
               [&](int64_t batch, int64_t key) { return batch == huge && key == kKeys - 1; });
    EXPECT_TRUE(IsRight(request, 7)) << "sequence " << huge;
  }
}

TEST_P(AttentionContract, TakesMoreSequencesThanAGridHasRows) {
  const std::vector<int32_t> ones(65536, 1);
  EXPECT_TRUE(IsRight(Normal({.q_lens = ones, .kv_lens = ones, .heads = 1, .key_size = 8})));
}

TEST_P(AttentionContract, TakesAnyHeadSize) {
  for (const auto& [key_size, value_size] : std::vector<std::pair<int, int>>{{1, 1},
                                                                             {8, 8},
                                                                             {40, 40},
                                                                             {64, 64},
                                                                             {72, 72},
                                                                             {80, 80},
                                                                             {96, 96},
                                                                             {112, 112},
                                                                             {128, 128},
                                                                             {256, 256},
                                                                             {512, 512},
                                                                             {192, 128},
                                                                             {576, 512},
                                                                             {3, 575},
                                                                             {257, 5}}) {
    Request request = Normal({.q_lens = {17, 3},
                              .kv_lens = {33, 131},
                              .kv_heads = 1,
                              .key_size = key_size,
                              .value_size = value_size});
    request.set_causal(true);
    EXPECT_TRUE(IsRight(request)) << key_size << "/" << value_size;
  }
}

TEST_P(AttentionContract, LongSequencesStayAccurate) {
  const int32_t length = backend().long_length;
  Request request =
      Normal({.q_lens = {length}, .kv_lens = {length}, .heads = 4, .kv_heads = 2, .key_size = 64});
  request.set_causal(true);
  EXPECT_TRUE(IsRight(request, /*step=*/31));
  EXPECT_TRUE(
      IsRight(Normal({.q_lens = {3}, .kv_lens = {16 * length}, .kv_heads = 1, .key_size = 32})));
}

TEST_P(AttentionContract, ReplyHoldsOnlyWhatWasAskedFor) {
  Request request = Normal();
  const Answer with_lse = Attend(request);
  request.set_return_lse(false);
  const Answer without = Attend(request);
  ASSERT_TRUE(with_lse.ok() && without.ok());
  EXPECT_FALSE(without->has_lse());
  EXPECT_FALSE(without->has_verification());
  EXPECT_TRUE(without->out().data() == with_lse->out().data());
}

TEST_P(AttentionContract, StatsDescribeTheBatch) {
  const Request request = Normal({.q_lens = {50}, .kv_lens = {60}});
  const Answer answer = Attend(request);
  ASSERT_EQ(answer.status(), absl::OkStatus());
  const v1::Stats& stats = answer->stats();
  EXPECT_NE(stats.kernel(), "");
  EXPECT_EQ(stats.batch_size(), 1);
  EXPECT_GE(stats.queue_seconds(), 0);
  EXPECT_GT(stats.copy_seconds(), 0);
  EXPECT_GT(stats.compute_seconds(), 0);
  EXPECT_GE(stats.device_bytes(), 2 * (request.q().data().size() + request.k().data().size()));
}

TEST_P(AttentionContract, VerifyReportsTheErrorAndChangesNoBit) {
  for (const v1::Layout layout : kLayouts) {
    Request request =
        Normal({.layout = layout, .q_lens = {9, 4}, .kv_lens = {30, 41}, .spare_rows = 2});
    request.set_causal(true);
    ExpectVerified(request, Tolerance(dtype()), /*rows=*/26);
  }
}

}  // namespace
}  // namespace attnd::testing
