// The gated delta rule with its state in a cache.
#include <vector>

#include "tests/contract/cache_contract.h"

namespace attnd::testing {
namespace {

using absl::StatusCode;
using v1::GatedDeltaRequest;

// Of one packed sequence.
GatedDeltaRequest Tokens(GatedDeltaRequest request, int32_t first, int32_t count) {
  for (v1::Tensor* tensor : {request.mutable_q(), request.mutable_k(), request.mutable_v(),
                             request.mutable_g(), request.mutable_beta()}) {
    *tensor = Rows(*tensor, first, count);
  }
  request.set_lens(0, count);
  return request;
}

absl::Cord StateOf(RawClient& raw, RawCache& cache) {
  return raw.Read(cache).value().state().data();
}

TEST_P(CacheContract, GatedDeltaInStepsEqualsOneShot) {
  const std::array pieces = {1, 70, 1, 0, 1, backend().long_length, 3, 1};
  for (GatedDeltaSpec spec : std::vector<GatedDeltaSpec>{
           {.q_heads = 1, .v_heads = 2, .key_size = OnGpu() ? 128 : 32},
           {.q_heads = 1, .key_size = 30, .value_size = 17, .g_per_channel = true}}) {
    spec.dtype = dtype();
    // A state needs one gap that holds all of it.
    Serve(16, {.heads = 4, .kv_heads = 4, .key_size = 128});
    PoisonAndScatter();
    GatedDeltaRequest whole = NormalDeltaStep(77 + backend().long_length, 1, spec);
    whole.set_l2norm(spec.g_per_channel);
    RawCache& cache = raw().Open();
    v1::GatedDeltaReply joined;
    int32_t first = 0;
    for (const int32_t count : pieces) {
      const GatedDeltaAnswer answer = raw().Call(On({&cache}, Tokens(whole, first, count)));
      ASSERT_EQ(answer.status(), absl::OkStatus());
      EXPECT_FALSE(answer->has_state());
      AppendRows(*joined.mutable_out(), answer->out());
      first += count;
    }
    *joined.mutable_state() = raw().Read(cache).value().state();
    EXPECT_TRUE(MatchesReference(whole, joined)) << Describe(whole);
    EXPECT_TRUE(raw().Layer(cache).recurrent());
    EXPECT_EQ(raw().Layer(cache).length(), first);
  }
}

TEST_P(CacheContract, GatedDeltaStepsManyCachesFromWrittenStates) {
  Serve(32);
  PoisonAndScatter();
  for (const v1::Layout layout : kLayouts) {
    GatedDeltaRequest whole =
        NormalGatedDelta({.dtype = dtype(), .layout = layout, .lens = {5, 0, 67}});
    *whole.mutable_token_mask() = layout == v1::LAYOUT_PACKED ? RandomMask(v1::DTYPE_BOOL, {72})
                                                              : RandomMask(v1::DTYPE_BOOL, {3, 67});
    const std::vector<RawCache*> caches = {&raw().Open(), &raw().Open(), &raw().Open()};
    v1::WriteCacheRequest write;
    *write.mutable_state() = whole.initial_state();
    Assign(write.mutable_lens(), {10, 20, 30});
    ASSERT_EQ(raw().Call(On(caches, write, 4)).status(), absl::OkStatus());

    GatedDeltaRequest step = whole;
    step.clear_initial_state();
    step.set_verify(true);
    GatedDeltaAnswer answer = raw().Call(On(caches, step, 4));
    ASSERT_EQ(answer.status(), absl::OkStatus());
    EXPECT_TRUE(answer->verification().passed());
    EXPECT_GT(answer->verification().relative_error(), 0);
    for (int i = 0; i < 3; ++i) {
      AppendRows(*answer->mutable_state(), raw().Read(*caches[i], 4).value().state());
      EXPECT_EQ(raw().Layer(*caches[i], 4).length(), write.lens(i) + whole.lens(i));
      ASSERT_EQ(raw().Close(*caches[i]), absl::OkStatus());
    }
    EXPECT_TRUE(MatchesReference(whole, answer)) << v1::Layout_Name(layout);
  }
}

TEST_P(CacheContract, StateCannotBeTruncatedButAForkKeepsIt) {
  Serve(16);
  const auto step = [](uint32_t seed) { return NormalDeltaStep(3, seed, {.dtype = dtype()}); };
  RawCache& cache = raw().Open();
  ASSERT_TRUE(raw().Call(On({&cache}, step(1))).ok());
  ASSERT_TRUE(raw().Call(On({&cache}, Draw(3), 1)).ok());
  const absl::Cord before = StateOf(raw(), cache);
  const double pages = UsedPages();
  RawCache& fork = raw().Fork(cache);
  EXPECT_EQ(UsedPages(), pages);

  const GatedDeltaAnswer first = raw().Call(On({&cache}, step(2)));
  EXPECT_TRUE(FailsWith(raw().Truncate(cache, 2), StatusCode::kFailedPrecondition, {"fork"}));
  EXPECT_EQ(raw().Layer(cache, 1).length(), 3);
  EXPECT_EQ(raw().Truncate(cache, 6), absl::OkStatus());
  EXPECT_EQ(raw().Truncate(cache, 2, /*layer=*/1), absl::OkStatus());

  EXPECT_TRUE(StateOf(raw(), fork) == before);
  EXPECT_TRUE(SameBits(first, raw().Call(On({&fork}, step(2)))));
  EXPECT_TRUE(StateOf(raw(), fork) == StateOf(raw(), cache));
}

TEST_P(CacheContract, StepWithNoRoomForTheNewStateKeepsTheOld) {
  Serve(8);
  const GatedDeltaRequest step = NormalDeltaStep(2, 1, {.dtype = dtype()});
  RawCache& cache = raw().Open();
  ASSERT_TRUE(raw().Call(On({&cache}, step)).ok());
  const absl::Cord before = StateOf(raw(), cache);
  RawCache& filler = raw().Open();
  while (
      raw().Call(On({&filler}, StoreOnly(NormalStep(64, 1, {.heads = 1, .key_size = 4})))).ok()) {
  }
  EXPECT_TRUE(FailsWith(raw().Call(On({&cache}, step)).status(), StatusCode::kResourceExhausted));
  EXPECT_TRUE(StateOf(raw(), cache) == before);
  ASSERT_EQ(raw().Close(filler), absl::OkStatus());
  EXPECT_EQ(raw().Call(On({&cache}, step)).status(), absl::OkStatus());
}

TEST_P(CacheContract, GatedDeltaStepsOfDifferentCallersShareABatchWithTheSameBitsAsAlone) {
  RawClient caller(server().server());
  std::vector<RawCache*> caches;
  std::vector<RawCache*> forks;
  std::vector<GatedDeltaAnswer> alone;
  const auto step = [](uint32_t seed) { return NormalDeltaStep(1, seed, {.dtype = dtype()}); };
  for (uint32_t i = 0; i < 3; ++i) {
    caches.push_back(&caller.Open());
    for (uint32_t past = 0; past < i; ++past)
      ASSERT_TRUE(caller.Call(On({caches[i]}, step(9))).ok());
    forks.push_back(&caller.Fork(*caches[i]));
    alone.push_back(caller.Call(On({forks[i]}, step(i))));
  }
  std::vector<RawCall<v1::GatedDeltaReply>> calls;
  WhileSlotsAreBusy([&] {
    for (uint32_t i = 0; i < 3; ++i) calls.push_back(caller.Start(On({caches[i]}, step(i))));
    EXPECT_TRUE(server().WaitUntilQueued(3));
  });
  for (uint32_t i = 0; i < 3; ++i) {
    const GatedDeltaAnswer together = calls[i].answer.get();
    ASSERT_TRUE(SameBits(alone[i], together));
    EXPECT_EQ(together->stats().batch_size(), 3);
    EXPECT_TRUE(StateOf(caller, *caches[i]) == StateOf(caller, *forks[i]));
  }
  caller.CloseAll();
}

}  // namespace
}  // namespace attnd::testing
