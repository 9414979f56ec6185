#include "net/connector.h"

#include <netinet/in.h>
#include <sys/socket.h>

#include <chrono>
#include <future>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>

#include "gmock/gmock.h"
#include "grpc/event_engine/endpoint_config.h"
#include "gtest/gtest.h"
#include "net/socket_endpoint.h"

namespace attnd::net {
namespace {

using ::testing::HasSubstr;
using Connected = absl::StatusOr<std::unique_ptr<io::EventEngine::Endpoint>>;

class NoOptions final : public io::EndpointConfig {
 public:
  std::optional<int> GetInt(std::string_view) const override { return std::nullopt; }
  std::optional<std::string_view> GetString(std::string_view) const override {
    return std::nullopt;
  }
  void* GetVoidPointer(std::string_view) const override { return nullptr; }
};

// Has a port on loopback, and does not listen yet.
class Connecting : public ::testing::Test {
 protected:
  Connecting() {
    socklen_t size = sizeof(address_);
    EXPECT_EQ(bind(port.get(), name(), size), 0);
    EXPECT_EQ(getsockname(port.get(), name(), &size), 0);
  }

  Connected Connect(std::chrono::milliseconds timeout = std::chrono::seconds(20)) {
    std::packaged_task<Connected(Connected)> done([](Connected connected) { return connected; });
    std::future<Connected> result = done.get_future();
    ConnectingEngine()->Connect(std::move(done), {name(), sizeof(address_)}, NoOptions(), {},
                                timeout);
    return result.get();
  }

  const Descriptor port{socket(AF_INET, SOCK_STREAM, 0)};

 private:
  sockaddr* name() { return reinterpret_cast<sockaddr*>(&address_); }

  sockaddr_in address_ = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
};

TEST_F(Connecting, ARefusalIsNamed) {
  EXPECT_THAT(Connect().status().message(), HasSubstr("Connection refused"));
}

TEST_F(Connecting, AHostThatDoesNotAnswerIsGivenUp) {
  // Linux queues one connection, and ignores the next.
  ASSERT_EQ(listen(port.get(), 0), 0);
  const Connected first = Connect();
  ASSERT_EQ(first.status(), absl::OkStatus());
  EXPECT_THAT(Connect(std::chrono::milliseconds(30)).status().message(), HasSubstr("timed out"));
}

}  // namespace
}  // namespace attnd::net
