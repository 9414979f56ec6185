#include "kernels/shared_keys.h"

#include <array>
#include <deque>
#include <span>
#include <utility>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "kernels/attention_schedule.h"

namespace attnd {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::UnorderedElementsAre;

constexpr TileShape kTile = {.queries = 16, .heads = 4};

class SharedKeys : public ::testing::Test {
 protected:
  // One query on `pages`, of which each is a split.
  AttentionSequence& AddStep(std::vector<int32_t> pages) {
    const auto keys = static_cast<int32_t>(pages.size()) * kPageTokens;
    const int32_t* table = tables_.emplace_back(std::move(pages)).data();
    AttentionSequence step = {.q_row = static_cast<int32_t>(sequences_.size()),
                              .q_len = 1,
                              .kv_len = keys,
                              .q_offset = keys - 1,
                              .window_right = 0,
                              .pages = table};
    step.SplitEvery(kPageTokens);
    return sequences_.emplace_back(step, tables_.back()).sequence;
  }

  // Each stand-in's first member, members, first split and end of splits.
  std::vector<std::array<int32_t, 4>> Share() {
    ShareKeys(sequences_, kTile);
    std::vector<std::array<int32_t, 4>> found;
    for (const auto& [sequence, table] : sequences_) {
      if (!sequence.stands_in()) continue;
      found.push_back(
          {sequence.first_member, sequence.q_len, sequence.first_own_split, sequence.splits()});
    }
    return found;
  }

  std::vector<AttentionSequence> Planned() const {
    std::vector<AttentionSequence> planned;
    planned.reserve(sequences_.size());
    for (const auto& [sequence, table] : sequences_) planned.push_back(sequence);
    return planned;
  }

  AttentionSchedule Schedule() const {
    return ScheduleAttention({DType::kFloat16, 4, 1, 64, 64}, {.tile = kTile}, Planned());
  }

  // A page for each tile.
  std::vector<int32_t> PagesRead() const {
    const AttentionSchedule schedule = Schedule();
    std::vector<int32_t> read;
    read.reserve(schedule.tiles.size());
    for (const AttentionTile& tile :
         std::span(schedule.tiles).first(schedule.launches[0].tile_count)) {
      const AttentionSequence& sequence = sequences_[tile.sequence].sequence;
      read.push_back(sequence.PageOf(sequence.first_split_key + tile.split * kPageTokens));
    }
    return read;
  }

 private:
  std::deque<std::vector<int32_t>> tables_;
  std::vector<PlannedSequence> sequences_;
};

TEST_F(SharedKeys, EachPageOfNestedForksIsReadByOneTile) {
  AddStep({1, 2, 3, 4});
  AddStep({1, 2, 3, 5});
  AddStep({1, 6, 7});
  AddStep({1, 6, 8, 9});
  AddStep({10, 11});
  EXPECT_THAT(Share(), ElementsAre(ElementsAre(0, 2, 1, 3), ElementsAre(2, 2, 1, 2),
                                   ElementsAre(0, 4, 0, 1)));

  EXPECT_THAT(PagesRead(), UnorderedElementsAre(1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11));
  // The five steps' heads, and none of a stand-in's.
  EXPECT_EQ(Schedule().launches[1].tile_count, 5 * 4);
}

TEST_F(SharedKeys, WindowsShareTheSplitsThatLieWhollyInside) {
  for (const int32_t window : {200, 230, 250}) {
    AttentionSequence& step = AddStep({1, 2, 3, 4, window});
    step.window_left = window;
    step.SplitEvery(kPageTokens);
  }
  EXPECT_THAT(Share(), ElementsAre(ElementsAre(0, 3, 1, 3)));
  EXPECT_THAT(PagesRead(), UnorderedElementsAre(2, 2, 2, 3, 4, 200, 230, 250));
}

TEST_F(SharedKeys, PagesAreComparedFromTheFirstSplitThatIsKeptWhole) {
  AddStep({1, 2, 3, 4}).first_kept = 10;
  AddStep({5, 2, 3, 6}).first_kept = 20;
  EXPECT_THAT(Share(), ElementsAre(ElementsAre(0, 2, 1, 3)));
  EXPECT_THAT(PagesRead(), UnorderedElementsAre(1, 2, 3, 4, 5, 6));
}

TEST_F(SharedKeys, ASplitThatRunsIntoAPageOfItsOwnIsNotShared) {
  // Splits start at 0, 80, 160 and 240, and the pages differ from key 192.
  for (const int32_t own : {4, 5}) {
    AttentionSequence& step = AddStep({1, 2, 3, own, 10 + own});
    step.first_kept = 10;
    step.SplitEvery(80);
  }
  EXPECT_THAT(Share(), ElementsAre(ElementsAre(0, 2, 1, 2)));
}

TEST_F(SharedKeys, CommonPagesCountFromTheStartOfThePageThatASplitStartsIn) {
  // The split from key 112 to 224 has two pages in common, which end at key 192.
  for (const int32_t own : {4, 5}) {
    AttentionSequence& step = AddStep({1, 2, 3, own, 10 + own});
    step.first_kept = 10;
    step.SplitEvery(112);
  }
  EXPECT_THAT(Share(), IsEmpty());
}

TEST_F(SharedKeys, AlibiSharesAmongStepsAtOnePosition) {
  static constexpr float kSlope = 1;
  AddStep({1, 2, 3}).alibi_slopes = &kSlope;
  AddStep({1, 2, 4}).alibi_slopes = &kSlope;
  AddStep({1, 2, 4, 5}).alibi_slopes = &kSlope;
  EXPECT_THAT(Share(), ElementsAre(ElementsAre(0, 2, 0, 2)));
}

TEST_F(SharedKeys, OnlyKeysThatEveryQuerySeesAreShared) {
  AddStep({1, 2, 3});
  AddStep({1, 2, 3}).q_offset = 2 * kPageTokens - 2;
  EXPECT_THAT(Share(), ElementsAre(ElementsAre(0, 2, 0, 1)));
}

TEST_F(SharedKeys, StepsWhoseScoresDifferInKindKeepTheirOwnTiles) {
  static constexpr float kAny = 1;
  const auto between_plain_steps = [&]() -> AttentionSequence& {
    AddStep({1, 2, 3});
    return AddStep({1, 2, 3});
  };
  between_plain_steps().scale = 2;
  between_plain_steps().softcap = 30;
  between_plain_steps().window_left = 150;
  between_plain_steps().alibi_slopes = &kAny;
  between_plain_steps().mask.data = &kAny;
  between_plain_steps().SplitEvery(2 * kPageTokens);
  EXPECT_THAT(Share(), IsEmpty());
}

TEST(CommonPages, EndAtTheFirstDifferenceOrWithTheShorterTable) {
  const std::vector<int32_t> table(200, 7);
  for (size_t common = 0; common < table.size(); ++common) {
    std::vector<int32_t> other = table;
    other[common] = 8;
    ASSERT_EQ(CommonPages(table, other), common);
    ASSERT_EQ(CommonPages(table, std::span(table).first(common)), common);
  }
}

}  // namespace
}  // namespace attnd
