#include "server/rpc/server.h"

#include <mutex>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "attnd/v1/attnd.grpc.pb.h"
#include "grpcpp/ext/proto_server_reflection_plugin.h"
#include "grpcpp/health_check_service_interface.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/server.h"
#include "grpcpp/server_builder.h"
#include "server/engine/engine.h"
#include "server/rpc/chunked_call.h"
#include "server/rpc/grpc_support.h"
#include "server/rpc/step_stream.h"
#include "server/rpc/unary_call.h"

namespace attnd {
namespace {

// Once every request is answered, calls that never end, such as a health watch, get this long.
constexpr absl::Duration kClosingTime = absl::Seconds(1);

class Service final : public v1::Attnd::CallbackService {
 public:
  Service(engine::Engine& engine, std::string advertised)
      : engine_(&engine), advertised_(std::move(advertised)) {}

  grpc::ServerUnaryReactor* Attention(grpc::CallbackServerContext* context,
                                      const v1::AttentionRequest* request,
                                      v1::AttentionReply* reply) override {
    return new rpc::UnaryCall(*engine_, *context, *request, *reply);
  }

  grpc::ServerUnaryReactor* Softmax(grpc::CallbackServerContext* context,
                                    const v1::SoftmaxRequest* request,
                                    v1::SoftmaxReply* reply) override {
    return new rpc::UnaryCall(*engine_, *context, *request, *reply);
  }

  grpc::ServerUnaryReactor* GatedDelta(grpc::CallbackServerContext* context,
                                       const v1::GatedDeltaRequest* request,
                                       v1::GatedDeltaReply* reply) override {
    return new rpc::UnaryCall(*engine_, *context, *request, *reply);
  }

  grpc::ServerUnaryReactor* WriteCache(grpc::CallbackServerContext* context,
                                       const v1::WriteCacheRequest* request,
                                       v1::WriteCacheReply* reply) override {
    return new rpc::UnaryCall(*engine_, *context, *request, *reply);
  }

  grpc::ServerUnaryReactor* ReadCache(grpc::CallbackServerContext* context,
                                      const v1::ReadCacheRequest* request,
                                      v1::ReadCacheReply* reply) override {
    return new rpc::UnaryCall(*engine_, *context, *request, *reply);
  }

  grpc::ServerUnaryReactor* TruncateCache(grpc::CallbackServerContext* context,
                                          const v1::TruncateCacheRequest* request,
                                          v1::TruncateCacheReply* reply) override {
    return new rpc::UnaryCall(*engine_, *context, *request, *reply);
  }

  rpc::ChunkedReactor* Chunked(grpc::CallbackServerContext* context) override {
    return rpc::StartChunkedCall(*engine_, *context);
  }

  rpc::StepReactor* Steps(grpc::CallbackServerContext* context) override {
    return rpc::StartStepStream(*engine_, *context);
  }

  grpc::ServerUnaryReactor* OpenCache(grpc::CallbackServerContext* context,
                                      const v1::OpenCacheRequest* request,
                                      v1::CacheInfo* reply) override {
    return Answer(*context, engine_->caches().Open(request->keep_layers(), request->keep_tokens()),
                  *reply);
  }

  grpc::ServerUnaryReactor* ForkCache(grpc::CallbackServerContext* context,
                                      const v1::CacheRequest* request,
                                      v1::CacheInfo* reply) override {
    return Answer(*context, engine_->caches().Fork(request->id()), *reply);
  }

  grpc::ServerUnaryReactor* DescribeCache(grpc::CallbackServerContext* context,
                                          const v1::CacheRequest* request,
                                          v1::CacheInfo* reply) override {
    return Answer(*context, engine_->caches().Describe(request->id()), *reply);
  }

  grpc::ServerUnaryReactor* CloseCache(grpc::CallbackServerContext* context,
                                       const v1::CacheRequest* request,
                                       v1::CloseCacheReply* /*reply*/) override {
    return Answer(*context, engine_->caches().Close(request->id()));
  }

