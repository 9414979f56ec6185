#include "client/cpp/channels.h"

#include <algorithm>
#include <utility>

#include "grpcpp/create_channel.h"

namespace attnd::client_internal {

Channels::Channels(Destination destination, const Settings& settings)
    : destination_(std::move(destination)), settings_(settings), lanes_(settings.connections) {}

std::shared_ptr<grpc::Channel> Channels::ForCall(size_t bytes, const CallContext& context,
                                                 Finish& finish) {
  const std::scoped_lock lock(mutex_);
  if (destination_.balanced && context.wants_healthy()) return Connected(healthy_);
  Lane& lane = *std::ranges::min_element(lanes_, {}, &Lane::bytes);
  lane.bytes += bytes;
  // Before the caller hears, so that its next call finds this lane free.
  finish = [this, &lane, bytes, finish = std::move(finish)](absl::Status status) {
    {
      const std::scoped_lock ending(mutex_);
      lane.bytes -= bytes;
    }
    finish(std::move(status));
  };
  return Connected(lane);
}

std::shared_ptr<grpc::Channel> Channels::ForStream() {
  const std::scoped_lock lock(mutex_);
  return Connected(lanes_[streams_++ % lanes_.size()]);
}

std::shared_ptr<grpc::Channel> Channels::Connected(Lane& lane) const {
  if (lane.channel != nullptr) return lane.channel;
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(kMaxMessageBytes);
  // gRPC would otherwise fold all channels to an address into one connection.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // gRPC would send even loopback traffic to the proxy that http_proxy names.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  // A replica that is back must be found within a call's retries. gRPC would wait up to 120 s to
  // connect again, and 30 s to look a name up again.
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
  arguments.SetInt(GRPC_ARG_DNS_MIN_TIME_BETWEEN_RESOLUTIONS_MS, 1000);
  // A machine that has vanished closes no connection, so its calls would wait for ever.
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, settings_.ping_milliseconds);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 2 * settings_.ping_milliseconds);
  arguments.SetInt("grpc.http2.ping_timeout_ms", 2 * settings_.ping_milliseconds);
  // gRPC would stop after two pings in a call that sends nothing more, as a long one does.
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  if (&lane == &healthy_) {
    arguments.SetServiceConfigJSON(R"({"healthCheckConfig": {"serviceName": ""}})");
  }
  if (destination_.balanced) arguments.SetLoadBalancingPolicyName("round_robin");
  // TLS checks a server's certificate against the authority.
  const std::string& authority =
      settings_.server_name.empty() ? destination_.authority : settings_.server_name;
  if (!authority.empty()) arguments.SetString(GRPC_ARG_DEFAULT_AUTHORITY, authority);
  lane.channel = grpc::CreateCustomChannel(destination_.target, settings_.credentials, arguments);
  return lane.channel;
}

}  // namespace attnd::client_internal
