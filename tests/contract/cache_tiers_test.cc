// Caches that are larger than their pool.
#include <vector>

#include "tests/contract/cache_contract.h"

namespace attnd::testing {
namespace {

const RequestSpec kNarrow = {.heads = 2, .kv_heads = 1, .key_size = 16};

TEST_P(CacheContract, AContextLargerThanThePoolGivesTheSameBitsALayerAtATime) {
  constexpr int32_t kLayers = 6;
  const auto generate = [&] {
    RequestSpec spec = kNarrow;
    spec.dtype = dtype();
    RawCache& cache = raw().Open();
    std::vector<std::string> outs;
    uint32_t seed = 0;
    for (const int32_t tokens : {126, 1, 1, 1, 20}) {
      for (int32_t layer = 0; layer < kLayers; ++layer) {
        const Request step = On({&cache}, NormalStep(tokens, ++seed, spec), 2 * layer);
        outs.emplace_back(raw().Call(step).value().out().data());
      }
      const auto recur = On({&cache}, NormalDeltaStep(2, ++seed, {.dtype = dtype()}), 5);
      outs.emplace_back(raw().Call(recur).value().out().data());
    }
    return outs;
  };
  Serve(64, kNarrow);
  const std::vector<std::string> resident = generate();
  EXPECT_EQ(Pools().front().paging.misses, 0);
  for (const Spill& spill : {Spill{.memory = 64}, {.disk = 64}, {.memory = 4, .disk = 64}}) {
    Serve(8, kNarrow, spill);
    EXPECT_TRUE(generate() == resident) << spill.memory << " and " << spill.disk << " pages";
    EXPECT_GT(Pools().front().paging.loaded_bytes, Pools().front().bytes);
  }
}

TEST_P(CacheContract, AStepIsRefusedOnlyWhenEveryTierIsFull) {
  Serve(4, kNarrow, {.memory = 4, .disk = 7});
  // Three pages' room is kept for changing places.
  std::vector<Mirrored> caches(6);
  for (Mirrored& cache : caches) cache = Open(128);
  EXPECT_TRUE(FailsWith(Step({caches.data()}, Draw(1)).status(),
                        absl::StatusCode::kResourceExhausted,
                        {"--cache-memory", "--spill-memory", "--spill-disk"}));
  for (Mirrored& cache : caches) EXPECT_TRUE(StepIsRight({&cache}, AttendOnly(Draw(1))));
  ASSERT_EQ(raw().Close(*caches.back().cache), absl::OkStatus());
  EXPECT_TRUE(StepIsRight({caches.data()}, Draw(1)));
}

TEST_P(CacheContract, ACallNeedsRoomOnlyForThePagesThatItTouches) {
  Serve(4, kNarrow, {.disk = 32});
  Mirrored parent = Open(200);
  Mirrored fork = Fork(parent);
  EXPECT_TRUE(StepIsRight({&parent, &fork}, AttendOnly(Draw(v1::LAYOUT_PACKED, {1, 1}, {1, 1}))));
  for (int i = 0; i < 3; ++i) Store(fork, 100);
  EXPECT_TRUE(FailsWith(Step({&fork}, Draw(1)).status(), absl::StatusCode::kInvalidArgument,
                        {"at once", "--cache-memory"}));
  v1::ReadCacheRequest read;
  read.set_first(330);
  EXPECT_TRUE(Holds(raw().Call(On({fork.cache}, read)), fork.host, 330));
  Truncate(fork, 250);
  EXPECT_TRUE(StepIsRight({&fork}, Draw(1)));
  EXPECT_TRUE(IsIntact(parent));
}

TEST_P(CacheContract, CallsThatEachNeedMostOfThePoolAllFinish) {
  Serve(5, kNarrow, {.memory = 6, .disk = 32});
  std::vector<Mirrored> caches(4);
  for (Mirrored& cache : caches) cache = Open(250);
  for (int round = 0; round < 8; ++round) {
    const Request step = Draw(1);
    std::vector<RawCall<v1::AttentionReply>> calls;
    calls.reserve(caches.size());
    for (const Mirrored& cache : caches) calls.push_back(raw().Start(On({cache.cache}, step)));
    for (size_t i = 0; i < calls.size(); ++i) {
      caches[i].host.Append(step);
      EXPECT_TRUE(MatchesReference(OneShot(step, {&caches[i].host}), calls[i].answer.get()));
    }
  }
}

}  // namespace
}  // namespace attnd::testing
