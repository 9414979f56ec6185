// The Steps RPC, without the client library.
#include <algorithm>
#include <chrono>
#include <future>
#include <memory>
#include <optional>
#include <thread>

#include "attnd/v1/attnd.grpc.pb.h"
#include "tests/service/cache_fixture.h"
#include "tests/support/channel.h"

namespace attnd::testing {
namespace {

using absl::StatusCode;

class StepsStream {
 public:
  explicit StepsStream(const Server& server)
      : stub_(v1::Attnd::NewStub(ChannelTo(server))), stream_(stub_->Steps(&context_)) {}

  bool TryWrite(const v1::Call& call) { return stream_->Write(call); }
  void Write(const v1::Call& call) { EXPECT_TRUE(TryWrite(call)); }
  void Write(const Request& request) {
    v1::Call call;
    *call.mutable_attention() = request;
    Write(call);
  }

  // Nothing if the stream has ended.
  std::optional<absl::StatusOr<v1::Result>> TryRead() {
    v1::StepReply reply;
    if (!stream_->Read(&reply)) return std::nullopt;
    EXPECT_EQ(reply.has_result(), reply.code() == 0);
    if (reply.code() == 0) return reply.result();
    return absl::Status(static_cast<StatusCode>(reply.code()), reply.message());
  }
  absl::StatusOr<v1::Result> Read() {
    return TryRead().value_or(absl::DataLossError("the stream has ended"));
  }
  Answer ReadAttention() {
    const absl::StatusOr<v1::Result> result = Read();
    return result.ok() ? Answer(result->attention()) : result.status();
  }
  Answer Attend(const Request& request) {
    Write(request);
    return ReadAttention();
  }

  void EndWrites() { stream_->WritesDone(); }
  void Cancel() { context_.TryCancel(); }
  absl::Status Finish() { return ToStatus(stream_->Finish()); }

