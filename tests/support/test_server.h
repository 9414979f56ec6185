#ifndef ATTND_TESTS_SUPPORT_TEST_SERVER_H_
#define ATTND_TESTS_SUPPORT_TEST_SERVER_H_

#include <cstdint>
#include <future>
#include <memory>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "attnd/client.h"
#include "server/device/device.h"
#include "server/device/fake_device.h"
#include "server/rpc/server.h"
#include "tests/support/checks.h"

namespace attnd::testing {

// Polls until `condition` holds. It gives up, returning false, only when a test has surely hung.
[[nodiscard]] bool Eventually(absl::FunctionRef<bool()> condition);

template <typename AnyRequest, typename AnyAnswer>
using SyncMethod = AnyAnswer (Client::*)(AnyRequest, const CallOptions&);
template <typename AnyRequest, typename AnyAnswer>
using AsyncMethod = CallHandle (Client::*)(AnyRequest, absl::AnyInvocable<void(AnyAnswer)>,
                                           const CallOptions&);

// The client's methods for a kind of request.
template <typename AnyRequest>
struct Methods;

template <>
struct Methods<v1::AttentionRequest> {
  using Answer = absl::StatusOr<v1::AttentionReply>;
  static constexpr SyncMethod<v1::AttentionRequest, Answer> kSync = &Client::Attention;
  static constexpr AsyncMethod<v1::AttentionRequest, Answer> kAsync = &Client::AttentionAsync;
};

template <>
struct Methods<v1::SoftmaxRequest> {
  using Answer = absl::StatusOr<v1::SoftmaxReply>;
  static constexpr auto kSync = &Client::Softmax;
  static constexpr auto kAsync = &Client::SoftmaxAsync;
};

template <>
struct Methods<v1::GatedDeltaRequest> {
  using Answer = absl::StatusOr<v1::GatedDeltaReply>;
  static constexpr SyncMethod<v1::GatedDeltaRequest, Answer> kSync = &Client::GatedDelta;
  static constexpr AsyncMethod<v1::GatedDeltaRequest, Answer> kAsync = &Client::GatedDeltaAsync;
};

template <typename AnyRequest>
using AnswerTo = Methods<AnyRequest>::Answer;

// A call under way.
template <typename AnyRequest>
struct PendingCall {
  CallHandle handle;
  std::future<AnswerTo<AnyRequest>> answer;
};
using Pending = PendingCall<Request>;

template <typename AnyRequest>
PendingCall<AnyRequest> Send(Client& client, const AnyRequest& request,
                             const CallOptions& options = {}) {
  std::promise<AnswerTo<AnyRequest>> promise;
  PendingCall<AnyRequest> pending{.answer = promise.get_future()};
  pending.handle = (client.*Methods<AnyRequest>::kAsync)(
      request,
      [promise = std::move(promise)](AnswerTo<AnyRequest> answer) mutable {
        promise.set_value(std::move(answer));
      },
      options);
  return pending;
}

// A server in this process on a free loopback port, and a client of it.
class TestServer {
 public:
  explicit TestServer(std::unique_ptr<Device> device, ServerOptions options = {});
  explicit TestServer(std::vector<std::unique_ptr<Device>> devices, ServerOptions options = {});

  Server& server() { return *server_; }
  Client& client() { return client_; }
  Answer Attend(const Request& request) { return client_.Attention(request); }
  template <typename AnyRequest>
  AnswerTo<AnyRequest> Call(const AnyRequest& request) {
    return (client_.*Methods<AnyRequest>::kSync)(request, {});
  }

  [[nodiscard]] bool WaitUntilQueued(int64_t count);
  // Until no request holds any of the server's budget.
  [[nodiscard]] bool WaitUntilIdle();

 private:
  std::unique_ptr<Server> server_;
  Client client_;
};

// A server whose fake device has one slot, so that one held request makes all others queue.
class FakeServer : public TestServer {
 public:
  explicit FakeServer(const ServerOptions& options = {},
                      const FakeDeviceOptions& device = {.slots = 1})
      : FakeServer(FakeDevice::Create(device).release(), options) {}
  FakeServer(const FakeServer&) = delete;
  FakeServer& operator=(const FakeServer&) = delete;
  ~FakeServer() { device_.Release(); }

  FakeDevice& device() { return device_; }

  // Sends a request, and returns when it is running. It runs until device().Release().
  Pending Hold(const Request& request = NormalRequest(), const CallOptions& options = {});

 private:
  FakeServer(FakeDevice* device, const ServerOptions& options)
      : TestServer(std::unique_ptr<Device>(device), options), device_(*device) {}

  FakeDevice& device_;
};

std::unique_ptr<Device> CpuDeviceForTest();

}  // namespace attnd::testing

#endif  // ATTND_TESTS_SUPPORT_TEST_SERVER_H_
