#include "client/cpp/channels.h"

#include <algorithm>
#include <utility>

#include "grpcpp/create_channel.h"
#include "grpcpp/security/credentials.h"

namespace attnd::client_internal {

Channels::Channels(std::string address, int most)
    : address_(std::move(address)), lanes_(std::clamp(most, 1, 256)) {}

std::shared_ptr<grpc::Channel> Channels::ForCall(size_t bytes, Finish& finish) {
  const std::scoped_lock lock(mutex_);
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
  lane.channel = grpc::CreateCustomChannel(address_, grpc::InsecureChannelCredentials(), arguments);
  return lane.channel;
}

}  // namespace attnd::client_internal