 private:
  std::unique_ptr<v1::Attnd::Stub> stub_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientReaderWriter<v1::Call, v1::StepReply>> stream_;
};

class Steps : public CacheFixture {
 protected:
  StepsStream stream{server.server()};
};

TEST_F(Steps, CarriesEveryOperation) {
  const Request stateless = NormalRequest();
  EXPECT_TRUE(SameBits(server.Attend(stateless), stream.Attend(stateless)));

  v1::Call call;
  *call.mutable_softmax() = NormalSoftmax(v1::DTYPE_FLOAT32, {3, 9});
  stream.Write(call);
  EXPECT_TRUE(MatchesReference(call.softmax(), stream.Read().value().softmax()));

  *call.mutable_gated_delta() = NormalGatedDelta();
  stream.Write(call);
  EXPECT_TRUE(MatchesReference(call.gated_delta(), stream.Read().value().gated_delta()));

  *call.mutable_write_cache() = On({&cache}, StoreOnly(stateless));
  stream.Write(call);
  EXPECT_TRUE(stream.Read().value().has_write_cache());
  host.Append(stateless);

  *call.mutable_truncate_cache() = On({&cache}, v1::TruncateCacheRequest());
  call.mutable_truncate_cache()->add_lengths(62);
  stream.Write(call);
  EXPECT_TRUE(stream.Read().value().has_truncate_cache());
  host.Truncate(62);

  *call.mutable_read_cache() = On({&cache}, v1::ReadCacheRequest());
  stream.Write(call);
  EXPECT_TRUE(Holds(stream.Read().value().read_cache(), host));
  stream.EndWrites();
  EXPECT_EQ(stream.Finish(), absl::OkStatus());
}

TEST_F(Steps, RepeatMayComeByAnotherTransport) {
  const Request step = On({&cache}, NormalStep(1, 2));
  const Answer streamed = stream.Attend(step);
  EXPECT_TRUE(Follows(step, streamed));
  EXPECT_TRUE(SameBits(streamed, raw.Call(step)));
  EXPECT_TRUE(SameBits(streamed, stream.Attend(step)));
  EXPECT_TRUE(IsIntact());
}

TEST_F(Steps, ErrorsDoNotEndTheStream) {
  stream.Write(v1::Call());
  EXPECT_TRUE(IsInvalid(stream.Read(), {"operation"}));

  const Request step = On({&cache}, NormalStep(1, 2));
  Request bad = step;
  bad.set_scale(kNan);
  EXPECT_TRUE(IsInvalid(stream.Attend(bad), {"scale"}));
  bad = step;
  bad.mutable_caches()->set_changes(0, 1);
  EXPECT_TRUE(FailsWith(stream.Attend(bad).status(), StatusCode::kAborted));
  bad.mutable_caches()->set_ids(std::string(24, 'x'));
  EXPECT_TRUE(FailsWith(stream.Attend(bad).status(), StatusCode::kNotFound));
  server.device().FailNext(FakeDevice::Step::kLaunch, absl::InternalError("the fuse blew"));
  EXPECT_TRUE(FailsWith(stream.Attend(step).status(), StatusCode::kInternal, {"the fuse blew"}));
  EXPECT_TRUE(Follows(step, stream.Attend(step)));
}

TEST(StepsOnALargeDevice, ReplyPastOneMessageIsRefusedAndChangesNothing) {
  TestServer server(CpuDeviceForTest());
  RawClient raw(server.server());
  StepsStream stream(server.server());
  RawCache& cache = raw.Open();
  const Request step = NormalRequest(
      {.q_lens = {30'000}, .kv_lens = {1}, .heads = 1, .key_size = 1, .value_size = 576});
  EXPECT_TRUE(IsInvalid(stream.Attend(On({&cache}, step)), {"Chunked"}));
  EXPECT_EQ(raw.Describe(cache).value().layers_size(), 0);
  EXPECT_EQ(stream.Attend(On({&cache}, NormalStep(1, 1))).status(), absl::OkStatus());
}

TEST_F(Steps, PipelinedCallsRunInOrderAndAreAnsweredAfterTheLastWrite) {
  std::vector<Request> steps;
  for (uint32_t i = 0; i < 20; ++i) {
    Request& step = steps.emplace_back(On({&cache}, NormalStep(i % 4 == 0 ? 20 : 1, i)));
    if (i == 7) step.set_softcap(-1);
    stream.Write(step);
  }
  stream.EndWrites();
  for (const Request& step : steps) {
    const Answer answer = stream.ReadAttention();
    EXPECT_TRUE(step.softcap() < 0 ? IsInvalid(answer, {"softcap"}) : Follows(step, answer));
  }
  EXPECT_FALSE(stream.TryRead().has_value());
  EXPECT_EQ(stream.Finish(), absl::OkStatus());
  EXPECT_TRUE(IsIntact());
}

TEST_F(Steps, StepsOfDifferentStreamsShareABatch) {
  StepsStream other(server.server());
  const Request step = NormalStep(1, 2);
  RawCache& fork = raw.Fork(cache);
  const Pending blocker = server.Hold();
  stream.Write(On({&cache}, step));
  other.Write(On({&fork}, step));
  ASSERT_TRUE(server.WaitUntilQueued(2));
  server.device().Release();
  const Answer answer = stream.ReadAttention();
  ASSERT_TRUE(Follows(step, answer));
  EXPECT_EQ(answer->stats().batch_size(), 2);
  EXPECT_TRUE(SameBits(answer, other.ReadAttention()));
}

TEST_F(Steps, CancellationTakesTheQueuedCallAndThoseBehindIt) {
  const Pending blocker = server.Hold();
  stream.Write(On({&cache}, NormalStep(1, 2)));
  stream.Write(On({&cache}, NormalStep(1, 3)));
  ASSERT_TRUE(server.WaitUntilQueued(1));
  stream.Cancel();
  EXPECT_TRUE(FailsWith(stream.Finish(), StatusCode::kCancelled));
  EXPECT_TRUE(server.WaitUntilQueued(0));
  server.device().Release();
  EXPECT_TRUE(server.WaitUntilIdle());
  EXPECT_TRUE(IsIntact());
}

TEST_F(Steps, RunningStepHoldsUpNoOtherCallAndSurvivesItsStream) {
  const Request step = On({&cache}, NormalStep(1, 2));
  server.device().Hold();
  stream.Write(step);
  server.device().WaitUntilHolding(1);
  EXPECT_TRUE(raw.Describe(cache).value().busy());
  stream.Cancel();
  EXPECT_TRUE(FailsWith(stream.Finish(), StatusCode::kCancelled));
  server.device().Release();
  EXPECT_TRUE(WaitUntilNotBusy());
  EXPECT_TRUE(Follows(step, StepsStream(server.server()).Attend(step)));
  EXPECT_TRUE(IsIntact());
}

TEST(StepsAbandoned, StreamThatNeverReadsHoldsOneReplyAndIsTimedOut) {
  // 10 KB in and 3.5 MB out. Flow control takes only the first few such replies.
  const Request request = NormalRequest(
      {.q_lens = {1500}, .kv_lens = {2}, .heads = 1, .key_size = 1, .value_size = 576});
  TestServer server(CpuDeviceForTest(), {.connections = {.stall_seconds = 2}});
  StepsStream deaf(server.server());
  v1::Call call;
  *call.mutable_attention() = request;
  auto sending = std::async(std::launch::async, [&] {
    // Calls that gRPC reads ahead count too, so all of these stay far below one reply.
    for (int sent = 0; deaf.TryWrite(call); ++sent) {
      if (sent > 30) std::this_thread::sleep_for(std::chrono::milliseconds(100));
    }
  });
  int64_t most_bytes = 0;
  do {
    EXPECT_TRUE(MatchesReference(NormalRequest(), server.Attend(NormalRequest())));
    most_bytes = std::max(most_bytes, server.server().load().in_flight_bytes);
  } while (sending.wait_for(std::chrono::milliseconds(10)) == std::future_status::timeout);
  EXPECT_GT(most_bytes, 3'400'000);
  // A slot may still hold the step before.
  EXPECT_LT(most_bytes, 3 * 3'500'000);
  EXPECT_TRUE(server.WaitUntilIdle());
}

TEST(StepsAbandoned, IdleStreamEndsOnlyOnceItsCachesWouldHave) {
  FakeServer server({.limits = {.cache_idle_seconds = 0.1}, .connections = {.stall_seconds = 0.5}});
  StepsStream idle(server.server());
  EXPECT_FALSE(idle.TryRead().has_value());
  EXPECT_TRUE(FailsWith(idle.Finish(), StatusCode::kUnavailable, {"--cache-idle-seconds"}));
}

class Draining : public CacheFixture {
 protected:
  Draining() : CacheFixture({.drain_seconds = 3600}) {}
  void TearDown() override {}
};

TEST_F(Draining, OnlyCachesAreServedAndSaySoUntilTheLastIsClosed) {
  std::optional<StepsStream> stream(server.server());
  const auto step = [&](uint32_t seed) {
    const Request request = On({&cache}, NormalStep(1, seed));
    const Answer answer = stream->Attend(request);
    EXPECT_TRUE(Follows(request, answer));
    return answer.value().stats();
  };
  EXPECT_FALSE(step(2).draining());
  const std::jthread stopper([&] { server.server().Shutdown(); });
  EXPECT_TRUE(Eventually([&] { return raw.Describe(cache).value().draining(); }));

  EXPECT_TRUE(step(3).draining());
  EXPECT_TRUE(FailsWith(raw.Call(NormalRequest()).status(), StatusCode::kUnavailable));
  EXPECT_TRUE(FailsWith(raw.Call(v1::OpenCacheRequest()).status(), StatusCode::kUnavailable));
  RawCache& fork = raw.Fork(cache);
  EXPECT_EQ(raw.Close(cache), absl::OkStatus());
  EXPECT_TRUE(Holds(raw.Read(fork), host));
  stream.reset();
  EXPECT_EQ(raw.Close(fork), absl::OkStatus());
}

TEST(StepsAtShutdown, CacheThatStaysOpenIsWaitedForOnlySoLong) {
  FakeServer server({.drain_seconds = 0.1});
  RawClient raw(server.server());
  const RawCache& cache = raw.Open();
  server.server().Shutdown();
  EXPECT_TRUE(FailsWith(raw.Describe(cache).status(), StatusCode::kUnavailable));
}

TEST(StepsAtShutdown, AcceptedCallIsAnsweredAndAnIdleStreamIsNotWaitedFor) {
  // Waiting out this grace would look like a hang.
  FakeServer server({.shutdown_grace = absl::Hours(1)});
  const Request request = NormalRequest();
  StepsStream idle(server.server());
  StepsStream busy(server.server());
  EXPECT_TRUE(MatchesReference(request, idle.Attend(request)));
  server.device().Hold();
  busy.Write(request);
  server.device().WaitUntilHolding(1);

  std::jthread stopper([&] { server.server().Shutdown(); });
  // A request that is accepted meanwhile times out in the queue.
  EXPECT_TRUE(Eventually([&] {
    return absl::IsUnavailable(
        server.client().Attention(request, {.timeout = absl::Milliseconds(200)}).status());
  }));
  server.device().Release();
  EXPECT_TRUE(MatchesReference(request, busy.ReadAttention()));
  stopper.join();
  EXPECT_FALSE(idle.TryRead().has_value());
  EXPECT_TRUE(FailsWith(idle.Finish(), StatusCode::kUnavailable));
}

}  // namespace
}  // namespace attnd::testing
