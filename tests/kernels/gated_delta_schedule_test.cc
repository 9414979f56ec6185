#include "kernels/gated_delta_schedule.h"

#include <algorithm>
#include <tuple>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/support/dice.h"

namespace attnd::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::FieldsAre;
using enum GatedDeltaPhase;

constexpr GatedDeltaShape kOneHead = {DType::kFloat16, 1, 1, 1, 64, 64};

// Phase, sequence, head and segment.
using Work = std::tuple<GatedDeltaPhase, int32_t, int32_t, int32_t>;

std::vector<Work> WorkOf(const GatedDeltaSchedule& schedule) {
  std::vector<Work> work;
  for (const GatedDeltaSchedule::Launch& launch : schedule.launches) {
    EXPECT_GT(launch.tile_count, 0);
    for (int32_t i = 0; i < launch.tile_count; ++i) {
      const GatedDeltaTile& tile = schedule.tiles.at(work.size());
      work.emplace_back(launch.phase, tile.sequence, tile.head, tile.segment);
    }
  }
  EXPECT_EQ(work.size(), schedule.tiles.size());
  return work;
}

TEST(GatedDeltaSchedule, OfThreeSegmentsOnlyTheMiddleOneIsSummarised) {
  const std::vector<GatedDeltaSequence> sequences = {{.length = 130, .segment_length = 64}};
  EXPECT_THAT(WorkOf(ScheduleGatedDelta(kOneHead, {}, sequences)),
              ElementsAre(Work{kOutput, 0, 0, 0}, Work{kSummarise, 0, 0, 1}, Work{kJoin, 0, 0, 0},
                          Work{kOutput, 0, 0, 1}, Work{kOutput, 0, 0, 2}));
}

TEST(GatedDeltaSchedule, TheFirstSegmentTakesTheChunksThatAreLeftOver) {
  const auto starts = [](int32_t length, int32_t segment_length) {
    const GatedDeltaSequence sequence = {.length = length, .segment_length = segment_length};
    std::vector<int32_t> all(sequence.segments() + 1);
    for (int32_t i = 0; i < std::ssize(all); ++i) all[i] = sequence.SegmentStart(i);
    return all;
  };
  EXPECT_THAT(starts(0, 128), ElementsAre(0, 0));
  EXPECT_THAT(starts(192, 128), ElementsAre(0, 192));
  EXPECT_THAT(starts(193, 128), ElementsAre(0, 128, 193));
  EXPECT_THAT(starts(385, 128), ElementsAre(0, 192, 320, 385));
  EXPECT_THAT(starts(385, 0), ElementsAre(0, 385));
  EXPECT_THAT(starts(INT32_MAX, 1 << 30), ElementsAre(0, 1 << 30, INT32_MAX));
}

TEST(GatedDeltaSchedule, CoversEverySegmentOfEveryHeadOnceAsCountTilesSays) {
  Dice dice(1);
  for (int round = 0; round < 50; ++round) {
    const auto heads = [&] { return dice.OneOf({1, 2, 6}); };
    const GatedDeltaShape shape = {DType::kFloat16, heads(), heads(), heads(), 8, 8};
    std::vector<GatedDeltaSequence> sequences(dice.Between(0, 5));
    std::vector<Work> expected;
    int64_t counted = 0;
    for (int32_t index = 0; index < std::ssize(sequences); ++index) {
      GatedDeltaSequence& sequence = sequences[index];
      sequence = {.length = std::max(0, 64 * dice.Between(0, 6) + dice.Between(-1, 1)),
                  .segment_length = 64 * dice.Between(0, 2)};
      counted += CountTiles(shape, sequence);
      const int32_t segments = sequence.segments();
      for (int32_t head = 0; head < shape.out_heads(); ++head) {
        for (int32_t segment = 0; segment < segments; ++segment) {
          expected.emplace_back(kOutput, index, head, segment);
          if (!shape.OwnsState(head) || segment == 0 || segment == segments - 1) continue;
          expected.emplace_back(kSummarise, index, head, segment);
          if (segment == 1) expected.emplace_back(kJoin, index, head, 0);
        }
      }
    }
    const GatedDeltaTraits traits = {.concurrent_tiles = 2, .seconds_per_token = 1e-4};
    std::vector<Work> work = WorkOf(ScheduleGatedDelta(shape, traits, sequences));
    EXPECT_TRUE(std::ranges::is_sorted(work, {}, [](const Work& each) {
      const auto& [phase, sequence, head, segment] = each;
      return phase == kOutput && segment == 0 ? -1 : static_cast<int>(phase);
    }));
    EXPECT_EQ(std::ssize(work), counted);
    std::ranges::sort(work);
    std::ranges::sort(expected);
    EXPECT_EQ(work, expected);
  }
}

