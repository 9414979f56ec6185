// Devices that compute wrongly, break for good or hang, and what becomes of the server.
#include <cstdint>
#include <cstdlib>
#include <future>
#include <iostream>
#include <memory>
#include <utility>
#include <vector>

#include "gmock/gmock.h"
#include "server/device/cuda_device.h"
#include "server/rpc/health.h"
#include "server/rpc/serve.h"
#include "tests/support/gpu.h"
#include "tests/support/raw_client.h"
#include "tests/support/test_server.h"

namespace attnd::testing {
namespace {

using absl::StatusCode;
using ::testing::ExitedWithCode;
using ::testing::HasSubstr;

std::vector<std::unique_ptr<Device>> Only(std::unique_ptr<Device> device) {
  std::vector<std::unique_ptr<Device>> devices;
  devices.push_back(std::move(device));
  return devices;
}

TEST(SelfTest, OneWrongElementKeepsTheServerFromStarting) {
  auto device = FakeDevice::Create({.memory_bytes = 1 << 20});
  device->CorruptNextLaunch(100);
  EXPECT_TRUE(FailsWith(
      Server::Start({.listen = "127.0.0.1:0", .self_test = true}, Only(std::move(device))).status(),
      StatusCode::kInternal, {"self-test of fake", "attention", "tolerance"}));
}

TEST(SelfTest, IgnoresTheServersLimitsAndLeavesNothingBehind) {
  FakeServer server({.limits = {.request_bytes = 3000}, .self_test = true});
  EXPECT_GT(server.device().uploads(), 20);
  EXPECT_TRUE(MatchesReference(NormalRequest(), server.Attend(NormalRequest())));
  EXPECT_TRUE(RawClient(server.server()).CloseAllAndFindEmpty());
}

class DeviceFault : public ::testing::Test {
 protected:
  ServerOptions Options(const Limits& limits = {}) {
    return {.limits = limits,
            .health_listen = "127.0.0.1:0",
            .on_fault = [this](const absl::Status& status) { fault.set_value(status); }};
  }

  void ExpectDown(FakeServer& server, const std::string& cause) {
    EXPECT_TRUE(FailsWith(fault.get_future().get(), StatusCode::kUnavailable, {cause}));
    EXPECT_THAT(CheckHealth(server.server().address()).message(), HasSubstr("NOT_SERVING"));
    EXPECT_THAT(CheckHealth(server.server().health_address()).message(), HasSubstr("NOT_SERVING"));
    EXPECT_TRUE(FailsWith(RawClient(server.server()).Call(plain).status(), StatusCode::kUnavailable,
                          {cause}));
  }

  const Request plain = NormalRequest();
  std::promise<absl::Status> fault;
};

TEST_F(DeviceFault, StickyErrorFailsRunningAndWaitingRequestsAndTurnsHealth) {
  FakeServer server(Options());
  RawClient raw(server.server());
  server.device().Hold();
  auto running = raw.Start(plain);
  server.device().WaitUntilHolding(1);
  auto waiting = raw.Start(plain);
  ASSERT_TRUE(server.WaitUntilQueued(1));
  EXPECT_EQ(CheckHealth(server.server().health_address()), absl::OkStatus());

  server.device().Break(absl::InternalError("an illegal address"));
  server.device().Release();
  // Only the request that cannot have caused it is invited to try another server.
  EXPECT_TRUE(FailsWith(running.answer.get().status(), StatusCode::kInternal, {"illegal address"}));
  EXPECT_TRUE(
      FailsWith(waiting.answer.get().status(), StatusCode::kUnavailable, {"illegal address"}));
  ExpectDown(server, "fake is no longer usable");
  EXPECT_EQ(server.device().uploads(), 1);
}

TEST_F(DeviceFault, HungKernelFailsItsRequestWithoutWaitingForIt) {
  FakeServer server(Options({.hang_seconds = 0.1}));
  server.device().Hold();
  EXPECT_TRUE(FailsWith(RawClient(server.server()).Call(plain).status(), StatusCode::kUnavailable,
                        {"fake has hung", "--hang-seconds", "request raw"}));
  ExpectDown(server, "fake has hung");
}

// Each of these runs the server's whole life in a new process.
class Exit : public ::testing::Test {
 protected:
  Exit() { GTEST_FLAG_SET(death_test_style, "threadsafe"); }

  // Spoils the device once the server is ready, and prints what a caller then sees.
  static void ServeAndSpoil(std::unique_ptr<Device> device, absl::FunctionRef<void()> spoil,
                            const Limits& limits = {}) {
    const auto use = [&](const Server& server) {
      RawClient raw(server);
      std::cerr << "before: " << raw.Call(NormalRequest()).status() << '\n';
      spoil();
      // An error on another stream can take a moment to show.
      absl::Status status;
      while (status.ok()) status = raw.Call(NormalRequest()).status();
      std::cerr << "after: " << status << '\n';
      while (CheckHealth(server.address()).ok()) {
      }
      std::cerr << "health: " << CheckHealth(server.address()) << '\n';
    };
    std::_Exit(Serve(
        {.listen = "127.0.0.1:0", .limits = limits},
        [&] { return OpenedDevices(Only(std::move(device))); }, use));
  }
};

TEST_F(Exit, IsNonZeroAfterAStickyError) {
  const auto serve = [] {
    FakeDevice* device = FakeDevice::Create({.memory_bytes = 64 << 10}).release();
    ServeAndSpoil(std::unique_ptr<Device>(device),
                  [&] { device->Break(absl::InternalError("an illegal address")); });
  };
  EXPECT_EXIT(serve(), ExitedWithCode(1),
              "before: OK.*attnd: fake is no longer usable: an illegal");
}

TEST_F(Exit, IsNonZeroThoughAKernelNeverEnds) {
  const auto serve = [] {
    FakeDevice* device = FakeDevice::Create({.memory_bytes = 64 << 10}).release();
    ServeAndSpoil(std::unique_ptr<Device>(device), [&] { device->Hold(); }, {.hang_seconds = 0.2});
  };
  EXPECT_EXIT(serve(), ExitedWithCode(1), "attnd: fake has hung");
}

class CudaExit : public Exit {
 protected:
  static absl::StatusOr<std::unique_ptr<Device>> Open() {
    return OpenCudaDevice({.memory_bytes = 64 << 20, .cache_bytes = 8 << 20});
  }

  void SetUp() override {
    if (const auto device = Open(); !device.ok()) SkipForLackOfGpu(device.status());
  }
};

TEST_F(CudaExit, IllegalAddressFailsRequestsTurnsHealthAndIsNonZero) {
  const auto serve = [] {
    std::unique_ptr<Device> device = Open().value();
    const Kernels& kernels = device->kernels();
    // The kernel reads its one tile from address 0.
    const std::span tiles(static_cast<const StoreTile*>(nullptr), 1);
    ServeAndSpoil(std::move(device), [&] { kernels.RunStore(tiles, nullptr).IgnoreError(); });
  };
  EXPECT_EXIT(serve(), ExitedWithCode(1),
              "before: OK.*after: INTERNAL: cuda:0 failed: .*illegal memory access.*"
              "health: .*NOT_SERVING.*attnd: cuda:0 is no longer usable");
}

}  // namespace
}  // namespace attnd::testing
