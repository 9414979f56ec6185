#include <future>

#include "tests/engine/engine_fixture.h"

namespace attnd::ops {
namespace {

using Admitting = EngineFixture;
using enum absl::StatusCode;

// q, k, v and out of SelfAttention(4) are this many bytes each.
constexpr int64_t kTensorBytes = 4 * 2 * 8 * 4;

TEST_F(Admitting, RequestAtTheLimitsRunsAndOnePastThemIsRefused) {
  limits.request_bytes = 3 * kTensorBytes;
  limits.reply_bytes = kTensorBytes;
  Start(1);
  AttentionHeader header = SelfAttention(4);
  EXPECT_TRUE(Call(header).ok());
  EXPECT_THAT(Admit(SelfAttention(5)), FailsWith(kInvalidArgument, "--max-request-bytes"));
  header.options.return_lse = true;
  EXPECT_THAT(Admit(header), FailsWith(kInvalidArgument, "--max-reply-bytes"));
}

TEST_F(Admitting, VerificationCountsAsArithmetic) {
  limits.compute_seconds = 0.05;
  Start(1);
  AttentionHeader header = SelfAttention(1024);
  EXPECT_THAT(Admit(header), FailsWith(kInvalidArgument, "--max-compute-seconds"));
  header.options.window_left = header.options.window_right = 0;
  EXPECT_TRUE(Admit(header).ok());
  header.options.verify = true;
  EXPECT_THAT(Admit(header), FailsWith(kInvalidArgument, "verification included"));
}

TEST_F(Admitting, DeviceMemoryIsCountedWithItsPadding) {
  Start(1, 64 << 10);
  // 16 KiB of tensors, whose heads of one float are each padded to four.
  EXPECT_THAT(Admit(SelfAttention(1, 1024, 1)), FailsWith(kInvalidArgument, "--device-memory"));
  EXPECT_TRUE(Call(SelfAttention(1, 256, 4)).ok());
}

TEST_F(Admitting, FullQueueRefusesAtOnceUntilAPlaceComesFree) {
  limits.queued_requests = 2;
  Start(1);
  OccupySlot();
  const auto uploading = Admit(SelfAttention(4));
  const Pending waiting = Send(SelfAttention(4));
  EXPECT_THAT(Admit(SelfAttention(4)), FailsWith(kResourceExhausted, "--max-queued-requests"));
  engine->Cancel(*waiting.job);
  EXPECT_TRUE(Admit(SelfAttention(4)).ok());
}

TEST_F(Admitting, BytesStayInFlightWhileTheReplyIsHeld) {
  limits.in_flight_bytes = 7 * kTensorBytes;
  Start(1);
  EXPECT_THAT(Admit(SelfAttention(8)), FailsWith(kInvalidArgument, "--max-in-flight-bytes"));
  Pending unread = Send(SelfAttention(4));
  unread.outcome.wait();
  EXPECT_EQ(engine->load().in_flight_bytes, 4 * kTensorBytes);
  EXPECT_THAT(Admit(SelfAttention(4)), FailsWith(kResourceExhausted, "--max-in-flight-bytes"));
  EXPECT_TRUE(Admit(SelfAttention(3)).ok());
}

TEST_F(Admitting, StoppingRefusesNewJobsAndAnswersAdmittedOnes) {
  Start(1);
  OccupySlot();
  auto waiting = Send(SelfAttention(4)).outcome;
  std::shared_ptr<Job> uploading = Admit(SelfAttention(4)).value();
  engine->StopAdmitting();
  EXPECT_THAT(Admit(SelfAttention(4)), FailsWith(kUnavailable, "stopping"));

  const auto drained = std::async(std::launch::async, [&] { engine->Drain(absl::Hours(1)); });
  fake().Release();
  EXPECT_TRUE(waiting.get().ok());
  EXPECT_EQ(drained.wait_for(std::chrono::milliseconds(100)), std::future_status::timeout);
  EXPECT_TRUE(Submit(std::move(uploading)).outcome.get().ok());
}

TEST_F(Admitting, DrainGivesUpOnAnUploadThatNeverEnds) {
  Start(1);
  const auto stalled = Admit(SelfAttention(4));
  engine->Drain(absl::ZeroDuration());
  EXPECT_EQ(engine->load().in_flight_bytes, 4 * kTensorBytes);
}

}  // namespace
}  // namespace attnd::ops
