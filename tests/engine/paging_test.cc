// Calls whose pages are not on the device.
#include <future>
#include <string>

#include "tests/engine/engine_fixture.h"
#include "tests/engine/page_source.h"

namespace attnd::ops {
namespace {

using store::Soon;
using store::TestSource;

class Paging : public EngineFixture {
 protected:
  static constexpr store::KeyFormat kFormat = {.key_size = 4, .value_size = 4};

  void TearDown() override {
    for (const auto& source : sources) source->Open();
    EngineFixture::TearDown();
  }

  // Each layer has three pages of zeros, in a source of its own that is shut.
  std::string OpenSaved(int32_t layers) {
    store::Snapshot snapshot = {&backend->caches.ChoosePool()};
    for (int32_t layer = 0; layer < layers; ++layer) {
      sources.push_back(std::make_shared<TestSource>(std::vector<std::byte>(3 * kFormat.bytes())));
      sources.back()->shut = true;
      snapshot.layers[layer] =
          MakeKeyLayer(kFormat, {0, 150},
                       snapshot.pool->FromSource(3, kFormat, {sources.back()}).value(),
                       backend->caches.budget())
              .value();
    }
    return backend->caches.OpenSnapshot(snapshot).value().id;
  }

  absl::StatusOr<std::shared_ptr<Job>> AdmitStep(const std::string& id, int32_t layer = 0,
                                                 uint64_t token = 0) {
    AttentionHeader header = SelfAttention(1, 1, 4);
    header.options.verify = true;
    const uint64_t last = backend->caches.Describe(id, {token}).value().change;
    header.caches = {.ids = id, .changes = {last + 1}, .layer = layer, .token = token};
    return engine->Admit(MakeAttention(std::move(header), limits, &backend->caches).value());
  }
  Pending Step(const std::string& id, int32_t layer = 0) {
    return Submit(AdmitStep(id, layer).value());
  }
  store::PagingCounts counts() { return backend->caches.Usage().front().paging; }

