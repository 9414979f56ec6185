#include <array>
#include <atomic>
#include <random>
#include <thread>
#include <vector>

#include "tests/engine/engine_fixture.h"

namespace attnd::ops {
namespace {

using Scheduling = EngineFixture;
using Step = FakeDevice::Step;
using enum absl::StatusCode;

// Too long for slot 0, and several launches on the reference kernel.
AttentionHeader Long() { return SelfAttention(400); }

// About 20 KiB of device memory.
AttentionHeader Wide() { return SelfAttention(1, 8, 144); }

TEST_F(Scheduling, QueueTimeRunsUntilTheBatchHasASlot) {
  Start(1);
  OccupySlot();
  Pending pending = Send(SelfAttention(4));
  seconds = 7;
  fake().Release();
  EXPECT_EQ(pending.outcome.get().value().stats.queue_seconds, 7);
}

TEST_F(Scheduling, OneSlotUploadsWhileAnotherComputes) {
  Start(2);
  OccupySlot();
  Send(SelfAttention(4));
  fake().WaitUntilHolding(2);
  EXPECT_EQ(fake().uploads_on_slot(0), 1);
  EXPECT_EQ(fake().uploads_on_slot(1), 1);
}

TEST_F(Scheduling, SlotZeroStaysFreeForSmallJobs) {
  Start(2);
  fake().Hold();
  Send(Long());
  Send(Long());
  fake().WaitUntilHolding(1);
  EXPECT_EQ(fake().uploads_on_slot(0), 0);
  Send(SelfAttention(4));
  fake().WaitUntilHolding(2);
  EXPECT_EQ(fake().uploads_on_slot(0), 1);
  EXPECT_EQ(engine->load().queued_requests, 1);
}

TEST_F(Scheduling, WorkSpreadsOverDevices) {
  Start(2, 1 << 20, /*device_count=*/2);
  OccupySlot();
  EXPECT_EQ(Call(SelfAttention(4)).value().stats.device, "fake:1");
}

TEST_F(Scheduling, FullMemoryMakesJobsWaitThoughSlotsAreFree) {
  Start(3, 32 << 10);
  fake().Hold();
  Pending first = Send(Wide());
  Pending second = Send(Wide());
  EXPECT_EQ(engine->load().queued_requests, 1);
  fake().Release();
  EXPECT_TRUE(first.outcome.get().ok());
  EXPECT_TRUE(second.outcome.get().ok());
}

TEST_F(Scheduling, SmallJobsDoNotTakeTheMemoryThatALargeOneWaitsFor) {
  batch_limits.bytes = 32 << 10;
  // Too little to spare for even the smallest job.
  const auto device = FakeDevice::Create({.memory_bytes = 256, .cache_bytes = 256});
  Start(3, OperationOf(Wide()).work->CostOn(*device)->device_bytes + kDeviceAlignment);
  OccupySlot();
  const Pending large = Send(Wide());
  Send(SelfAttention(1));
  EXPECT_EQ(engine->load().queued_requests, 2);
  engine->Cancel(*large.job);
  EXPECT_EQ(engine->load().queued_requests, 0);
}

TEST_F(Scheduling, CancelledAndExpiredJobsNeverReachTheDevice) {
  Start(1);
  OccupySlot();
  const std::shared_ptr<Job> uploading = Admit(SelfAttention(4)).value();
  engine->Cancel(*uploading);
  EXPECT_THAT(Submit(uploading).outcome.get(), FailsWith(kCancelled, ""));

  Pending cancelled = Send(SelfAttention(4));
  engine->Cancel(*cancelled.job);
  EXPECT_THAT(cancelled.outcome.get(), FailsWith(kCancelled, ""));

  Pending expired = Send(SelfAttention(4), absl::FromUnixSeconds(5));
  seconds = 5;
  fake().Release();
  EXPECT_THAT(expired.outcome.get(), FailsWith(kDeadlineExceeded, ""));
  EXPECT_EQ(fake().uploads(), 1);
}

TEST_F(Scheduling, AbandonedBatchStopsBetweenLaunches) {
  Start(1);
  ASSERT_TRUE(Call(Long()).ok());
  const int64_t whole = fake().launches();
  ASSERT_GT(whole, 4);

  fake().Hold();
  Pending pending = Send(Long());
  fake().WaitUntilHolding(1);
  engine->Cancel(*pending.job);
  fake().Release();
  EXPECT_THAT(pending.outcome.get(), FailsWith(kCancelled, ""));
  EXPECT_LE(fake().launches() - whole, 2);
}

TEST_F(Scheduling, BatchGoesOnForTheJobsThatAreLeft) {
  batch_limits.seconds = 10;
  Start(1);
  const absl::Cord alone = Call(Long()).value().payload;
  // A completion runs before its slot is free, which gives the moment to queue two and hold again.
  std::promise<std::array<Pending, 2>> queued;
  const std::shared_ptr<Job> first = Admit(SelfAttention(1)).value();
  engine->Submit(first, RandomPayload(first->operation, 1), absl::InfiniteFuture(),
                 [&](const absl::StatusOr<Outcome>&) {
                   fake().Hold();
                   queued.set_value({Send(Long()), Send(Long())});
                 });
  auto [leaving, staying] = queued.get_future().get();
  fake().WaitUntilHolding(1);
  engine->Cancel(*leaving.job);
  fake().Release();
  EXPECT_THAT(leaving.outcome.get(), FailsWith(kCancelled, ""));
  const Outcome outcome = staying.outcome.get().value();
  EXPECT_EQ(outcome.stats.batch_size, 2);
  EXPECT_TRUE(outcome.payload == alone);
}

TEST_F(Scheduling, DeviceFailureEndsItsBatchAndLosesNoSlotOrMemory) {
  Start(1, 32 << 10);
  const absl::Cord expected = Call(Wide()).value().payload;
  for (const Step step : {Step::kUpload, Step::kLaunch, Step::kDownload, Step::kFinish}) {
    fake().FailNext(step, absl::InternalError("on fire"));
    EXPECT_THAT(Call(Wide()), FailsWith(kInternal, "fake:0 failed: on fire"));
    EXPECT_TRUE(Call(Wide()).value().payload == expected);
  }
}

TEST_F(Scheduling, BatchHasHungOnlyPastTheLimitAndTenTimesItsEstimate) {
  Start(1);
  engine->WatchDevices(absl::Hours(1));
  fake().Hold();
  const Pending running = Send(Long());
  fake().WaitUntilHolding(1);
  Pending waiting = Send(SelfAttention(4));
  // The first launch returns without waiting, which counts as moving.
  while (fake().launches() < 2) std::this_thread::yield();
  engine->WatchDevices(absl::Hours(1));

  const double estimate = running.job->cost.seconds;
  engine->WatchDevices(absl::Seconds(limits.hang_seconds + 9 * estimate));
  EXPECT_EQ(engine->fault(), absl::OkStatus());
  engine->WatchDevices(absl::Seconds(2 * estimate));
  EXPECT_THAT(waiting.outcome.get(), FailsWith(kUnavailable, "fake:0 has hung"));
  EXPECT_THAT(Admit(SelfAttention(4)), FailsWith(kUnavailable, "fake:0 has hung"));
}

TEST_F(Scheduling, EveryJobEndsOnceAmidCancellationExpiryFailureAndShutdown) {
  constexpr int kCallers = 4;
  constexpr int kJobsEach = 300;
  batch_limits.bytes = 32 << 10;
  Start(3, 40 << 10, /*device_count=*/2);
  std::vector<std::atomic<int>> completions(kCallers * kJobsEach);
  std::atomic<int> right = 0;
  std::atomic<int> wrong = 0;

  const auto call = [&](int number) {
    std::minstd_rand random(number + 1);
    random.discard(2);
    AttentionHeader header =
        random() % 8 == 0 ? Wide() : SelfAttention(random() % 12, 1 + random() % 2);
    header.options.verify = true;
    const std::shared_ptr<Job> job = Admit(header).value();
    const absl::Time deadline =
        random() % 4 == 0 ? absl::FromUnixSeconds(seconds + 3) : absl::InfiniteFuture();
    engine->Submit(job, RandomPayload(job->operation, number), deadline,
                   [&, number](const absl::StatusOr<Outcome>& outcome) {
                     ++completions[number];
                     if (outcome.ok()) ++(outcome->verification->passed ? right : wrong);
                   });
    ++seconds;
    if (random() % 2 == 0) std::this_thread::yield();
    if (random() % 4 == 0) engine->Cancel(*job);
    if (random() % 64 == 0) {
      fakes[random() % 2]->FailNext(static_cast<Step>(random() % 4), absl::InternalError(""));
    }
  };
  {
    std::vector<std::jthread> callers(kCallers);
    for (int caller = 0; caller < kCallers; ++caller) {
      callers[caller] = std::jthread([&, caller] {
        for (int i = 0; i < kJobsEach; ++i) call(caller * kJobsEach + i);
      });
    }
  }
  engine = nullptr;
  backend.reset();

  for (const std::atomic<int>& count : completions) ASSERT_EQ(count, 1);
  EXPECT_EQ(wrong, 0);
  EXPECT_GT(right, 0);
}

}  // namespace
}  // namespace attnd::ops
