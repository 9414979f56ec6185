#include <atomic>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/status_macros.h"
#include "server/ops/cache/operations.h"
#include "tests/engine/engine_fixture.h"

namespace attnd::ops {
namespace {

class CacheRace : public EngineFixture {
 protected:
  absl::StatusOr<Outcome> Run(absl::StatusOr<engine::Operation> operation, uint32_t seed = 0,
                              bool cancel = false) {
    ABSL_RETURN_IF_ERROR(operation.status());
    ABSL_ASSIGN_OR_RETURN(const auto job, engine->Admit(*std::move(operation)));
    auto outcome = Submit(job, RandomPayload(job->operation, seed)).outcome;
    if (cancel) engine->Cancel(*job);
    return outcome.get();
  }

  // Whether the step was made. Another caller may take its number first.
  bool Step(const std::string& id, int64_t tokens, uint32_t seed, bool cancel = false) {
    AttentionHeader header = SelfAttention(tokens, 1, 4);
    header.options.verify = true;
    header.caches = {.ids = id, .changes = {backend->caches.Describe(id).value().change + 1}};
    const absl::StatusOr<Outcome> outcome =
        Run(MakeAttention(std::move(header), limits, &backend->caches), seed, cancel);
    if (outcome.ok()) {
      EXPECT_TRUE(outcome->verification.value_or(Verification()).passed);
    } else {
      EXPECT_TRUE(absl::IsAborted(outcome.status()) || absl::IsCancelled(outcome.status()))
          << outcome.status();
    }
    return outcome.ok();
  }

  std::string Keys(const std::string& id, int32_t count) {
    const ReadHeader header = {.caches = {.ids = id}, .count = count};
    const absl::Cord payload = Run(MakeRead(header, backend->caches)).value().payload;
    return std::string(payload.Subcord(0, payload.size() / 2));
  }

  int32_t Length(const std::string& id) {
    return backend->caches.Describe(id).value().layers.at(0).length;
  }
};

TEST_F(CacheRace, CallersThatShareACacheLoseNoTokenAndNoPage) {
  constexpr uint32_t kCallers = 4;
  constexpr uint32_t kRounds = 60;
  Start(3);
  store::CacheStore& store = backend->caches;
  const std::string shared = store.Open({}, {}).value().id;
  ASSERT_TRUE(Step(shared, 1, 0));
  std::atomic<int64_t> tokens = 1;

  const auto round = [&](uint32_t seed) {
    std::mt19937 random(seed);
    const int64_t count = 1 + static_cast<int64_t>(random() % 5);
    if (Step(shared, count, seed, /*cancel=*/random() % 4 == 0)) tokens += count;

    // The fork and its parent both go on from the page that they share.
    const std::string fork = store.Fork(shared).value().id;
    const int32_t length = Length(fork);
    const std::string before = Keys(fork, length);
    EXPECT_TRUE(Step(fork, 2, seed));
    EXPECT_EQ(Keys(fork, length), before);
    EXPECT_EQ(Keys(shared, length), before);
    EXPECT_TRUE(store.Close(fork).ok());
  };
  {
    std::vector<std::jthread> callers(kCallers);
    for (uint32_t caller = 0; caller < kCallers; ++caller) {
      callers[caller] = std::jthread([&, caller] {
        for (uint32_t i = 1; i <= kRounds; ++i) round(caller * kRounds + i);
      });
    }
  }

  EXPECT_EQ(Length(shared), tokens);
  EXPECT_TRUE(store.Close(shared).ok());
  engine->Drain(absl::Seconds(60));
  EXPECT_EQ(store.Usage().front().used_bytes, 0);
  EXPECT_EQ(store.budget().used(), 0);
}

TEST_F(CacheRace, StepOnTwoDevicesGoesNoFurtherAfterAFault) {
  Start(1, 4 << 20, /*device_count=*/2);
  store::CacheStore& store = backend->caches;
  AttentionHeader header = SelfAttention(2, 1, 4);
  header.options.q_lens = {1, 1};
  header.options.kv_lens = {1, 1};
  header.caches = {.ids = store.Open({}, {}).value().id, .changes = {1, 1}};
  header.caches->ids += store.Open({}, {}).value().id;
  const auto job = engine->Admit(MakeAttention(std::move(header), limits, &store).value()).value();
  ASSERT_EQ(job->devices.size(), 2);
  FakeDevice& first = *fakes[job->devices.back() == fakes[0] ? 0 : 1];
  first.Hold();
  auto outcome = Submit(job).outcome;
  first.WaitUntilHolding(1);
  // The first watch may find that the batch has just moved.
  for (int i = 0; i < 2; ++i) engine->WatchDevices(absl::Hours(1));
  first.Release();
  EXPECT_THAT(outcome.get(), FailsWith(absl::StatusCode::kUnavailable, "has hung"));
  EXPECT_EQ(fakes[0]->uploads() + fakes[1]->uploads(), 1);
}

}  // namespace
}  // namespace attnd::ops
