#include "server/rpc/listener.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "grpcpp/ext/proto_server_reflection_plugin.h"
#include "grpcpp/health_check_service_interface.h"
#include "grpcpp/resource_quota.h"
#include "grpcpp/server_builder.h"
#include "server/rpc/net/address.h"
#include "server/rpc/net/grpc_support.h"
#include "server/rpc/net/sockets.h"

namespace attnd::rpc {
namespace {

// Reflection needs no token, and takes a thread for each stream.
constexpr int kMaxReflectionThreads = 16;
constexpr int kHealthMessageBytes = 16 << 10;

// gRPC reads the largest as never.
int Milliseconds(double seconds) {
  return static_cast<int>(std::clamp<double>(seconds * 1e3, 1, std::numeric_limits<int>::max()));
}

void SetLimits(const ConnectionLimits& limits, grpc::ServerBuilder& builder) {
  builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, limits.streams);
  // What a call can send before it is read. gRPC's own estimate grows to tens of MiB for each.
  builder.AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, 4 << 20);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_FRAME_SIZE, 1 << 20);
  // A frozen peer is found by a ping, whatever its calls are waiting for.
  const int stall = Milliseconds(limits.stall_seconds);
  builder.AddChannelArgument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, stall);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, stall);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, stall);
  // It is this one that ends the wait for the answer, though no public header names it.
  builder.AddChannelArgument("grpc.http2.ping_timeout_ms", stall);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  // By default gRPC drops a caller that pings more often than every five minutes.
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 500);
  // With no grace period set, the calls on an old connection may go on for ever.
  if (limits.age_seconds > 0) {
    builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_AGE_MS, Milliseconds(limits.age_seconds));
  }
  builder.SetResourceQuota(grpc::ResourceQuota().SetMaxThreads(kMaxReflectionThreads));
}

}  // namespace

absl::StatusOr<Listener> Listener::Start(const Options& options) {
  Listener listener;
  ABSL_ASSIGN_OR_RETURN(listener.host_, ListeningHostOf(options.address, options.flag));
  if (const auto path = UnixPathOf(options.address); path && IsListenedOn(*path)) {
    // gRPC would take the path from whoever has it.
    return CannotListen(options.address, options.flag);
  }
  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  // Nothing serves what it would count for each call.
  builder.AddChannelArgument(GRPC_ARG_ENABLE_CHANNELZ, 0);
  builder.AddListeningPort(options.address, options.credentials, &listener.port_);
  builder.SetMaxReceiveMessageSize(options.health_only ? kHealthMessageBytes : kMessageBytes);
  builder.SetMaxSendMessageSize(kMessageBytes);
  SetLimits(options.limits, builder);
  ObserveSockets(builder, options.pool, [table = options.connections](Socket socket) {
    return table->Accept(std::move(socket));
  });
  if (!options.health_only) {
    for (const auto& service : options.services) builder.RegisterService(service.get());
  }
  listener.server_ = builder.BuildAndStart();
  if (listener.server_ == nullptr) return CannotListen(options.address, options.flag);
  for (const auto& service : options.services) {
    listener.server_->GetHealthCheckService()->SetServingStatus(service->name(), true);
  }
  return listener;
}

std::string Listener::address() const {
  return UnixPathOf(host_) ? host_ : absl::StrCat(host_, ":", port_);
}

}  // namespace attnd::rpc