  grpc::ServerUnaryReactor* Info(grpc::CallbackServerContext* context,
                                 const v1::InfoRequest* /*request*/,
                                 v1::InfoReply* reply) override {
    reply->set_version(ATTND_VERSION);
    const std::vector<engine::PoolUsage> pools = engine_->caches().Usage();
    for (const auto& device : engine_->devices()) {
      const engine::PoolUsage& pool = pools[reply->devices_size()];
      v1::DeviceInfo& info = *reply->add_devices();
      info.set_name(device->name());
      info.set_description(device->description());
      info.set_memory_bytes(device->memory().size());
      info.set_slots(device->slot_count());
      info.set_cache_bytes(pool.bytes);
      info.set_cache_bytes_used(pool.used_bytes);
      info.set_caches(pool.caches);
    }
    const Limits& limits = engine_->limits();
    v1::Limits& stated = *reply->mutable_limits();
    stated.set_message_bytes(rpc::kMessageBytes);
    stated.set_request_bytes(limits.request_bytes);
    stated.set_reply_bytes(limits.reply_bytes);
    stated.set_sequences(limits.sequences);
    stated.set_compute_seconds(limits.compute_seconds);
    stated.set_queued_requests(limits.queued_requests);
    stated.set_in_flight_bytes(limits.in_flight_bytes);
    stated.set_cache_idle_seconds(limits.cache_idle_seconds);
    stated.set_kept_reply_bytes(limits.kept_reply_bytes);
    stated.set_cache_host_bytes(limits.cache_host_bytes);
    return Answer(*context, absl::OkStatus());
  }

 private:
  static grpc::ServerUnaryReactor* Answer(grpc::CallbackServerContext& context,
                                          const absl::Status& status) {
    grpc::ServerUnaryReactor* reactor = context.DefaultReactor();
    reactor->Finish(rpc::ToGrpc(status));
    return reactor;
  }

  grpc::ServerUnaryReactor* Answer(grpc::CallbackServerContext& context,
                                   const absl::StatusOr<engine::CacheInfo>& info,
                                   v1::CacheInfo& reply) const {
    if (info.ok()) rpc::EncodeInfo(*info, reply);
    reply.set_address(advertised_);
    return Answer(context, info.status());
  }

  engine::Engine* engine_;
  std::string advertised_;
};

absl::StatusOr<std::string> HostOf(const std::string& address, std::string_view purpose,
                                   int least_port) {
  const size_t colon = address.rfind(':');
  int port = 0;
  if (colon == std::string::npos || colon == 0 ||
      !absl::SimpleAtoi(address.substr(colon + 1), &port) || port < least_port || port > 65535) {
    return engine::Invalid("the address to ", purpose, " is \"", absl::CEscape(address),
                           "\", but must be HOST:PORT with a port from ", least_port, " to 65535");
  }
  return address.substr(0, colon);
}

class GrpcServer final : public Server {
 public:
  GrpcServer(const ServerOptions& options, std::vector<std::unique_ptr<Device>> devices)
      : grace_(options.shutdown_grace),
        engine_(options.limits, options.batch, std::move(devices), absl::Now),
        service_(engine_, options.advertise) {}
  ~GrpcServer() override { Shutdown(); }

  absl::Status Listen(const std::string& address) {
    ABSL_ASSIGN_OR_RETURN(host_, HostOf(address, "listen on", 0));
    grpc::EnableDefaultHealthCheckService(true);
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    grpc::ServerBuilder builder;
    // By default a second server would share the port and take half of the connections.
    builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
    builder.AddListeningPort(address, grpc::InsecureServerCredentials(), &port_);
    builder.SetMaxReceiveMessageSize(rpc::kMessageBytes);
    builder.SetMaxSendMessageSize(rpc::kMessageBytes);
    builder.RegisterService(&service_);
    server_ = builder.BuildAndStart();
    if (server_ == nullptr) {
      return absl::UnavailableError(absl::StrCat(
          "cannot listen on ", address, "; is the port in use, or the host not this machine?"));
    }
    server_->GetHealthCheckService()->SetServingStatus(v1::Attnd::service_full_name(), true);
    return absl::OkStatus();
  }

  std::string address() const override { return absl::StrCat(host_, ":", port_); }
  int port() const override { return port_; }
  Load load() const override { return engine_.load(); }

  void Shutdown() override {
    if (server_ == nullptr) return;
    // gRPC stops last, so that health checks are answered while the work drains.
    std::call_once(stopped_, [&] {
      engine_.StopAdmitting();
      server_->GetHealthCheckService()->Shutdown();
      engine_.Drain(grace_);
      server_->Shutdown(absl::ToChronoTime(absl::Now() + kClosingTime));
    });
  }

 private:
  absl::Duration grace_;
  std::string host_;
  int port_ = 0;
  engine::Engine engine_;
  Service service_;
  std::unique_ptr<grpc::Server> server_;
  std::once_flag stopped_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Server>> Server::Start(
    const ServerOptions& options, std::vector<std::unique_ptr<Device>> devices) {
  if (devices.empty()) return engine::Invalid("a server needs a device");
  if (!options.advertise.empty()) {
    ABSL_RETURN_IF_ERROR(HostOf(options.advertise, "advertise", 1).status());
  }
  auto server = std::make_unique<GrpcServer>(options, std::move(devices));
  ABSL_RETURN_IF_ERROR(server->Listen(options.listen));
  return server;
}

}  // namespace attnd
