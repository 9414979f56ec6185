// The Cache handle: what its calls do, and how long it lives.
#include "attnd/cache.h"

#include <array>
#include <optional>
#include <thread>
#include <vector>

#include "tests/client/cache_fixture.h"

namespace attnd::testing {
namespace {

using absl::StatusCode;

class CacheTest : public CacheFixture {
 protected:
  uint64_t OpenCaches() { return server.client().Info().value().devices(0).caches(); }
  ClientOptions options() { return {.address = server.server().address()}; }

  FakeServer server{{}, {.slots = 1, .memory_bytes = 8 << 20, .cache_bytes = 4 << 20}};
  Client& client = server.client();
  Cache cache = client.OpenCache().value();
};

ATTND_INSTANTIATE_BLOCKING_AND_ASYNC(CacheTest);

TEST_P(CacheTest, AppendsAttendsForksAndTruncates) {
  EXPECT_EQ(cache.Length(0).value(), 0);
  const Request prompt = NormalStep(70, 1);
  ASSERT_EQ(cache.Append(0, StoreOnly(prompt)), absl::OkStatus());
  ASSERT_EQ(cache.Append(3, StoreOnly(prompt)), absl::OkStatus());
  host.Append(prompt);
  EXPECT_TRUE(StepIsRight(cache, NormalStep(1, 2)));
  EXPECT_TRUE(StepIsRight(cache, AttendOnly(NormalStep(3, 3))));

  Cache fork = cache.Fork().value();
  EXPECT_EQ(cache.Truncate(50, 3), absl::OkStatus());
  EXPECT_EQ(cache.Length(0).value(), 71);
  EXPECT_EQ(cache.Truncate(60), absl::OkStatus());
  EXPECT_EQ(cache.Length(0).value(), 60);
  EXPECT_EQ(cache.Length(3).value(), 50);
  EXPECT_TRUE(IsInvalid(cache.Length(-1), {"layer", "-1"}));

  EXPECT_EQ(cache.Close(), absl::OkStatus());
  EXPECT_EQ(cache.Close(), absl::OkStatus());
  EXPECT_TRUE(FailsWith(Attend(cache, prompt).status(), StatusCode::kNotFound));
  EXPECT_TRUE(StepIsRight(fork, NormalStep(1, 4)));
}

TEST_P(CacheTest, OneCallStepsManyCaches) {
  EXPECT_TRUE(StepIsRight(cache, NormalStep(9, 1)));
  Client other_client(options());
  Cache other = other_client.OpenCache().value();
  const Request step = NormalRequest({.q_lens = {2, 1}, .kv_lens = {3, 1}});
  v1::GatedDeltaRequest delta = NormalGatedDelta({.lens = {2, 5}});
  delta.clear_initial_state();
  std::promise<Answer> attended;
  std::promise<GatedDeltaAnswer> recurred;
  if (GetParam()) {
    client.AttentionAsync({&other, &cache}, 0, step, [&](Answer answer) {
      attended.set_value(std::move(answer));
      // A callback may start the next change.
      client.GatedDeltaAsync({&cache, &other}, 1, delta,
                             [&](GatedDeltaAnswer next) { recurred.set_value(std::move(next)); });
    });
  } else {
    attended.set_value(client.Attention({&other, &cache}, 0, step));
    recurred.set_value(client.GatedDelta({&cache, &other}, 1, delta));
  }
  EXPECT_TRUE(recurred.get_future().get().value().out().data() ==
              client.GatedDelta(delta).value().out().data());
  HostLayer other_host;
  other_host.Append(step, 0);
  host.Append(step, 1);
  EXPECT_TRUE(MatchesReference(OneShot(step, {&other_host, &host}), attended.get_future().get()));
  EXPECT_EQ(other.Length(1).value(), 5);
  EXPECT_TRUE(StepIsRight(cache, NormalStep(1, 2)));
}

TEST_P(CacheTest, GatedDeltaCarriesItsStateOn) {
  v1::GatedDeltaRequest second = NormalDeltaStep(2, 2);
  ASSERT_EQ(cache.GatedDelta(1, NormalDeltaStep(5, 1)).status(), absl::OkStatus());
  std::promise<GatedDeltaAnswer> promise;
  cache.GatedDeltaAsync(1, second,
                        [&](GatedDeltaAnswer got) { promise.set_value(std::move(got)); });
  const GatedDeltaAnswer answer = promise.get_future().get();
  *second.mutable_initial_state() = client.GatedDelta(NormalDeltaStep(5, 1)).value().state();
  EXPECT_TRUE(answer.value().out().data() == client.GatedDelta(second).value().out().data());
  EXPECT_TRUE(FailsWith(cache.Truncate(3), StatusCode::kFailedPrecondition, {"fork"}));
}

TEST_P(CacheTest, MisuseIsRefusedAndLeavesTheHandleUsable) {
  const Request pair = NormalRequest({.q_lens = {1, 1}, .kv_lens = {1, 1}});
  EXPECT_TRUE(IsInvalid(client.Attention({&cache, &cache}, 0, pair), {"caches[0]", "caches[1]"}));
  EXPECT_TRUE(IsInvalid(client.Attention({&cache, nullptr}, 0, pair), {"caches[1]"}));
  EXPECT_TRUE(IsInvalid(Attend(cache, pair), {"caches"}));
  Request with_layer = NormalStep(1, 1);
  with_layer.mutable_caches()->set_layer(0);
  EXPECT_TRUE(IsInvalid(Attend(cache, with_layer), {"caches", "layer"}));

  Cache taken = std::move(cache);
  EXPECT_TRUE(IsInvalid(Attend(cache, NormalStep(1, 1)), {"moved"}));
  EXPECT_TRUE(IsInvalid(cache.Export(), {"moved"}));
  EXPECT_TRUE(IsInvalid(client.Attention({&taken, &cache}, 0, pair), {"moved"}));
  EXPECT_TRUE(StepIsRight(taken, NormalStep(1, 1)));
  EXPECT_EQ(client.Attention({&taken, &taken}, 0, AttendOnly(pair)).status(), absl::OkStatus());
}

TEST_P(CacheTest, SecondChangeAtOnceIsAbortedEvenIfItIsTheSame) {
  const Request step = NormalStep(1, 1);
  server.device().Hold();
  Pending first = Send(cache, step);
  EXPECT_TRUE(FailsWith(Attend(cache, step).status(), StatusCode::kAborted, {"under way"}));
  server.device().Release();
  EXPECT_TRUE(Follows(step, first.answer.get()));
  EXPECT_TRUE(StepIsRight(cache, step));
}

TEST_P(CacheTest, EachSuccessAmongRacingThreadsIsOneAppend) {
  const Request step = NormalStep(1, 1);
  std::atomic<int> made = 0;
  {
    std::array<std::jthread, 4> threads;
    for (std::jthread& thread : threads) {
      thread = std::jthread([&] {
        Cache own = client.OpenCache().value();
        for (int i = 0; i < 30; ++i) {
          const absl::Status status = Attend(cache, step).status();
          EXPECT_TRUE(status.ok() || absl::IsAborted(status)) << status;
          made += status.ok() ? 1 : 0;
          EXPECT_EQ(Attend(own, step).status(), absl::OkStatus());
        }
        EXPECT_EQ(own.Length(0).value(), 30);
      });
    }
  }
  EXPECT_EQ(cache.Length(0).value(), made);
}

TEST_P(CacheTest, TimeoutEndsAQueuedStepAndAPastOneSendsNothing) {
  const Request step = NormalStep(1, 1);
  EXPECT_TRUE(StepIsRight(cache, step));
  EXPECT_TRUE(FailsWith(Attend(cache, step, {.timeout = -absl::InfiniteDuration()}).status(),
                        StatusCode::kDeadlineExceeded));
  const Pending blocker = server.Hold();
  EXPECT_TRUE(FailsWith(Attend(cache, step, {.timeout = absl::Milliseconds(100)}).status(),
                        StatusCode::kDeadlineExceeded));
  EXPECT_TRUE(server.WaitUntilQueued(0));
  server.device().Release();
  EXPECT_TRUE(StepIsRight(cache, step));
  EXPECT_EQ(cache.Length(0).value(), 2);
}

TEST_P(CacheTest, CancellingAtAnyMomentAndCallingAgainAppendsOnce) {
  for (uint32_t i = 0; i < 100; ++i) {
    const Request step = NormalStep(1, i);
    Pending attempt = Send(cache, step);
    attempt.answer.wait_for(std::chrono::microseconds(10 * i));
    attempt.handle.Cancel();
    const Answer answer = attempt.answer.get();
    ASSERT_TRUE(Follows(step, absl::IsCancelled(answer.status()) ? Attend(cache, step) : answer));
  }
  EXPECT_EQ(cache.Length(0).value(), 100);
}

TEST_P(CacheTest, DestructionClosesACacheOnceItsCallsHaveEnded) {
  const Request step = NormalStep(1, 1);
  server.device().Hold();
  Pending call = Send(cache, step);
  cache = client.OpenCache().value();
  EXPECT_EQ(OpenCaches(), 2);
  server.device().Release();
  EXPECT_TRUE(Follows(step, call.answer.get()));
  EXPECT_TRUE(Eventually([&] { return OpenCaches() == 1; }));

  {
    Client brief(options());
    const Cache closed_in_the_background = brief.OpenCache().value();
  }
  EXPECT_EQ(OpenCaches(), 1);
}

TEST_P(CacheTest, CacheThatOutlivesItsClientIsCancelledButStillClosed) {
  std::optional<Client> brief(options());
  {
    Cache orphan = brief->OpenCache().value();
    const Request step = NormalStep(1, 1);
    const Pending blocker = server.Hold();
    auto call = std::async(std::launch::async, [&] { return Attend(orphan, step); });
    ASSERT_TRUE(server.WaitUntilQueued(1));
    brief.reset();
    EXPECT_TRUE(FailsWith(call.get().status(), StatusCode::kCancelled));
    EXPECT_TRUE(FailsWith(Attend(orphan, step).status(), StatusCode::kCancelled));
    EXPECT_EQ(OpenCaches(), 2);
  }
  EXPECT_EQ(OpenCaches(), 1);
}

TEST_P(CacheTest, StoppedServerIsUnavailable) {
  EXPECT_TRUE(StepIsRight(cache, NormalStep(1, 1)));
  server.server().Shutdown();
  EXPECT_TRUE(FailsWith(Attend(cache, NormalStep(1, 2)).status(), StatusCode::kUnavailable));
  EXPECT_TRUE(FailsWith(cache.Close(), StatusCode::kUnavailable));
}

TEST_P(CacheTest, ACallbackMayWaitForAnotherCallOnItsConnection) {
  Client narrow({.address = server.server().address(), .connections = 1});
  Cache own = narrow.OpenCache().value();
  std::packaged_task<bool(const Answer&)> then([&](const Answer& first) {
    return Follows(NormalStep(2, 1), first) && StepIsRight(own, NormalStep(1, 2));
  });
  std::future<bool> both_right = then.get_future();
  own.AttentionAsync(0, NormalStep(2, 1), std::move(then));
  EXPECT_TRUE(both_right.get());
}

TEST(LargeCacheCall, GoesInChunksWhetherItsRequestOrItsReplyIsLarge) {
  TestServer server(CpuDeviceForTest());
  Cache cache = server.client().OpenCache().value();
  const RequestSpec spec{.heads = 1, .key_size = 1, .value_size = 576};
  const Request step = NormalStep(2, 1, spec);
  HostLayer host;
  host.Append(step);
  // Nearly all of the request is padding.
  v1::WriteCacheRequest write = StoreOnly(step);
  for (v1::Tensor* tensor : {write.mutable_k(), write.mutable_v()}) {
    while (tensor->shape(0) < 30'000) AppendRows(*tensor, v1::Tensor(*tensor));
  }
  ASSERT_EQ(cache.Append(0, write), absl::OkStatus());

  // The request is 120 KB, and does not say that the reply is 69 MB.
  Request query;
  *query.mutable_q() = NormalTensor(v1::DTYPE_FLOAT32, {30'000, 1, 1}, 2);
  query.add_q_lens(30'000);
  EXPECT_TRUE(MatchesReference(OneShot(query, {&host}), cache.Attention(0, query), /*step=*/997));
  EXPECT_EQ(cache.Attention(0, step).status(), absl::OkStatus());
  EXPECT_EQ(cache.Length(0).value(), 4);
}

}  // namespace
}  // namespace attnd::testing