TEST(GatedDeltaSchedule, TheLongestSequencesGoFirstAndEmptyOnesAreKept) {
  const std::vector<GatedDeltaSequence> sequences = {{.length = 5}, {.length = 0}, {.length = 9}};
  const auto of = [](int index) { return ::testing::Field(&GatedDeltaTile::sequence, index); };
  EXPECT_THAT(ScheduleGatedDelta(kOneHead, {}, sequences).tiles, ElementsAre(of(2), of(0), of(1)));
}

TEST(GatedDeltaSchedule, LongWorkIsCutIntoLaunchesThatFillTheDevice) {
  const GatedDeltaTraits traits = {.concurrent_tiles = 2, .seconds_per_token = 1.1e-3};
  const std::vector<GatedDeltaSequence> sequences(15, {.length = 1});
  EXPECT_THAT(ScheduleGatedDelta(kOneHead, traits, sequences).launches,
              ElementsAre(FieldsAre(kOutput, 10), FieldsAre(kOutput, 5)));
}

TEST(GatedDeltaSchedule, ScratchHoldsASummaryOfEachSegmentButTheLast) {
  // N is 3 x 2 and M 3 x 3, which take 8 and 256 floats once aligned. There are two states.
  constexpr GatedDeltaShape kShape = {DType::kFloat16, 4, 1, 2, 3, 2};
  EXPECT_EQ(ScratchBytes(kShape, {.length = 129, .segment_length = 64}), 2 * 2 * (8 + 256) * 4);
  EXPECT_EQ(ScratchBytes(kShape, {.length = 64, .segment_length = 64}), 0);
  EXPECT_EQ(ScratchBytes(kShape, {.length = 0, .segment_length = 64}), 0);
  EXPECT_EQ(ScratchBytes(kShape, {.length = 1000}), 0);
}

TEST(GatedDeltaSchedule, TheEstimateIsNoLessThanTheLongestTile) {
  GatedDeltaTraits traits = {.concurrent_tiles = 4, .seconds_per_token = 1};
  EXPECT_DOUBLE_EQ(EstimateSeconds(kOneHead, traits, std::vector{1000, 1}), 1000);
  EXPECT_DOUBLE_EQ(EstimateSeconds(kOneHead, traits, std::vector(8, 1000)), 2000);
  // Two summaries take one wave beside the first segment, and the other three segments another.
  traits.segment_length = 256;
  EXPECT_DOUBLE_EQ(EstimateSeconds(kOneHead, traits, std::vector{1000}), 512);
  traits.summary_share = 2;
  EXPECT_DOUBLE_EQ(EstimateSeconds(kOneHead, traits, std::vector{1000}), 768);
  // Two waves of wide summaries, or one that has all workers but must wait for the first segment.
  traits.summary_width = 2;
  EXPECT_DOUBLE_EQ(EstimateSeconds(kOneHead, traits, std::vector{1000}), 1280);
  traits.launches_overlap = false;
  EXPECT_DOUBLE_EQ(EstimateSeconds(kOneHead, traits, std::vector{1000}), 1024);
}

}  // namespace
}  // namespace attnd::testing
