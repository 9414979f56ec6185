// Steps on forks, as they wait for a slot.
#include <future>
#include <memory>
#include <string>
#include <vector>

#include "tests/engine/engine_fixture.h"

namespace attnd::ops {
namespace {

class SharedPrefixes : public EngineFixture {
 protected:
  // Each comes on a connection of its own.
  std::shared_ptr<Job> AdmitStep(const std::string& id, int64_t tokens = 1) {
    AttentionHeader header = SelfAttention(tokens, 1, 4);
    header.caches = {.ids = id, .changes = {backend->caches.Describe(id).value().change + 1}};
    return engine
        ->Admit(MakeAttention(header, limits, &backend->caches).value(),
                std::make_shared<ConnectionQuota>())
        .value();
  }
  std::string OpenContext() {
    std::string id = backend->caches.Open({}, {}).value().id;
    EXPECT_TRUE(Submit(AdmitStep(id, 150)).outcome.get().ok());
    return id;
  }
  std::string Fork(const std::string& id) { return backend->caches.Fork(id).value().id; }
};

TEST_F(SharedPrefixes, StepsThatWaitLeaveWithTheirRelatives) {
  Start(1);
  const double step_seconds = AdmitStep(OpenContext())->cost.seconds;
  batch_limits.seconds = 3.5 * step_seconds;
  fakes.clear();
  Start(1);
  const std::vector<std::string> contexts = {OpenContext(), OpenContext()};

  OccupySlot();
  // Each step takes a second as it ends, so the time that one has waited tells its batch.
  std::vector<std::shared_ptr<std::promise<double>>> waits;
  for (int i = 0; i < 6; ++i) {
    const std::shared_ptr<Job> job = AdmitStep(Fork(contexts[i % 2]));
    engine->Submit(job, RandomPayload(job->operation, i), absl::InfiniteFuture(),
                   [this, wait = waits.emplace_back(std::make_shared<std::promise<double>>())](
                       const absl::StatusOr<Outcome>& outcome) {
                     ++seconds;
                     wait->set_value(outcome.value().stats.queue_seconds);
                   });
  }
  fake().Release();
  for (int i = 0; i < 6; ++i) EXPECT_EQ(waits[i]->get_future().get(), i % 2 == 0 ? 0 : 3) << i;
}

TEST_F(SharedPrefixes, OnlyCachesThatStartWithTheSamePageAreRelatives) {
  Start(1);
  const std::string context = OpenContext();
  const std::string fork = Fork(context);
  ASSERT_TRUE(Submit(AdmitStep(fork, 100)).outcome.get().ok());
  const auto prefix = [&](const std::string& id) { return AdmitStep(id)->operation.prefix; };
  EXPECT_TRUE(prefix(context).has_value());
  EXPECT_EQ(prefix(Fork(fork)), prefix(context));
  EXPECT_NE(prefix(OpenContext()), prefix(context));
  EXPECT_FALSE(prefix(backend->caches.Open({}, {}).value().id).has_value());
}

}  // namespace
}  // namespace attnd::ops
