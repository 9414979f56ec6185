// A greedy connection beside others.
#include <memory>
#include <vector>

#include "tests/engine/engine_fixture.h"

namespace attnd::ops {
namespace {

using enum absl::StatusCode;

class Fairness : public EngineFixture {
 protected:
  absl::StatusOr<std::shared_ptr<Job>> AdmitFor(const std::shared_ptr<ConnectionQuota>& quota,
                                                int64_t tokens = 4) {
    return engine->Admit(OperationOf(SelfAttention(tokens)), quota);
  }

  // Until the greedy connection is refused, which must be in these words.
  std::vector<std::shared_ptr<Job>> Fill(const char* flag, int64_t tokens = 4) {
    std::vector<std::shared_ptr<Job>> jobs;
    while (true) {
      const auto job = AdmitFor(greedy, tokens);
      if (!job.ok()) {
        EXPECT_THAT(job, FailsWith(kResourceExhausted, flag));
        EXPECT_THAT(job, FailsWith(kResourceExhausted, "this connection"));
        return jobs;
      }
      jobs.push_back(*job);
    }
  }

  const std::shared_ptr<ConnectionQuota> greedy = std::make_shared<ConnectionQuota>();
  const std::shared_ptr<ConnectionQuota> light = std::make_shared<ConnectionQuota>();
};

TEST_F(Fairness, LastQuarterOfTheQueueIsForConnectionsThatHoldLittle) {
  limits.queued_requests = 128;
  Start(1);
  auto jobs = Fill("--max-queued-requests");
  EXPECT_EQ(jobs.size(), 96);
  const auto first = AdmitFor(light);
  const auto second = AdmitFor(light);
  EXPECT_TRUE(first.ok() && second.ok());
  EXPECT_THAT(AdmitFor(light), FailsWith(kResourceExhausted, "this connection"));
  jobs.resize(93);
  EXPECT_TRUE(AdmitFor(greedy).ok());
}

TEST_F(Fairness, LastQuarterOfTheBytesIsTooButALoneRequestMayTakeAll) {
  // A request of 4 tokens takes 1 KiB.
  limits.in_flight_bytes = 16 << 10;
  Start(1);
  EXPECT_TRUE(AdmitFor(greedy, 64).ok());
  const auto jobs = Fill("--max-in-flight-bytes");
  EXPECT_EQ(jobs.size(), 12);
  EXPECT_TRUE(AdmitFor(light, 16).ok());
}

TEST_F(Fairness, WaitingArithmeticIsBoundedAndShutsNoNewcomerOut) {
  limits.queue_seconds = 1;
  Start(1);
  auto jobs = Fill("--max-queue-seconds", 400);
  EXPECT_EQ(jobs.size(), static_cast<size_t>(1 / jobs.front()->cost.seconds));
  EXPECT_TRUE(AdmitFor(light, 400).ok());
  jobs.pop_back();
  EXPECT_TRUE(AdmitFor(greedy, 400).ok());
}

TEST_F(Fairness, NewcomerWaitsForOneOfAGreedyConnectionsJobsAndNotAll) {
  batch_limits.bytes = 1;
  Start(1);
  OccupySlot();
  // The one slot's thread runs every completion.
  std::string order;
  const auto send = [&](const std::shared_ptr<ConnectionQuota>& quota, char name) {
    const std::shared_ptr<Job> job = AdmitFor(quota).value();
    engine->Submit(job, RandomPayload(job->operation, 1), absl::InfiniteFuture(),
                   [&order, name](const absl::StatusOr<Outcome>&) { order += name; });
  };
  for (const char name : {'a', 'b', 'c', 'd', 'e'}) send(greedy, name);
  for (const char name : {'X', 'Y'}) send(light, name);
  fake().Release();
  engine->Drain(absl::Seconds(60));
  EXPECT_EQ(order, "aXbYcde");
}

TEST(Arriving, DoubtfulBytesHoldBackUploadsButNoReadyRequest) {
  engine::Admission admission({.in_flight_bytes = 1000});
  ConnectionQuota refused;
  ConnectionQuota other;
  ASSERT_EQ(admission.SetArriving(refused, {.bytes = 700, .doubtful = 700}, 100), absl::OkStatus());
  EXPECT_EQ(admission.taken().bytes, 700);
  EXPECT_TRUE(absl::IsResourceExhausted(admission.SetArriving(other, {.bytes = 100}, 100)));
  EXPECT_TRUE(admission.Admit({.bytes = 400}, nullptr).ok());

  ASSERT_EQ(admission.SetArriving(refused, {.bytes = 700}, 100), absl::OkStatus());
  EXPECT_TRUE(absl::IsResourceExhausted(admission.Admit({.bytes = 400}, nullptr).status()));
}

}  // namespace
}  // namespace attnd::ops
