#include "server/engine/batcher.h"

#include <algorithm>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/engine/calls.h"

namespace attnd::ops {
namespace {

using engine::Batch;
using engine::Batcher;
using engine::Cost;
using engine::Job;
using ::testing::ElementsAre;
using ::testing::IsEmpty;

constexpr int64_t kPlenty = 1 << 20;

class BatcherTest : public ::testing::Test {
 protected:
  void Add(Cost cost, AttentionHeader header = SelfAttention(1)) {
    auto job = std::make_shared<Job>();
    job->operation = OperationOf(std::move(header));
    job->cost = cost;
    jobs.push_back(job);
    batcher.Add(job);
  }

  void AddWithPrefix(uint64_t prefix, int count, double seconds = 0.1) {
    for (int i = 0; i < count; ++i) {
      auto job = std::make_shared<Job>();
      job->operation = OperationOf(SelfAttention(1));
      job->operation.prefix = prefix;
      job->cost = {.device_bytes = 1, .seconds = seconds};
      batcher.Add(jobs.emplace_back(job));
    }
  }

  // The batch's jobs, numbered in the order they were added.
  std::vector<int64_t> Numbers(const Batch& batch) const {
    std::vector<int64_t> numbers;
    numbers.reserve(batch.jobs.size());
    for (const auto& job : batch.jobs)
      numbers.push_back(std::ranges::find(jobs, job) - jobs.begin());
    return numbers;
  }
  std::vector<int64_t> Take(int64_t free = kPlenty) {
    return Numbers(batcher.TakeBatch(nullptr, free));
  }
  std::vector<int64_t> TakeSmall(int64_t capacity = kPlenty) {
    return Numbers(batcher.TakeSmallBatch(nullptr, capacity, capacity));
  }

  // A small job is within 100 bytes and 1 s.
  Batcher batcher{{.bytes = 800, .seconds = 8}};
  std::vector<std::shared_ptr<Job>> jobs;
};

TEST_F(BatcherTest, OldestJobLeadsAndOnlyItsShapeJoins) {
  Add({10}, SelfAttention(1, 4));
  Add({10}, SelfAttention(1, 2));
  Add({10}, SelfAttention(9, 4));
  Add({10}, SelfAttention(1, 4, 16));
  EXPECT_THAT(Take(), ElementsAre(0, 2));
  EXPECT_THAT(Take(), ElementsAre(1));
  EXPECT_THAT(Take(), ElementsAre(3));
  EXPECT_THAT(Take(), IsEmpty());
}

TEST_F(BatcherTest, BatchStaysWithinBytesAndSeconds) {
  Add({.device_bytes = 500, .seconds = 5});
  Add({.device_bytes = 301});
  Add({.device_bytes = 1, .seconds = 3.5});
  Add({.device_bytes = 300, .seconds = 3});
  EXPECT_THAT(Take(), ElementsAre(0, 3));
  EXPECT_THAT(Take(), ElementsAre(1, 2));
}

TEST_F(BatcherTest, AFullBatchKeepsJobsWithOnePrefixTogether) {
  for (const int prefix : {7, 0, 9, 7, 5, 9, 7, 5, 0}) {
    prefix != 0 ? AddWithPrefix(prefix, 1, 2) : Add({.device_bytes = 1, .seconds = 2});
  }
  EXPECT_THAT(Take(), ElementsAre(0, 3, 6, 1));
  EXPECT_THAT(Take(), ElementsAre(2, 5, 4, 7));
  EXPECT_THAT(Take(), ElementsAre(8));
}

TEST_F(BatcherTest, AFewStepsWaitForMoreWhileManyWithTheirPrefixRun) {
  AddWithPrefix(7, 7);
  ASSERT_EQ(Take().size(), 7);
  AddWithPrefix(7, 2);
  EXPECT_THAT(Take(), IsEmpty());
  EXPECT_THAT(TakeSmall(), IsEmpty());
  // One that has left no longer counts.
  EXPECT_TRUE(batcher.Remove(*jobs[8]));
  AddWithPrefix(7, 1);
  EXPECT_THAT(Take(), IsEmpty());
  AddWithPrefix(7, 1);
  EXPECT_THAT(Take(), ElementsAre(7, 9, 10));
}

TEST_F(BatcherTest, AStepThatWaitsForCompanyHoldsUpNoOtherAndLeavesWhenABatchEnds) {
  AddWithPrefix(7, 4);
  const Batch running = batcher.TakeBatch(nullptr, kPlenty);
  AddWithPrefix(7, 1);
  AddWithPrefix(8, 1);
  EXPECT_THAT(Take(), ElementsAre(5));
  EXPECT_THAT(Take(), IsEmpty());
  batcher.NoteEnded(running);
  EXPECT_THAT(Take(), ElementsAre(4));
}

TEST_F(BatcherTest, NoStepWaitsForLongJobsWithItsPrefix) {
  AddWithPrefix(7, 4, 1.5);
  ASSERT_EQ(Take().size(), 4);
  AddWithPrefix(7, 1);
  EXPECT_THAT(Take(), ElementsAre(4));
}

TEST_F(BatcherTest, JobPastTheBatchLimitsRunsAlone) {
  Add({5000});
  Add({1});
  EXPECT_THAT(Take(), ElementsAre(0));
}

TEST_F(BatcherTest, BatchShrinksToTheFreeMemory) {
  for (int i = 0; i < 3; ++i) Add({100});
  EXPECT_THAT(Take(299), ElementsAre(0, 1));
}

TEST_F(BatcherTest, NothingPassesAJobThatWaitsForMemory) {
  Add({500});
  Add({1});
  EXPECT_THAT(Take(499), IsEmpty());
  EXPECT_THAT(Take(500), ElementsAre(0));
}

TEST_F(BatcherTest, BatchingBytesCountOnlyInCompany) {
  for (int i = 0; i < 3; ++i) Add({.device_bytes = 300, .batching_bytes = 20});
  EXPECT_EQ(batcher.TakeBatch(nullptr, kPlenty).device_bytes, 640);
  EXPECT_EQ(batcher.TakeBatch(nullptr, kPlenty).device_bytes, 300);
}

TEST_F(BatcherTest, SmallBatchPassesLargeAndLongJobs) {
  Add({101});
  Add({.device_bytes = 1, .seconds = 1.5});
  for (int i = 0; i < 3; ++i) Add({50});
  EXPECT_THAT(TakeSmall(), ElementsAre(2, 3));
  EXPECT_THAT(TakeSmall(), ElementsAre(4));
  EXPECT_THAT(TakeSmall(), IsEmpty());
}

TEST_F(BatcherTest, SmallBatchLeavesRoomForTheOldestJob) {
  Add({950});
  Add({50});
  Add({50});
  EXPECT_THAT(TakeSmall(999), IsEmpty());
  EXPECT_THAT(TakeSmall(1000), ElementsAre(1));
}

TEST_F(BatcherTest, RemovesOnlyAJobThatWaits) {
  Add({1});
  Add({1});
  EXPECT_TRUE(batcher.Remove(*jobs[0]));
  EXPECT_THAT(Take(), ElementsAre(1));
  EXPECT_FALSE(batcher.Remove(*jobs[1]));
}

}  // namespace
}  // namespace attnd::ops
