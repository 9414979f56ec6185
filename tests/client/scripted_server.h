#ifndef ATTND_TESTS_CLIENT_SCRIPTED_SERVER_H_
#define ATTND_TESTS_CLIENT_SCRIPTED_SERVER_H_

#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "attnd/v1/attnd.grpc.pb.h"
#include "grpcpp/health_check_service_interface.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/server_builder.h"

namespace attnd::testing {

// Notes the calls that come, and gives them the statuses that a test has set, or an empty reply.
class ScriptedServer final : v1::Attnd::Service {
 public:
  struct Seen {
    std::string request_id;
    std::string authorization;
    size_t key_bytes;
  };

  ScriptedServer() {
    grpc::EnableDefaultHealthCheckService(true);
    grpc::ServerBuilder builder;
    builder.AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port_);
    builder.RegisterService(this);
    server_ = builder.BuildAndStart();
  }
  ~ScriptedServer() override { server_->Shutdown(); }

  std::string address() const { return "127.0.0.1:" + std::to_string(port_); }

  void Fail(const std::vector<grpc::StatusCode>& codes) {
    const std::scoped_lock lock(mutex_);
    codes_.assign(codes.begin(), codes.end());
  }

  // As a server that has been told to stop, and still has caches to serve.
  void Drain() {
    server_->GetHealthCheckService()->SetServingStatus(false);
    Fail(std::vector(10000, grpc::UNAVAILABLE));
  }

  std::vector<Seen> calls() {
    const std::scoped_lock lock(mutex_);
    return calls_;
  }

 private:
  grpc::Status Info(grpc::ServerContext* context, const v1::InfoRequest*, v1::InfoReply*) override {
    return Answer(*context, 0);
  }

  grpc::Status DeleteContext(grpc::ServerContext* context, const v1::DeleteContextRequest*,
                             v1::DeleteContextReply*) override {
    return Answer(*context, 0);
  }

  grpc::Status Attention(grpc::ServerContext* context, const v1::AttentionRequest* request,
                         v1::AttentionReply*) override {
    return Answer(*context, request->k().data().size());
  }

  grpc::Status Chunked(
      grpc::ServerContext* context,
      grpc::ServerReaderWriter<v1::ChunkedReply, v1::ChunkedRequest>* stream) override {
    size_t bytes = 0;
    for (v1::ChunkedRequest part; stream->Read(&part);) bytes += part.chunk().size();
    v1::ChunkedReply reply;
    reply.mutable_header()->mutable_attention();
    stream->Write(reply);
    return Answer(*context, bytes);
  }

  grpc::Status Answer(const grpc::ServerContext& context, size_t key_bytes) {
    const auto header = [&](const char* name) {
      const auto found = context.client_metadata().find(name);
      if (found == context.client_metadata().end()) return std::string();
      return std::string(found->second.data(), found->second.size());
    };
    const std::scoped_lock lock(mutex_);
    calls_.push_back({header("x-request-id"), header("authorization"), key_bytes});
    if (codes_.empty()) return grpc::Status::OK;
    const grpc::StatusCode code = codes_.front();
    codes_.pop_front();
    return {code, "as scripted"};
  }

  int port_ = 0;
  std::mutex mutex_;
  std::deque<grpc::StatusCode> codes_;
  std::vector<Seen> calls_;
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace attnd::testing

#endif  // ATTND_TESTS_CLIENT_SCRIPTED_SERVER_H_
