#include "kernels/attention_splits.h"

#include <cstdint>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "kernels/attention_time.h"

namespace attnd {
namespace {

using ::testing::AllOf;
using ::testing::Ge;
using ::testing::Le;

using SequenceList = std::vector<AttentionSequence>;

constexpr AttentionShape kSmallHead = {DType::kFloat16, 1, 1, 64, 64};
// 100 workers of one row each, so slow that memory and merges hardly count.
constexpr double kKeySeconds = 1e-7;
constexpr AttentionTraits kSlowWorkers = {
    .concurrent_tiles = 100,
    .split_keys = 64,
    .fits_splits = true,
    .pace = {.lone_seconds_per_key = kKeySeconds, .start_keys = 64}};

AttentionExtent ExtentOf(const SequenceList& sequences) {
  AttentionExtent extent;
  for (const AttentionSequence& sequence : sequences) extent.Add(sequence);
  return extent;
}

// Of the first sequence.
int32_t SplitKeys(const AttentionShape& shape, const AttentionTraits& traits,
                  SequenceList sequences) {
  Splitter(shape, traits, ExtentOf(sequences)).Split(sequences.front());
  return sequences.front().split_keys;
}

SequenceList Steps(int count, int32_t keys) {
  SequenceList steps(count, {.q_len = 1, .kv_len = keys});
  return steps;
}

TEST(AttentionExtent, ListsTheLongestSequencesInAnyOrder) {
  AttentionExtent extent;
  extent.Add({.q_len = 0, .kv_len = 5000});
  for (int32_t i = 0; i < 100; ++i) extent.Add({.q_len = 1, .kv_len = i * 37 % 100});
  ASSERT_EQ(extent.listed().size(), AttentionExtent::kMaxListed);
  for (int32_t keys = 99; const AttentionExtent::Lengths& each : extent.listed()) {
    EXPECT_EQ(each.keys, keys--);
  }
}

TEST(TimeModel, FollowsTheWorkerThatEndsLast) {
  const auto keys_of_last = [](const SequenceList& sequences) {
    return TimeModel(kSmallHead, kSlowWorkers, ExtentOf(sequences)).Predict(0).seconds /
           kKeySeconds;
  };
  EXPECT_NEAR(keys_of_last(Steps(1, 6400)), 6464, 10);
  EXPECT_NEAR(keys_of_last(Steps(100, 6400)), 6464, 10);
  EXPECT_NEAR(keys_of_last(Steps(101, 6400)), 2 * 6464, 10);
  // The short tiles of a second wave follow the short ones of the first.
  const AttentionSequence half = {.q_len = 90, .kv_len = 3200};
  EXPECT_NEAR(keys_of_last({{.q_len = 50, .kv_len = 6400}, half}), 2 * 3264, 10);
  EXPECT_NEAR(keys_of_last({{.q_len = 100, .kv_len = 6400}, half}), 6464 + 3264, 10);
}

TEST(TimeModel, CountsTheSequencesThatAreNotListed) {
  SequenceList sequences = Steps(984, 640);
  for (int32_t i = 0; i < 16; ++i) sequences.push_back({.q_len = 1, .kv_len = 700 + i});
  EXPECT_NEAR(TimeModel(kSmallHead, kSlowWorkers, ExtentOf(sequences)).even_share(), 6411, 1);
}

TEST(Splitter, FixedSplitsAreForFewQueriesOnManyKeys) {
  const auto split_keys = [](int32_t queries, int32_t keys) {
    return SplitKeys({DType::kFloat16, 8, 2, 64, 64}, {.split_keys = 128},
                     {{.q_len = queries, .kv_len = keys}});
  };
  EXPECT_EQ(split_keys(128, 129), 128);
  EXPECT_EQ(split_keys(129, 129), 0);
  EXPECT_EQ(split_keys(1, 128), 0);
}

TEST(Splitter, SplitsFillTheLastWaveAndNoMore) {
  const auto split_keys = [](int count, int32_t keys) {
    return SplitKeys(kSmallHead, kSlowWorkers, Steps(count, keys));
  };
  EXPECT_NEAR(PredictSeconds(kSmallHead, kSlowWorkers, ExtentOf(Steps(1, 640'000))) / kKeySeconds,
              6464, 200);
  EXPECT_EQ(split_keys(50, 640'000), 320'000);
  EXPECT_EQ(split_keys(100, 640'000), 0);
  // Two waves, one of them half empty, become three of half the length.
  EXPECT_EQ(split_keys(150, 640'000), 320'000);
  EXPECT_EQ(split_keys(1, 256), 0);
}

TEST(Splitter, ALongRequestTakesAsManyWavesAsItFillsBest) {
  // Of 27 tiles, 3 splits fill 81% of a wave, 7 fill 95% of two, and 11 fill 99% of three.
  EXPECT_EQ(SplitKeys(kSmallHead, kSlowWorkers, Steps(27, 11 * 64'000)), 64'000);
}

TEST(Splitter, RaggedSequencesGetTheShortestSplitsThatFitOneWave) {
  // 20 tiles each, so there is room for five splits.
  const SequenceList sequences = {{.q_len = 20, .kv_len = 6400},
                                  {.q_len = 20, .kv_len = 3200},
                                  {.q_len = 20, .kv_len = 3000},
                                  {.q_len = 20, .kv_len = 2900}};
  EXPECT_EQ(SplitKeys(kSmallHead, kSlowWorkers, sequences), 3200);
}

TEST(Splitter, StepsThatCouldShareATileHaveShortSplitsThatForksHaveInCommon) {
  const AttentionTraits traits = {.tile = {16, 4},
                                  .concurrent_tiles = 264,
                                  .split_keys = 64,
                                  .fits_splits = true,
                                  .busy_share = 0.4};
  const auto split_keys = [&](int count, int32_t keys) {
    return SplitKeys({DType::kFloat16, 32, 8, 128, 128}, traits, Steps(count, keys));
  };
  EXPECT_EQ(split_keys(1, 33'000), 2048);
  EXPECT_EQ(split_keys(1, 36'000), 2048);
  EXPECT_EQ(split_keys(64, 33'000), 4096);
}

TEST(Splitter, ALongStepAmongShortOnesIsSplitIntoAFewTilesForEachWorker) {
  SequenceList sequences = Steps(1000, 10);
  sequences.front().kv_len = 640'000;
  EXPECT_THAT(SplitKeys(kSmallHead, kSlowWorkers, sequences), AllOf(Ge(800), Le(8000)));
}

TEST(Splitter, ManyRowsAreSplitOnlyIfThatSavesMoreThanTheirMerge) {
  const auto split_keys = [](double seconds_per_key) {
    const AttentionTraits traits = {.tile = {.queries = 192},
                                    .concurrent_tiles = 132,
                                    .split_keys = 128,
                                    .fits_splits = true,
                                    .pace = {.lone_seconds_per_key = seconds_per_key}};
    return SplitKeys({DType::kFloat16, 4, 4, 64, 64}, traits,
                     {{.q_len = 4096, .kv_len = 4096, .window_right = 0}});
  };
  EXPECT_EQ(split_keys(5e-9), 0);
  EXPECT_NE(split_keys(1e-6), 0);
}

TEST(Splitter, AWindowThatSlidesFarIsNotSplit) {
  const Splitter splitter(kSmallHead, kSlowWorkers, ExtentOf(Steps(1, 1 << 22)));
  AttentionSequence sliding = {
      .q_len = 1 << 22, .kv_len = 1 << 22, .window_left = 1000, .window_right = 0};
  AttentionSequence step = Steps(1, 1 << 22).front();
  splitter.Split(sliding);
  splitter.Split(step);
  EXPECT_EQ(sliding.split_keys, 0);
  EXPECT_NE(step.split_keys, 0);
}

TEST(Splitter, ExtremeLengthsGetSplitsWithinThem) {
  for (const int32_t queries : {1, 3, 1 << 20, INT32_MAX}) {
    for (const int32_t keys : {0, 257, (1 << 24) + 1, INT32_MAX}) {
      const SequenceList sequences = {
          {.q_len = queries, .kv_len = keys, .window_right = 0},
          {.q_len = queries, .kv_len = keys, .q_offset = -queries / 2, .window_right = 0},
          {.q_len = 1, .kv_len = 0},
          {.q_len = 1, .kv_len = keys}};
      EXPECT_THAT(SplitKeys(kSmallHead, kSlowWorkers, sequences), AllOf(Ge(0), Le(keys)));
      EXPECT_GT(PredictSeconds(kSmallHead, kSlowWorkers, ExtentOf(sequences)), 0);
    }
  }
}

}  // namespace
}  // namespace attnd
