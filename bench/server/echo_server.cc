// The floor for a server's speed: it takes attention calls and steps as attnd does, and answers
// each with its q, which has the size of a real result. It has attnd's allocator.
#include <iostream>
#include <memory>
#include <string>

#include "attnd/v1/attnd.grpc.pb.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/server_builder.h"

namespace attnd {
namespace {

constexpr size_t kCacheIdBytes = 24;

void Echo(const v1::AttentionRequest& request, v1::AttentionReply& reply) {
  *reply.mutable_out() = request.q();
  // As many bytes as real ones, with times too short to show in a report.
  v1::Stats& stats = *reply.mutable_stats();
  stats.set_device("cuda:0");
  stats.set_kernel("echoed");
  stats.set_batch_size(1);
  stats.set_queue_seconds(1e-9);
  stats.set_copy_seconds(1e-9);
  stats.set_compute_seconds(1e-9);
  stats.set_device_bytes(1 << 20);
}

class EchoReactor final : public grpc::ServerBidiReactor<v1::Call, v1::StepReply> {
 public:
  EchoReactor() { StartRead(&call_); }

  void OnReadDone(bool ok) override {
    if (!ok) {
      Finish(grpc::Status::OK);
      return;
    }
    Echo(call_.attention(), *reply_.mutable_result()->mutable_attention());
    StartWrite(&reply_);
  }
  void OnWriteDone(bool ok) override { ok ? StartRead(&call_) : Finish(grpc::Status::CANCELLED); }
  void OnDone() override { delete this; }

 private:
  v1::Call call_;
  v1::StepReply reply_;
};

class EchoService final : public v1::Attnd::CallbackService {
 public:
  grpc::ServerUnaryReactor* Attention(grpc::CallbackServerContext* context,
                                      const v1::AttentionRequest* request,
                                      v1::AttentionReply* reply) override {
    Echo(*request, *reply);
    grpc::ServerUnaryReactor* reactor = context->DefaultReactor();
    reactor->Finish(grpc::Status::OK);
    return reactor;
  }

  // So that a client will take steps.
  grpc::ServerUnaryReactor* OpenCache(grpc::CallbackServerContext* context,
                                      const v1::OpenCacheRequest* /*request*/,
                                      v1::CacheInfo* reply) override {
    reply->set_id(std::string(kCacheIdBytes, 'e'));
    grpc::ServerUnaryReactor* reactor = context->DefaultReactor();
    reactor->Finish(grpc::Status::OK);
    return reactor;
  }

  EchoReactor* Steps(grpc::CallbackServerContext*) override { return new EchoReactor; }
};

}  // namespace
}  // namespace attnd

int main() {
  attnd::EchoService service;
  int port = 0;
  grpc::ServerBuilder builder;
  builder.AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port);
  builder.SetMaxReceiveMessageSize(64 << 20);
  builder.RegisterService(&service);
  const std::unique_ptr<grpc::Server> server = builder.BuildAndStart();
  if (server == nullptr) return 1;
  std::cout << "listening on 127.0.0.1:" << port << '\n' << std::flush;
  server->Wait();
}
