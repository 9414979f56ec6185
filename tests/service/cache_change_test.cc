// A change to a cache is made once and whole, or not at all.
#include <limits>
#include <random>

#include "tests/service/cache_fixture.h"

namespace attnd::testing {
namespace {

using absl::StatusCode;

class CacheChange : public CacheFixture {
 protected:
  CacheChange() : CacheFixture({.limits = {.kept_reply_bytes = 10'000}}) {}
};

TEST_F(CacheChange, RepeatGetsTheKeptReplyWithoutTheDevice) {
  const Request step = On({&cache}, NormalStep(10, 2));
  const Answer first = raw.Call(step);
  EXPECT_TRUE(Follows(step, first));
  // Reads in between take no number.
  EXPECT_TRUE(IsIntact());
  const int64_t uploads = server.device().uploads();
  for (int i = 0; i < 2; ++i) EXPECT_TRUE(SameBits(first, raw.Call(step)));
  EXPECT_EQ(server.device().uploads(), uploads);
  EXPECT_EQ(raw.Describe(cache).value().change(), cache.change);
  EXPECT_TRUE(IsIntact());
}

TEST_F(CacheChange, RepeatNeitherDecaysNorStoresTwice) {
  const auto delta = On({&cache}, NormalDeltaStep(3, 2), kStateLayer);
  const GatedDeltaAnswer first = raw.Call(delta);
  const absl::Cord state = raw.Read(cache, kStateLayer).value().state().data();
  EXPECT_TRUE(SameBits(first, raw.Call(delta)));
  EXPECT_TRUE(raw.Read(cache, kStateLayer).value().state().data() == state);
  EXPECT_EQ(raw.Layer(cache, kStateLayer).length(), 7);

  const auto write = On({&cache}, StoreOnly(NormalStep(5, 2)));
  for (int i = 0; i < 2; ++i) EXPECT_EQ(raw.Call(write).status(), absl::OkStatus());
  EXPECT_EQ(raw.Layer(cache).length(), 65);

  v1::TruncateCacheRequest truncate;
  truncate.add_lengths(9);
  truncate = On({&cache}, truncate);
  for (int i = 0; i < 2; ++i) EXPECT_EQ(raw.Call(truncate).status(), absl::OkStatus());
  EXPECT_EQ(raw.Layer(cache).length(), 9);
}

TEST_F(CacheChange, OlderNumberIsAbortedAndAnyHigherOneIsNew) {
  const Request older = On({&cache}, NormalStep(1, 2));
  EXPECT_TRUE(Follows(older, raw.Call(older)));
  cache.change = std::numeric_limits<uint64_t>::max() - 1;
  const Request last = On({&cache}, NormalStep(1, 3));
  EXPECT_TRUE(Follows(last, raw.Call(last)));
  EXPECT_TRUE(FailsWith(raw.Call(older).status(), StatusCode::kAborted));
  EXPECT_TRUE(IsIntact());
}

TEST_F(CacheChange, LastNumberWithAnotherRequestIsAborted) {
  const Request step = On({&cache}, NormalStep(1, 2));
  const Answer first = raw.Call(step);
  EXPECT_TRUE(Follows(step, first));
  std::vector<Request> others(5, step);
  *others[0].mutable_q() = NormalStep(1, 3).q();
  *others[1].mutable_v() = NormalStep(1, 3).v();
  others[2].set_scale(2);
  others[3].mutable_caches()->set_layer(5);
  others[4].set_return_lse(false);
  for (size_t i = 0; i < others.size(); ++i) {
    EXPECT_TRUE(FailsWith(raw.Call(others[i]).status(), StatusCode::kAborted)) << "request " << i;
  }
  --cache.change;
  EXPECT_TRUE(FailsWith(raw.Truncate(cache, 1, 0), StatusCode::kAborted));
  EXPECT_TRUE(SameBits(first, raw.Call(step)));
  EXPECT_TRUE(IsIntact());
}

TEST_F(CacheChange, RepeatThatDiffersInAnyOneByteIsAborted) {
  // Large enough to be hashed on another thread. Its reply is empty, and so kept.
  const auto write = On({&cache}, StoreOnly(NormalStep(700, 2, {.key_size = 64})), 5);
  ASSERT_GT(write.k().data().size(), 128 << 10);
  ASSERT_EQ(raw.Call(write).status(), absl::OkStatus());
  std::mt19937 random(1);
  for (int i = 0; i < 40; ++i) {
    auto other = write;
    v1::Tensor& tensor = i % 2 == 0 ? *other.mutable_k() : *other.mutable_v();
    std::string data(tensor.data());
    const size_t at = random() % data.size();
    ++data[at];
    tensor.set_data(data);
    EXPECT_TRUE(FailsWith(raw.Call(other).status(), StatusCode::kAborted)) << "byte " << at;
  }
  EXPECT_EQ(raw.Call(write).status(), absl::OkStatus());
  EXPECT_EQ(raw.Layer(cache, 5).length(), 700);
}

TEST_F(CacheChange, ChangeToManyRepeatsOnlyWhileItIsTheLastOfEach) {
  RawCache& fork = raw.Fork(cache);
  EXPECT_EQ(raw.Describe(fork).value().change(), 0);
  const Request both = On({&cache, &fork}, NormalRequest({.q_lens = {1, 1}, .kv_lens = {1, 2}}));
  EXPECT_TRUE(SameBits(raw.Call(both), raw.Call(both)));
  host.Append(both);

  Request half_new = both;
  half_new.mutable_caches()->set_changes(1, fork.change + 1);
  EXPECT_TRUE(FailsWith(raw.Call(half_new).status(), StatusCode::kAborted));
  ASSERT_EQ(raw.Truncate(fork, 61, 0), absl::OkStatus());
  EXPECT_TRUE(FailsWith(raw.Call(both).status(), StatusCode::kAborted));
  EXPECT_EQ(raw.Layer(fork).length(), 61);
  EXPECT_TRUE(IsIntact());
}

TEST_F(CacheChange, ReplyTooLargeToKeepIsComputedAgainWithNoMorePages) {
  // Each token has 136 bytes of out and lse.
  const Request kept = On({&cache}, NormalStep(73, 2));
  const Answer first = raw.Call(kept);
  EXPECT_TRUE(Follows(kept, first));
  EXPECT_TRUE(SameBits(first, raw.Call(kept)));

  const Request large = On({&cache}, NormalStep(74, 3));
  const Answer lost = raw.Call(large);
  EXPECT_TRUE(Follows(large, lost));
  ASSERT_TRUE(server.WaitUntilIdle());
  const int64_t used = raw.UsedBytes();
  server.device().Hold();
  auto repeat = raw.Start(large);
  server.device().WaitUntilHolding(1);
  EXPECT_EQ(raw.UsedBytes(), used);
  server.device().Release();
  EXPECT_TRUE(SameBits(lost, repeat.answer.get()));

  Request other = large;
  *other.mutable_v() = NormalStep(74, 4).v();
  EXPECT_TRUE(FailsWith(raw.Call(other).status(), StatusCode::kAborted));
  EXPECT_TRUE(IsIntact());
}

TEST_F(CacheChange, ReplyTooLargeToKeepIsComputedAgainThoughItsKeysWereFreed) {
  RawCache& window = raw.Open({{0, 64}});
  const auto step = [&](int32_t tokens, uint32_t seed) {
    Request request = On({&window}, NormalStep(tokens, seed));
    request.set_window_left(64);
    request.set_verify(true);
    return request;
  };
  HostLayer all;
  for (const int32_t tokens : {300, 10, 300, 90, 1}) {
    const Request request = step(tokens, tokens + all.length());
    all.Append(request);
    const Answer first = raw.Call(request);
    EXPECT_TRUE(MatchesReference(OneShot(request, {&all}), first));
    const Answer again = raw.Call(request);
    EXPECT_TRUE(SameBits(first, again));
    EXPECT_TRUE(again.value().verification().passed());
    EXPECT_TRUE(Holds(raw.Read(window), all, all.length() - 64));
  }
}

TEST_F(CacheChange, ReplyTooLargeToKeepIsComputedAgainFromTheStateBefore) {
  const int64_t used = raw.UsedBytes();
  const auto delta = On({&cache}, NormalDeltaStep(300, 2), kStateLayer);
  const GatedDeltaAnswer first = raw.Call(delta);
  ASSERT_GT(first.value().out().data().size(), 10'000);
  const absl::Cord state = raw.Read(cache, kStateLayer).value().state().data();
  for (int i = 0; i < 2; ++i) EXPECT_TRUE(SameBits(first, raw.Call(delta)));
  EXPECT_TRUE(raw.Read(cache, kStateLayer).value().state().data() == state);
  EXPECT_EQ(raw.Layer(cache, kStateLayer).length(), 304);

  // The next change lets the old state go.
  ASSERT_EQ(raw.Truncate(cache, 59, 0), absl::OkStatus());
  EXPECT_TRUE(Eventually([&] { return raw.UsedBytes() == used; }));
}

TEST_F(CacheChange, WhileOneIsUnderWayChangesAreAbortedAndReadsSeeThePast) {
  const HostLayer before = host;
  const Request step = On({&cache}, NormalStep(10, 2));
  server.device().Hold();
  auto running = raw.Start(step);
  server.device().WaitUntilHolding(1);

  EXPECT_TRUE(FailsWith(raw.Call(step).status(), StatusCode::kAborted));
  EXPECT_TRUE(
      FailsWith(raw.Call(On({&cache}, NormalStep(1, 3), 9)).status(), StatusCode::kAborted));
  EXPECT_TRUE(FailsWith(raw.Truncate(cache, 0, 0), StatusCode::kAborted));
  const v1::CacheInfo info = raw.Describe(cache).value();
  EXPECT_TRUE(info.busy());
  EXPECT_EQ(info.change(), 2);
  EXPECT_EQ(info.layers(0).length(), 60);

  // The fork shares the page that the step is writing, and writes the same slots.
  RawCache& fork = raw.Fork(cache);
  const Request fork_step = On({&fork}, NormalStep(2, 4));
  const Request query = On({&cache}, AttendOnly(NormalStep(1, 5)));
  auto forked = raw.Start(fork_step);
  auto attended = raw.Start(query);
  auto read = raw.Start(On({&cache}, v1::ReadCacheRequest()));
  EXPECT_TRUE(server.WaitUntilQueued(3));
  server.device().Release();

  EXPECT_TRUE(Follows(step, running.answer.get()));
  EXPECT_TRUE(MatchesReference(OneShot(query, {&before}), attended.answer.get()));
  EXPECT_TRUE(Holds(read.answer.get(), before));
  HostLayer branch = before;
  branch.Append(fork_step);
  EXPECT_TRUE(MatchesReference(OneShot(fork_step, {&branch}), forked.answer.get()));
  EXPECT_TRUE(Holds(raw.Read(fork), branch));
  EXPECT_TRUE(IsIntact());
}

TEST_F(CacheChange, QueuedReadIsSparedByALaterRollbackAndWrite) {
  const HostLayer before = host;
  const Request query = On({&cache}, AttendOnly(NormalStep(1, 2)));
  const Pending blocker = server.Hold();
  auto attended = raw.Start(query);
  ASSERT_TRUE(server.WaitUntilQueued(1));
  ASSERT_EQ(raw.Truncate(cache, 10, 0), absl::OkStatus());
  host.Truncate(10);
  const Request step = On({&cache}, NormalStep(5, 3));
  auto stepped = raw.Start(step);
  ASSERT_TRUE(server.WaitUntilQueued(2));
  server.device().Release();
  EXPECT_TRUE(MatchesReference(OneShot(query, {&before}), attended.answer.get()));
  EXPECT_TRUE(Follows(step, stepped.answer.get()));
}

TEST_F(CacheChange, DeviceFailureLeavesTheCacheAsItWasAndUsesNoNumber) {
  using enum FakeDevice::Step;
  const auto expect_undone = [&](FakeDevice::Step fault, const auto& request) {
    ASSERT_TRUE(server.WaitUntilIdle());
    const int64_t used = raw.UsedBytes();
    const std::string info = raw.Describe(cache).value().SerializeAsString();
    server.device().FailNext(fault, absl::InternalError("the fuse blew"));
    EXPECT_TRUE(FailsWith(raw.Call(request).status(), StatusCode::kInternal, {"the fuse blew"}));
    EXPECT_TRUE(Eventually([&] { return raw.UsedBytes() == used; }));
    EXPECT_EQ(raw.Describe(cache).value().SerializeAsString(), info);
    EXPECT_TRUE(IsIntact());
  };
  for (const FakeDevice::Step fault : {kUpload, kLaunch, kDownload, kFinish}) {
    const Request step = On({&cache}, NormalStep(70, 2));
    expect_undone(fault, step);
    expect_undone(fault, On({&cache}, NormalStep(1, 2), 9));
    expect_undone(fault, On({&cache}, NormalDeltaStep(3, 2), kStateLayer));
    if (fault != kDownload) expect_undone(fault, On({&cache}, StoreOnly(NormalStep(70, 3))));
    EXPECT_TRUE(Follows(step, raw.Call(step)));
  }
}

TEST_F(CacheChange, FailureKeepsTheReplyOfTheChangeBefore) {
  const Request step = On({&cache}, NormalStep(1, 2));
  const Answer first = raw.Call(step);
  server.device().FailNext(FakeDevice::Step::kLaunch, absl::InternalError("the fuse blew"));
  EXPECT_FALSE(raw.Call(On({&cache}, NormalStep(1, 3))).ok());
  EXPECT_TRUE(SameBits(first, raw.Call(step)));
}

TEST_F(CacheChange, StepCancelledWhileQueuedIsNeverMade) {
  const int64_t used = raw.UsedBytes();
  const Request step = On({&cache}, NormalStep(70, 2));
  const Pending blocker = server.Hold();
  auto queued = raw.Start(step);
  ASSERT_TRUE(server.WaitUntilQueued(1));
  queued.cancel();
  EXPECT_TRUE(FailsWith(queued.answer.get().status(), StatusCode::kCancelled));
  EXPECT_TRUE(WaitUntilNotBusy());
  EXPECT_TRUE(Eventually([&] { return raw.UsedBytes() == used; }));
  server.device().Release();
  EXPECT_TRUE(IsIntact());
  EXPECT_TRUE(Follows(step, raw.Call(step)));
}

TEST_F(CacheChange, StepCancelledWhileRunningIsMadeOnceByItsRetry) {
  const Request step = On({&cache}, NormalStep(70, 2));
  server.device().Hold();
  auto running = raw.Start(step);
  server.device().WaitUntilHolding(1);
  running.cancel();
  EXPECT_TRUE(FailsWith(running.answer.get().status(), StatusCode::kCancelled));
  // Its launch has yet to write, so no other change may start.
  EXPECT_TRUE(FailsWith(raw.Call(step).status(), StatusCode::kAborted));
  server.device().Release();
  EXPECT_TRUE(WaitUntilNotBusy());
  EXPECT_TRUE(Follows(step, raw.Call(step)));
  EXPECT_TRUE(IsIntact());
}

TEST_F(CacheChange, StepUnderWayOutlivesTheCloseOfItsCache) {
  const Request step = On({&cache}, NormalStep(70, 2));
  const Pending blocker = server.Hold();
  auto queued = raw.Start(step);
  ASSERT_TRUE(server.WaitUntilQueued(1));
  EXPECT_EQ(raw.Close(cache), absl::OkStatus());
  EXPECT_GT(raw.UsedBytes(), 0);
  server.device().Release();
  EXPECT_TRUE(Follows(step, queued.answer.get()));
  EXPECT_TRUE(FailsWith(raw.Call(step).status(), StatusCode::kNotFound));
}

}  // namespace
}  // namespace attnd::testing
