// One caller's large call goes over several connections.
#include <algorithm>
#include <mutex>
#include <string>
#include <vector>

#include "attnd/v1/attnd.grpc.pb.h"
#include "gmock/gmock.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/server_builder.h"
#include "tests/support/test_server.h"

namespace attnd::testing {
namespace {

using ::testing::ElementsAre;

// Three shares, which do not end where its rows do.
v1::SoftmaxRequest ThreeShares() { return NormalSoftmax(v1::DTYPE_FLOAT32, {3200, 1001}); }

TEST(SplitTest, GivesTheBitsOfOneStream) {
  TestServer server(CpuDeviceForTest());
  Client narrow({.address = server.server().address(), .connections = 1});
  EXPECT_TRUE(SameBits(server.Call(ThreeShares()), narrow.Softmax(ThreeShares())));

  Request step = NormalRequest({.q_lens = {1}, .kv_lens = {9001}, .key_size = 64});
  Cache split = server.client().OpenCache().value();
  Cache whole = narrow.OpenCache().value();
  EXPECT_TRUE(SameBits(split.Attention(0, step), whole.Attention(0, step)));
  EXPECT_EQ(split.Describe()->change(), 1);
  step.set_softcap(-1);
  EXPECT_TRUE(IsInvalid(split.Attention(0, step), {"softcap"}));
  EXPECT_TRUE(server.WaitUntilIdle());
}

// Takes no Split call to its end, and notes what the client does about that.
class SplitFallbackTest : public ::testing::Test, v1::Attnd::Service {
 protected:
  SplitFallbackTest() {
    grpc::ServerBuilder builder;
    builder.AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port_);
    builder.SetMaxReceiveMessageSize(-1);
    builder.RegisterService(this);
    server_ = builder.BuildAndStart();
  }
  ~SplitFallbackTest() override { server_->Shutdown(); }

  // Of two calls in turn.
  std::vector<std::string> MethodsFor(const v1::SoftmaxRequest& request) {
    Client client({.address = "127.0.0.1:" + std::to_string(port_), .attempts = 1});
    for (int i = 0; i < 2; ++i) EXPECT_EQ(client.Softmax(request).status().code(), expected);
    const std::scoped_lock lock(mutex_);
    return methods_;
  }

  // For a header. With OK, it gets a go-ahead, and joins get NOT_FOUND.
  grpc::StatusCode split_code = grpc::OK;
  absl::StatusCode expected = absl::StatusCode::kOk;

 private:
  grpc::Status Split(
      grpc::ServerContext* /*context*/,
      grpc::ServerReaderWriter<v1::ChunkedReply, v1::ChunkedRequest>* stream) override {
    v1::ChunkedRequest message;
    if (!stream->Read(&message) || message.has_join()) return {grpc::NOT_FOUND, ""};
    Note("Split " + std::to_string(message.streams()));
    if (split_code != grpc::OK) return {split_code, ""};
    v1::ChunkedReply reply;
    reply.set_go_ahead("call");
    stream->Write(reply);
    while (stream->Read(&message)) {
    }
    EXPECT_TRUE(Eventually([&] { return Noted("Softmax"); }));
    return grpc::Status::CANCELLED;
  }

  grpc::Status Softmax(grpc::ServerContext*, const v1::SoftmaxRequest*,
                       v1::SoftmaxReply*) override {
    Note("Softmax");
    return {static_cast<grpc::StatusCode>(expected), ""};
  }

  void Note(const std::string& method) {
    const std::scoped_lock lock(mutex_);
    methods_.push_back(method);
  }
  bool Noted(const std::string& method) {
    const std::scoped_lock lock(mutex_);
    return std::ranges::count(methods_, method) > 0;
  }

  int port_ = 0;
  std::mutex mutex_;
  std::vector<std::string> methods_;
  std::unique_ptr<grpc::Server> server_;
};

TEST_F(SplitFallbackTest, AnOlderServerGetsOneMessage) {
  split_code = grpc::UNIMPLEMENTED;
  EXPECT_THAT(MethodsFor(ThreeShares()), ElementsAre("Split 3", "Softmax", "Softmax"));
}

TEST_F(SplitFallbackTest, SoDoServersBehindABalancer) {
  EXPECT_THAT(MethodsFor(ThreeShares()), ElementsAre("Split 3", "Softmax", "Softmax"));
}

TEST_F(SplitFallbackTest, AfterARefusalAnUploadWaitsForItsGoAhead) {
  split_code = grpc::RESOURCE_EXHAUSTED;
  expected = absl::StatusCode::kResourceExhausted;
  EXPECT_THAT(MethodsFor(NormalSoftmax(v1::DTYPE_FLOAT32, {512, 1024})),
              ElementsAre("Softmax", "Split 1"));
}

}  // namespace
}  // namespace attnd::testing
