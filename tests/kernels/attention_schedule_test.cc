#include "kernels/attention_schedule.h"

#include <array>
#include <limits>
#include <set>
#include <span>
#include <tuple>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "kernels/attention_splits.h"

namespace attnd {
namespace {

using ::testing::ElementsAre;
using ::testing::Field;

constexpr AttentionShape kShape = {DType::kFloat16, 8, 2, 64, 64};
constexpr AttentionShape kOneHead = {DType::kFloat16, 1, 1, 64, 64};

TEST(AttentionSchedule, CoversEveryQueryOfEveryHeadOnce) {
  const AttentionTraits traits = {.tile = {.queries = 16, .heads = 2}};
  const std::vector<AttentionSequence> sequences = {
      {.q_len = 33, .kv_len = 0}, {.q_len = 0, .kv_len = 9}, {.q_len = 16, .kv_len = 1 << 20}};
  const AttentionSchedule schedule = ScheduleAttention(kShape, traits, sequences);

  std::set<std::tuple<int, int, int>> distinct;
  for (const AttentionTile& tile : schedule.tiles) {
    EXPECT_LT(tile.first_query, sequences[tile.sequence].q_len);
    EXPECT_EQ(tile.first_query % 16, 0);
    EXPECT_THAT(tile.first_head, ::testing::AnyOf(0, 2, 4, 6));
    distinct.emplace(tile.sequence, tile.first_query, tile.first_head);
  }
  EXPECT_EQ(distinct.size(), (3 + 0 + 1) * 4);
  EXPECT_EQ(schedule.tiles.size(), distinct.size());
  EXPECT_EQ(CountTiles(kShape, traits, sequences[0]), 3 * 4);
}

TEST(AttentionSchedule, TheLongestCausalTilesGoFirst) {
  const std::vector<AttentionSequence> sequences = {{.q_len = 30, .kv_len = 30, .window_right = 0}};
  const auto from = [](int query) { return Field(&AttentionTile::first_query, query); };
  EXPECT_THAT(ScheduleAttention(kOneHead, {.tile = {.queries = 10}}, sequences).tiles,
              ElementsAre(from(20), from(10), from(0)));
}

TEST(AttentionSchedule, NearlyEqualTilesStayBesideThoseThatReadTheSameKeys) {
  const AttentionSequence extend = {.q_len = 20, .kv_len = 500, .q_offset = 480, .window_right = 0};
  const auto of = [](int head) { return Field(&AttentionTile::first_head, head); };
  EXPECT_THAT(ScheduleAttention(kShape, {.tile = {.queries = 10, .heads = 4}}, {&extend, 1}).tiles,
              ElementsAre(of(0), of(0), of(4), of(4)));
}

TEST(AttentionSchedule, LongWorkIsCutIntoLaunchesThatFillTheDevice) {
  // Two workers get through 10 of these tiles in 5.5 ms, and 8 in less than a launch's 5 ms.
  const AttentionTraits traits = {.concurrent_tiles = 2, .seconds_per_tile = 1.1e-3};
  const std::vector<AttentionSequence> sequences = {{.q_len = 25, .kv_len = 1}};
  const auto of = [](int tiles) { return Field(&AttentionSchedule::Launch::tile_count, tiles); };
  EXPECT_THAT(ScheduleAttention(kOneHead, traits, sequences).launches,
              ElementsAre(of(10), of(10), of(5)));
}

TEST(AttentionSchedule, OnlyTheKeysInTheWindowAreSplitAndEachRowIsMergedOnce) {
  const AttentionTraits traits = {.tile = {.queries = 4, .heads = 4}, .split_keys = 128};
  // The query sees keys 249 to 499, which lie in the second to fourth pieces.
  AttentionSequence sequence = {.q_len = 1, .kv_len = 500, .q_offset = 499, .window_left = 250};
  Splitter(kShape, traits, {}).Split(sequence);
  EXPECT_EQ(sequence.splits(), 3);
  EXPECT_EQ(sequence.InSplit(sequence.Window(0), 0).size(), 256 - 249);
  EXPECT_EQ(sequence.InSplit(sequence.Window(0), 2).size(), 500 - 384);
  EXPECT_EQ(PartBytes(kShape, sequence), 8 * 3 * (64 + 8) * 4);

  const AttentionSchedule schedule = ScheduleAttention(kShape, traits, {&sequence, 1});
  ASSERT_EQ(schedule.launches.size(), 2);
  EXPECT_EQ(schedule.launches[0].tile_count, 2 * 3);
  EXPECT_EQ(schedule.launches[1].phase, AttentionPhase::kMerge);
  EXPECT_EQ(schedule.launches[1].tile_count, 8);
  EXPECT_EQ(CountTiles(kShape, traits, sequence), schedule.tiles.size());
}

TEST(AttentionSchedule, ShortLastSplitsComeAfterLongerOnesOfOtherSequences) {
  // Each whole split is a group of its own.
  constexpr int32_t kSplit = 1 << 16;
  std::vector<AttentionSequence> sequences = {{.q_len = 1, .kv_len = 2 * kSplit + 10},
                                              {.q_len = 1, .kv_len = 2 * kSplit - 10},
                                              {.q_len = 1, .kv_len = 1000}};
  for (AttentionSequence& sequence : sequences) sequence.SplitEvery(kSplit);
  const auto of = [](int index, int split) { return ::testing::FieldsAre(index, 0, 0, split); };
  const AttentionSchedule schedule = ScheduleAttention(kOneHead, {}, sequences);
  EXPECT_THAT(std::span(schedule.tiles).first(6),
              ElementsAre(of(0, 0), of(0, 1), of(1, 0), of(1, 1), of(2, 0), of(0, 2)));
}

TEST(AttentionSchedule, ALastGroupTooSmallToFillTheDeviceJoinsTheOneBefore) {
  // Each head's keys are enough for a group.
  constexpr int32_t kKeys = 1 << 16;
  const AttentionSequence sequence = {.q_len = kKeys, .kv_len = kKeys, .window_right = 0};
  const auto heads_in_order = [&](int32_t workers) {
    const AttentionTraits traits = {.tile = {.queries = kKeys / 3 + 1},
                                    .concurrent_tiles = workers};
    std::vector<int32_t> heads;
    for (const AttentionTile& tile :
         ScheduleAttention({DType::kFloat16, 3, 3, 64, 64}, traits, {&sequence, 1}).tiles) {
      heads.push_back(tile.first_head);
    }
    return heads;
  };
  EXPECT_THAT(heads_in_order(1), ElementsAre(0, 0, 0, 1, 1, 1, 2, 2, 2));
  EXPECT_THAT(heads_in_order(2), ElementsAre(0, 0, 0, 1, 2, 1, 2, 1, 2));
}

TEST(AttentionSchedule, ALaunchThatIsHalfFullEndsAfterShortTiles) {
  // Each head's keys are a group of their own, whose three tiles take 2, 1.8 and 0.9 ms.
  constexpr int32_t kKeys = 1 << 16;
  const AttentionTraits traits = {.tile = {.queries = kKeys * 45 / 100 + 1},
                                  .seconds_per_key = 2e-3 / kKeys};
  const AttentionSequence sequence = {.q_len = kKeys, .kv_len = kKeys, .window_right = 0};
  const auto of = [](int tiles) { return Field(&AttentionSchedule::Launch::tile_count, tiles); };
  EXPECT_THAT(ScheduleAttention({DType::kFloat16, 2, 2, 64, 64}, traits, {&sequence, 1}).launches,
              ElementsAre(of(3), of(3)));
}

TEST(AttentionSchedule, AMaskIsClassifiedOnceForTheTilesThatBroadcastIt) {
  const AttentionTraits traits = {.tile = {.queries = 100, .heads = 2}, .classified_keys = 16};
  // Three query tiles, and 512 keys to a word.
  const auto words = [&](int32_t mask_heads, int64_t row_stride, int32_t keys) {
    const AttentionSequence sequence = {
        .q_len = 201,
        .kv_len = keys,
        .mask = {.heads = mask_heads, .row_stride = row_stride, .column_stride = 1}};
    const AttentionSchedule schedule = ScheduleAttention(kShape, traits, {&sequence, 1});
    EXPECT_EQ(CountTiles(kShape, traits, sequence), schedule.tiles.size());
    const auto [phase, count] = schedule.launches.front();
    const int32_t classified = phase == AttentionPhase::kClassify ? count : 0;
    EXPECT_EQ(MaskClassBytes(traits, sequence), 16 * classified);
    return classified;
  };
  EXPECT_EQ(words(1, 1024, 513), 3 * 2);
  EXPECT_EQ(words(8, 1024, 512), 4 * 3);
  EXPECT_EQ(words(2, 0, 512), 1);
  EXPECT_EQ(words(1, 1024, 256), 0);
}

TEST(AttentionSchedule, SequencesThatReadOneMaskAlikeHaveItClassifiedOnce) {
  const AttentionTraits traits = {.tile = {.queries = 100, .heads = 2}, .classified_keys = 16};
  const std::array<int, 2> masks = {};
  const AttentionSequence first = {
      .q_len = 201,
      .kv_len = 512,
      .mask = {.data = masks.data(), .dtype = DType::kBool, .row_stride = 512, .column_stride = 1}};
  const auto words = [&](auto change) {
    std::vector sequences(2, first);
    sequences[1].mask_batch = 1;
    change(sequences[0], sequences[1]);
    sequences[1].shares_mask_classes = CanShareMaskClasses(traits, sequences[0], sequences[1]);
    return ScheduleAttention(kShape, traits, sequences).launches.front().tile_count;
  };
  EXPECT_EQ(words([](auto& /*a*/, auto& b) { b.scale = 2; }), 3);
  EXPECT_EQ(words([&](auto& /*a*/, auto& b) { b.mask.data = &masks[1]; }), 6);
  EXPECT_EQ(words([](auto& /*a*/, auto& b) { b.kv_len = 500; }), 6);
  EXPECT_EQ(words([](auto& /*a*/, auto& b) { b.window_right = 0; }), 6);
  const auto give_each_its_batch = [](auto& a, auto& b) {
    a.mask.batches = 2;
    a.mask.batch_stride = 201 * 512;
    b.mask = a.mask;
  };
  EXPECT_EQ(words(give_each_its_batch), 6);
}

TEST(AttentionSchedule, SequencesThatShareABiasGoThroughEachHeadTogether) {
  constexpr AttentionShape kTwoHeads = {DType::kFloat16, 2, 2, 64, 64};
  const int bias = 0;
  const AttentionSequence sequence = {
      .q_len = 2,
      .kv_len = 2,
      .mask = {.data = &bias, .dtype = DType::kFloat16, .heads = 2, .row_stride = 8}};
  const auto of = [](int index, int head) { return ::testing::FieldsAre(index, 0, head, 0); };
  EXPECT_THAT(
      ScheduleAttention(kTwoHeads, {.tile = {.queries = 2}}, std::vector(2, sequence)).tiles,
      ElementsAre(of(0, 0), of(1, 0), of(0, 1), of(1, 1)));
}

TEST(AttentionSchedule, TheEstimateFollowsTheVisibleKeys) {
  const AttentionTraits traits = {.concurrent_tiles = 4, .seconds_per_key = 1};
  AttentionSequence sequence = {.q_len = 1000, .kv_len = 1000};
  EXPECT_DOUBLE_EQ(EstimateSeconds(kOneHead, traits, sequence), 1000.0 * 1000 / 4);
  sequence.window_right = 0;
  EXPECT_NEAR(EstimateSeconds(kOneHead, traits, sequence), 1000.0 * 1001 / 2 / 4, 500);
}

TEST(AttentionSchedule, AShortTilePaysOnlyForItsOwnRows) {
  const AttentionTraits traits = {
      .tile = {.queries = 256}, .seconds_per_row = 1, .seconds_per_score = 1};
  EXPECT_DOUBLE_EQ(EstimateSeconds(kOneHead, traits, {.q_len = 2, .kv_len = 10}), 2 + 2 * 10);
}

TEST(AttentionSequence, WindowsDoNotOverflowAtExtremeOffsets) {
  constexpr int32_t kMax = std::numeric_limits<int32_t>::max();
  AttentionSequence sequence = {.kv_len = 10, .q_offset = kMax, .window_right = kMax};
  EXPECT_EQ(sequence.Window(5).size(), 10);
  sequence.window_left = kMax;
  EXPECT_EQ(sequence.Window(5).begin, 5);
  sequence.q_offset = -kMax;
  EXPECT_EQ(sequence.Window(5).end, 6);
}

}  // namespace
}  // namespace attnd
