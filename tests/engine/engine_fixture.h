#ifndef ATTND_TESTS_ENGINE_ENGINE_FIXTURE_H_
#define ATTND_TESTS_ENGINE_ENGINE_FIXTURE_H_

#include <atomic>
#include <future>
#include <memory>
#include <utility>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "server/device/fake_device.h"
#include "server/ops/backend.h"
#include "tests/engine/calls.h"

namespace attnd::ops {

using engine::ConnectionQuota;
using engine::Job;
using engine::PinnedPool;
using engine::PlanBuilder;

MATCHER_P2(FailsWith, code, text, "") {
  *result_listener << arg.status();
  return arg.status().code() == code && arg.status().message().find(text) != std::string::npos;
}

// An engine on fake devices, with a clock that moves only when a test moves it.
class EngineFixture : public ::testing::Test {
 protected:
  struct Pending {
    std::shared_ptr<Job> job;
    std::future<absl::StatusOr<Outcome>> outcome;
  };

  void Start(int slots, int64_t memory_bytes = 4 << 20, int device_count = 1) {
    std::vector<std::unique_ptr<Device>> devices;
    for (int i = 0; i < device_count; ++i) {
      auto device = FakeDevice::Create(
          {.name = "fake:" + std::to_string(i), .slots = slots, .memory_bytes = memory_bytes});
      fakes.push_back(device.get());
      devices.push_back(std::move(device));
    }
    backend = std::make_unique<Backend>(limits, batch_limits, std::move(devices),
                                        [this] { return absl::FromUnixSeconds(seconds); });
    engine = &backend->engine;
  }

  void TearDown() override {
    if (engine == nullptr) return;
    for (FakeDevice* device : fakes) device->Release();
    engine->Drain(absl::Seconds(60));
    EXPECT_EQ(engine->load().in_flight_bytes, 0);
  }

  // A second completion would throw.
  Pending Submit(std::shared_ptr<Job> job, absl::Time deadline = absl::InfiniteFuture()) {
    absl::Cord payload = RandomPayload(job->operation, 1);
    return Submit(std::move(job), std::move(payload), deadline);
  }
  Pending Submit(std::shared_ptr<Job> job, absl::Cord payload,
                 absl::Time deadline = absl::InfiniteFuture()) {
    std::promise<absl::StatusOr<Outcome>> promise;
    Pending pending{job, promise.get_future()};
    engine->Submit(std::move(job), std::move(payload), deadline,
                   [promise = std::move(promise)](absl::StatusOr<Outcome> outcome) mutable {
                     promise.set_value(std::move(outcome));
                   });
    return pending;
  }

  absl::StatusOr<std::shared_ptr<Job>> Admit(AttentionHeader header) {
    return engine->Admit(OperationOf(std::move(header)));
  }
  Pending Send(AttentionHeader header, absl::Time deadline = absl::InfiniteFuture()) {
    return Submit(Admit(std::move(header)).value(), deadline);
  }
  Pending Send(Operation operation) { return Submit(engine->Admit(std::move(operation)).value()); }
  absl::StatusOr<Outcome> Call(AttentionHeader header) {
    return Send(std::move(header)).outcome.get();
  }

  // Keeps the only slot busy until fake().Release().
  void OccupySlot() {
    fake().Hold();
    Send(SelfAttention(1, 1, 1));
    fake().WaitUntilHolding(1);
  }

  FakeDevice& fake() { return *fakes.front(); }

  Limits limits;
  BatchLimits batch_limits;
  std::atomic<int64_t> seconds = 0;
  std::vector<FakeDevice*> fakes;
  std::unique_ptr<Backend> backend;
  engine::Engine* engine = nullptr;
};

}  // namespace attnd::ops

#endif  // ATTND_TESTS_ENGINE_ENGINE_FIXTURE_H_
