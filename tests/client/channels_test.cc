// How a client spreads its calls over TCP connections.
#include <condition_variable>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "attnd/v1/attnd.grpc.pb.h"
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
    builder.RegisterService(this);
    server_ = builder.BuildAndStart();
  }
  ~ChannelsTest() override { server_->Shutdown(); }

  std::string address() const { return "127.0.0.1:" + std::to_string(port_); }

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

}  // namespace
}  // namespace attnd::testing
