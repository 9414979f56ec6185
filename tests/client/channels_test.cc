// How a client spreads its calls over TCP connections.
#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <condition_variable>
#include <future>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "attnd/v1/attnd.grpc.pb.h"
#include "client/cpp/connection.h"
#include "client/cpp/operations.h"
#include "gmock/gmock.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/server_builder.h"
#include "tests/support/test_server.h"

namespace attnd::testing {
namespace {

// Notes where each call came from. It holds attention calls until they are cancelled.
class ChannelsTest : public ::testing::Test, v1::Attnd::Service {
 protected:
  ChannelsTest() {
    grpc::ServerBuilder builder;
    builder.AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port_);
    builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0);
    builder.RegisterService(this);
    server_ = builder.BuildAndStart();
  }
  ~ChannelsTest() override { server_->Shutdown(); }

  std::string address() const { return "127.0.0.1:" + std::to_string(port_); }
  int port() const { return port_; }

  std::vector<std::string> AwaitPeers(size_t count) {
    std::unique_lock lock(mutex_);
    arrived_.wait(lock, [&] { return peers_.size() >= count; });
    return peers_;
  }

 private:
  grpc::Status Info(grpc::ServerContext* context, const v1::InfoRequest*, v1::InfoReply*) override {
    Note(*context);
    return grpc::Status::OK;
  }

  grpc::Status Attention(grpc::ServerContext* context, const Request*,
                         v1::AttentionReply*) override {
    Note(*context);
    EXPECT_TRUE(Eventually([&] { return context->IsCancelled(); }));
    return grpc::Status::CANCELLED;
  }

  void Note(const grpc::ServerContext& context) {
    const std::scoped_lock lock(mutex_);
    peers_.push_back(context.peer());
    arrived_.notify_all();
  }

  int port_ = 0;
  std::mutex mutex_;
  std::condition_variable arrived_;
  std::vector<std::string> peers_;
  std::unique_ptr<grpc::Server> server_;
};

TEST_F(ChannelsTest, CallsInTurnShareOneConnection) {
  Client client({.address = address()});
  for (int i = 0; i < 5; ++i) {
    const Pending call = Send(client, NormalRequest());
    AwaitPeers(2 * i + 1);
    call.handle.Cancel();
    call.answer.wait();
    ASSERT_TRUE(client.Info().ok());
  }
  const std::vector<std::string> peers = AwaitPeers(10);
  EXPECT_THAT(peers, ::testing::Each(peers[0]));
}

TEST_F(ChannelsTest, ACallTakesTheConnectionWithTheFewestBytesUnderWay) {
  Client client({.address = address(), .connections = 3});
  std::vector<std::string> peers;
  for (const int32_t length : {100, 1, 50, 2, 3}) {
    Send(client, NormalRequest({.q_lens = {length}, .kv_lens = {length}}));
    peers = AwaitPeers(peers.size() + 1);
  }
  EXPECT_EQ(std::set(peers.begin(), peers.begin() + 3).size(), 3);
  EXPECT_EQ(peers[3], peers[1]);
  EXPECT_EQ(peers[4], peers[1]);
}

// A socket that listens on a free loopback port, or else is connected to `port`.
int LoopbackSocket(int& port) {
  const int file = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  sockaddr_in address = {.sin_family = AF_INET,
                         .sin_port = htons(static_cast<uint16_t>(port)),
                         .sin_addr = {htonl(INADDR_LOOPBACK)}};
  auto* name = reinterpret_cast<sockaddr*>(&address);
  socklen_t size = sizeof(address);
  EXPECT_TRUE(port != 0 ? connect(file, name, size) == 0
                        : bind(file, name, size) == 0 && listen(file, 1) == 0 &&
                              getsockname(file, name, &size) == 0);
  port = ntohs(address.sin_port);
  return file;
}

void CarryBytes(int near, int far, absl::Duration time) {
  std::array<char, 4096> bytes{};
  for (const absl::Time end = absl::Now() + time; absl::Now() < end;) {
    std::array<pollfd, 2> ends = {pollfd{near, POLLIN}, pollfd{far, POLLIN}};
    poll(ends.data(), ends.size(), 10);
    for (const pollfd& from : ends) {
      if (from.revents == 0) continue;
      const ssize_t size = recv(from.fd, bytes.data(), bytes.size(), 0);
      ASSERT_GT(size, 0);
      ASSERT_EQ(send(from.fd == near ? far : near, bytes.data(), size, MSG_NOSIGNAL), size);
    }
  }
}

TEST_F(ChannelsTest, AServerThatFreezesLateInACallIsNoticed) {
  int near_port = 0;
  int far_port = port();
  const int listener = LoopbackSocket(near_port);
  client_internal::Settings settings({.address = "127.0.0.1:" + std::to_string(near_port)});
  settings.ping_milliseconds = 500;
  client_internal::Connection connection(settings.destination, settings);
  const auto context =
      std::make_shared<client_internal::CallContext>(CallOptions{.timeout = absl::Seconds(20)}, 1);
  const Request request;
  v1::AttentionReply reply;
  const auto ended = std::make_shared<std::promise<absl::Status>>();
  std::future<absl::Status> status = ended->get_future();
  connection.Unary(client_internal::kAttention.method, request, reply, *context,
                   [ended](const absl::Status& outcome) { ended->set_value(outcome); });
  const int near = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
  const int far = LoopbackSocket(far_port);
  // gRPC pings once a second at most, so this is after the third.
  CarryBytes(near, far, absl::Milliseconds(2800));
  EXPECT_TRUE(FailsWith(status.get(), absl::StatusCode::kUnavailable));
  for (const int file : {listener, near, far}) close(file);
}

}  // namespace
}  // namespace attnd::testing
