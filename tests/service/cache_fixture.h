#ifndef ATTND_TESTS_SERVICE_CACHE_FIXTURE_H_
#define ATTND_TESTS_SERVICE_CACHE_FIXTURE_H_

#include <cstdint>

#include "tests/support/host_layer.h"
#include "tests/support/raw_client.h"
#include "tests/support/test_server.h"

namespace attnd::testing {

// A fake server with one cache, whose layer 0 has 60 keys and whose layer 1 is recurrent.
class CacheFixture : public ::testing::Test {
 protected:
  static constexpr int32_t kStateLayer = 1;

  explicit CacheFixture(const ServerOptions& options = {})
      : server(options, {.slots = 1, .memory_bytes = 8 << 20, .cache_bytes = 1 << 20}) {
    EXPECT_EQ(raw.Call(On({&cache}, NormalDeltaStep(4, 1), kStateLayer)).status(),
              absl::OkStatus());
    state_ = raw.Read(cache, kStateLayer).value().state().data();
    const Request prompt = NormalStep(60, 1);
    EXPECT_TRUE(Follows(prompt, raw.Call(On({&cache}, prompt))));
  }

  // Whatever a test did, every page and the whole budget must be back.
  void TearDown() override {
    server.device().Release();
    EXPECT_TRUE(raw.CloseAllAndFindEmpty());
    EXPECT_TRUE(server.WaitUntilIdle());
  }

  // Appends the step to `host`, and checks its answer against that.
  ::testing::AssertionResult Follows(const Request& step, const Answer& answer) {
    host.Append(step);
    return MatchesReference(OneShot(step, {&host}), answer);
  }

  // Layer 0 holds what `host` does, and the state is the first one.
  ::testing::AssertionResult IsIntact() {
    if (raw.Read(cache, kStateLayer).value().state().data() != state_) {
      return ::testing::AssertionFailure() << "the state has changed";
    }
    return Holds(raw.Read(cache), host);
  }

  [[nodiscard]] bool WaitUntilNotBusy() {
    return Eventually([&] { return !raw.Describe(cache).value().busy(); });
  }

  FakeServer server;
  RawClient raw{server.server()};
  RawCache& cache = raw.Open();
  HostLayer host;

 private:
  absl::Cord state_;
};

}  // namespace attnd::testing

#endif  // ATTND_TESTS_SERVICE_CACHE_FIXTURE_H_
