#include "kernels/attention_schedule.h"

#include <array>
#include <limits>
#include <set>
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

int32_t SplitKeys(const Splitter& splitter, AttentionSequence sequence) {
  splitter.Split(sequence);
  return sequence.split_keys;
}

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

TEST(AttentionSchedule, ManyQueriesOrFewKeysAreNotSplit) {
  const AttentionTraits traits = {.split_keys = 128};
  EXPECT_EQ(SplitKeys(Splitter(kShape, traits, {}), {.q_len = 128, .kv_len = 129}), 128);
  EXPECT_EQ(SplitKeys(Splitter(kShape, traits, {}), {.q_len = 129, .kv_len = 129}), 0);
  EXPECT_EQ(SplitKeys(Splitter(kShape, traits, {}), {.q_len = 1, .kv_len = 128}), 0);
}

// Of `sequences` with one query each, beside those of `more`, for 100 workers of one head each.
int32_t FittedSplitKeys(int sequences, int32_t keys,
                        const std::vector<AttentionSequence>& more = {}) {
  const AttentionTraits traits = {.concurrent_tiles = 100, .split_keys = 64, .fits_splits = true};
  const AttentionSequence step = {.q_len = 1, .kv_len = keys};
  AttentionExtent extent;
  for (int i = 0; i < sequences; ++i) extent.Add(step);
  for (const AttentionSequence& other : more) extent.Add(other);
  return SplitKeys(Splitter(kOneHead, traits, extent), step);
}

TEST(Splitter, SplitsFillTheLastWaveAndNoMore) {
  EXPECT_EQ(FittedSplitKeys(1, 640'000), 6400);
  EXPECT_EQ(FittedSplitKeys(50, 640'000), 320'000);
  EXPECT_EQ(FittedSplitKeys(100, 640'000), 0);
  // Two waves, one of them half empty, become three of half the length.
  EXPECT_EQ(FittedSplitKeys(150, 640'000), 320'000);
  EXPECT_EQ(FittedSplitKeys(1, 300), 0);
}

TEST(Splitter, StepsThatCouldShareATileHaveShortSplitsThatForksHaveInCommon) {
  const AttentionTraits traits = {.tile = {16, 4},
                                  .concurrent_tiles = 264,
                                  .split_keys = 64,
                                  .fits_splits = true,
                                  .busy_share = 0.4};
  const auto split_keys = [&](int sequences, int32_t keys) {
    const AttentionSequence step = {.q_len = 1, .kv_len = keys};
    AttentionExtent extent;
    for (int i = 0; i < sequences; ++i) extent.Add(step);
    return SplitKeys(Splitter({DType::kFloat16, 32, 8, 128, 128}, traits, extent), step);
  };
  EXPECT_EQ(split_keys(1, 33'000), 2048);
  EXPECT_EQ(split_keys(1, 36'000), 2048);
  EXPECT_EQ(split_keys(64, 33'000), 4096);
}

TEST(Splitter, ALongStepAmongShortOnesIsSplitIntoAFewTilesForEachWorker) {
  const int32_t length =
      FittedSplitKeys(1, 640'000, std::vector<AttentionSequence>(999, {.q_len = 1, .kv_len = 10}));
  EXPECT_LE(length, 640'000 / 100);
  EXPECT_GE(length, 640'000 / 100 / 8);
}

TEST(Splitter, AFewRaggedSequencesWithLargePartsTakeOneWave) {
  const AttentionTraits traits = {
      .tile = {18, 7}, .concurrent_tiles = 132, .split_keys = 64, .fits_splits = true};
  std::vector<AttentionSequence> sequences = {{.q_len = 119, .kv_len = 19'000},
                                              {.q_len = 119, .kv_len = 12'000},
                                              {.q_len = 119, .kv_len = 4000}};
  AttentionExtent extent;
  for (const AttentionSequence& sequence : sequences) extent.Add(sequence);
  const Splitter splitter({DType::kFloat16, 14, 2, 128, 128}, traits, extent);
  int tiles = 0;
  for (AttentionSequence& sequence : sequences) {
    splitter.Split(sequence);
    tiles += 2 * 7 * sequence.splits();
  }
  EXPECT_LE(tiles, 132);
  EXPECT_GT(tiles, 100);
}

TEST(Splitter, RaggedSequencesWithLargePartsAreSplitOnlyIfOneIsFarLonger) {
  const AttentionTraits traits = {
      .tile = {18, 7}, .concurrent_tiles = 132, .split_keys = 64, .fits_splits = true};
  const auto split_keys = [&](int32_t keys) {
    const AttentionSequence longest = {.q_len = 17, .kv_len = keys};
    AttentionExtent extent;
    for (const AttentionSequence& each :
         {longest, {.q_len = 16, .kv_len = 1850}, {.q_len = 13, .kv_len = 1500}}) {
      extent.Add(each);
    }
    return SplitKeys(Splitter({DType::kFloat16, 112, 16, 256, 256}, traits, extent), longest);
  };
  EXPECT_EQ(split_keys(2048), 0);
  EXPECT_NE(split_keys(20'000), 0);
}

TEST(Splitter, RaggedTilesThatArithmeticHoldsUpAreSplitToFillTheDevice) {
  const auto split_keys = [](double seconds_per_key) {
    const AttentionTraits traits = {.tile = {128, 3},
                                    .concurrent_tiles = 66,
                                    .seconds_per_key = seconds_per_key,
                                    .split_keys = 128,
                                    .fits_splits = true};
    AttentionExtent extent;
    for (const int32_t keys : {5443, 1982, 3000}) extent.Add({.q_len = 505, .kv_len = keys});
    return SplitKeys(Splitter({DType::kFloat16, 6, 2, 64, 64}, traits, extent),
                     {.q_len = 505, .kv_len = 5443});
  };
  EXPECT_EQ(split_keys(0), 0);
  EXPECT_THAT(split_keys(16e-9), ::testing::AllOf(::testing::Gt(1000), ::testing::Lt(2000)));
}

TEST(Splitter, APromptWithFewHeadsIsNotWorthMergingItsRows) {
  const AttentionTraits traits = {
      .tile = {.queries = 192}, .concurrent_tiles = 132, .split_keys = 128, .fits_splits = true};
  const AttentionSequence prompt = {.q_len = 4096, .kv_len = 4096, .window_right = 0};
  AttentionExtent extent;
  extent.Add(prompt);
  EXPECT_EQ(SplitKeys(Splitter({DType::kFloat16, 4, 4, 64, 64}, traits, extent), prompt), 0);
}

TEST(Splitter, AWindowThatSlidesFarIsNotSplit) {
  const AttentionTraits traits = {.concurrent_tiles = 100, .split_keys = 64, .fits_splits = true};
  AttentionExtent extent;
  extent.Add({.q_len = 1, .kv_len = 1 << 22});
  const Splitter splitter(kOneHead, traits, extent);
  EXPECT_NE(SplitKeys(splitter, {.q_len = 1, .kv_len = 1 << 22}), 0);
  EXPECT_EQ(
      SplitKeys(splitter,
                {.q_len = 1 << 22, .kv_len = 1 << 22, .window_left = 1000, .window_right = 0}),
      0);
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