  std::vector<std::shared_ptr<TestSource>> sources;
};

TEST_F(Paging, ACallThatWaitsHoldsNoSlotAndDelaysNobody) {
  Start(1);
  Pending waiting = Step(OpenSaved(1));
  ASSERT_TRUE(Soon([&] { return sources[0]->reads > 0; }));
  EXPECT_EQ(engine->load().busy_slots[0], 0);
  EXPECT_EQ(engine->load().queued_requests, 1);
  EXPECT_TRUE(Call(SelfAttention(3)).ok());
  EXPECT_TRUE(Step(backend->caches.Open({}, {}).value().id).outcome.get().ok());
  const std::string other = OpenSaved(1);
  sources[1]->Open();
  EXPECT_TRUE(Step(other).outcome.get().ok());

  sources[0]->Open();
  EXPECT_TRUE(waiting.outcome.get().value().verification.value().passed);
  EXPECT_EQ(counts().hits, 1);
  EXPECT_EQ(counts().misses, 2);
  EXPECT_GT(counts().wait_seconds, 0);
}

TEST_F(Paging, ACallThatWaitsCanBeCancelled) {
  Start(1);
  const std::string id = OpenSaved(1);
  Pending waiting = Step(id);
  ASSERT_TRUE(Soon([&] { return sources[0]->reads > 0; }));
  engine->Cancel(*waiting.job);
  EXPECT_THAT(waiting.outcome.get(), FailsWith(absl::StatusCode::kCancelled, "cancelled"));
  EXPECT_TRUE(backend->caches.Close(id).ok());
  sources[0]->Open();
  EXPECT_TRUE(Soon([&] { return backend->caches.budget().used() == 0; }));
}

TEST_F(Paging, ACallThatWaitsEndsWithAFault) {
  Start(1);
  Pending waiting = Step(OpenSaved(1));
  OccupySlot();
  for (int i = 0; i < 2; ++i) engine->WatchDevices(absl::Hours(1));
  EXPECT_THAT(waiting.outcome.get(), FailsWith(absl::StatusCode::kUnavailable, "has hung"));
}

TEST_F(Paging, ACallOnTwoDevicesWaitsForItsPagesOnEachInTurn) {
  Start(1, 4 << 20, /*device_count=*/2);
  AttentionHeader header = SelfAttention(2, 1, 4);
  header.options = {.q_lens = {1, 1}, .kv_lens = {1, 1}, .verify = true};
  header.caches = {.ids = OpenSaved(1), .changes = {1, 1}};
  header.caches->ids += OpenSaved(1);
  Pending waiting = Send(MakeAttention(std::move(header), limits, &backend->caches).value());
  sources[1]->Open();
  ASSERT_TRUE(Soon([&] { return sources[0]->reads > 0; }));
  EXPECT_EQ(fakes[0]->uploads() + fakes[1]->uploads(), 1);
  sources[0]->Open();
  EXPECT_TRUE(waiting.outcome.get().value().verification.value().passed);
  for (const store::PoolUsage& pool : backend->caches.Usage()) EXPECT_EQ(pool.paging.misses, 1);
}

TEST_F(Paging, DamageFailsOnlyTheCallThatNeedsThePage) {
  Start(1);
  const std::string id = OpenSaved(2);
  sources[1]->damaged_at = 0;
  for (const auto& source : sources) source->Open();
  EXPECT_TRUE(Step(id, 0).outcome.get().ok());
  EXPECT_THAT(Step(id, 1).outcome.get(), FailsWith(absl::StatusCode::kDataLoss, "damaged"));
  EXPECT_EQ(backend->caches.Describe(id).value().layers.at(1).length, 150);
  EXPECT_TRUE(Step(id, 0).outcome.get().ok());
}

TEST_F(Paging, TheNextLayerComesAheadOfTime) {
  Start(1);
  const std::string id = OpenSaved(3);
  for (const auto& source : sources) source->Open();
  ASSERT_TRUE(Step(id, 0).outcome.get().ok());
  ASSERT_TRUE(Soon([&] { return counts().loaded_bytes == 6 * kFormat.bytes(); }));
  EXPECT_EQ(sources[2]->reads, 0);
  ASSERT_TRUE(Step(id, 1).outcome.get().ok());
  EXPECT_EQ(counts().misses, 1);
}

TEST_F(Paging, OneOfSeveralOwnersCannotTakeAllTheRoom) {
  limits.owners = 2;
  Start(1);
  EXPECT_EQ(backend->caches.cached_bytes_per_caller(), FakeDeviceOptions().cache_bytes / 4 * 3);
}

TEST_F(Paging, AQuotaCountsSharedPagesOnceAndSparesOtherOwners) {
  limits.cached_bytes_per_caller = 2 * kFormat.bytes();
  Start(1);
  store::CacheStore& store = backend->caches;
  const auto step = [&](const std::string& id, uint64_t token) {
    const auto job = AdmitStep(id, 0, token);
    return job.ok() ? Submit(*job).outcome.get() : job.status();
  };
  const std::string first = store.Open({}, {}, {1, 1}).value().id;
  ASSERT_TRUE(step(first, 1).ok());
  const std::string second = store.Fork(first, {1, 1}).value().id;
  const std::string third = store.Fork(first, {1, 1}).value().id;
  EXPECT_TRUE(step(second, 1).ok());
  EXPECT_THAT(step(third, 1),
              FailsWith(absl::StatusCode::kResourceExhausted, "--max-cached-bytes-per-caller"));
  EXPECT_TRUE(step(store.Open({}, {}, {2, 2}).value().id, 2).ok());
  ASSERT_TRUE(store.Close(second, {1, 1}).ok());
  EXPECT_TRUE(step(third, 1).ok());
}

}  // namespace
}  // namespace attnd::ops
