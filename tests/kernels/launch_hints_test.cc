#include "kernels/launch_hints.h"

#include <numeric>
#include <span>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace attnd {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

// Of a step whose table counts up from 100. A page has 1 MiB, so 16 fit.
std::vector<int32_t> FirstPages(AttentionSequence step, int32_t split_keys = 0) {
  std::vector<int32_t> table(KeyRange{step.first_kept, step.kv_len}.pages());
  std::iota(table.begin(), table.end(), 100);
  step.q_len = 1;
  step.q_offset = step.kv_len - 1;
  step.pages = table.data();
  step.SplitEvery(split_keys);
  const std::vector<PlannedSequence> sequences = {{step, table}};
  AttentionBatch batch = {.shape = {DType::kFloat16, 32, 32, 128, 128}};
  AddLaunchHints(sequences, batch);
  return ListFirstPages(sequences, batch);
}

TEST(FirstPages, AreThoseThatTheQueriesSee) {
  EXPECT_THAT(FirstPages({.kv_len = 130}), ElementsAre(100, 101, 102));
  EXPECT_THAT(FirstPages({.kv_len = 64'000, .window_left = 100}), ElementsAre(1098, 1099));
  EXPECT_THAT(FirstPages({.kv_len = 64'000, .first_kept = 63'900}), ElementsAre(100, 101));
  EXPECT_THAT(FirstPages({.kv_len = 0}), IsEmpty());
}

TEST(FirstPages, OfALongContextAreOneForEachSplit) {
  EXPECT_THAT(FirstPages({.kv_len = 3000}, 1024), ElementsAre(100, 116, 132));
  EXPECT_THAT(FirstPages({.kv_len = 3000}, 128), IsEmpty());
}

}  // namespace
}  // namespace attnd
