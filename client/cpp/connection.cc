#include "client/cpp/connection.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/cpp/operations.h"
#include "grpcpp/create_channel.h"
#include "grpcpp/generic/generic_stub_callback.h"
#include "grpcpp/impl/proto_utils.h"
#include "net/connector.h"

namespace attnd::client_internal {
namespace {

// Of each kind. It bounds what a burst of calls leaves open on the server.
constexpr size_t kMaxIdleStreams = 64;
// A share this large takes much longer than the go-ahead and a stream's start.
constexpr double kMinShareBytes = 4 << 20;
// The server's limit.
constexpr size_t kMaxStreamsOfACall = 16;
constexpr absl::Duration kObstacleTime = absl::Minutes(5);
// For so long after a refusal, uploads of so many bytes are not sent only to be refused.
constexpr absl::Duration kCrowdedTime = absl::Seconds(5);
constexpr size_t kMinUploadBytes = 1 << 20;

}  // namespace

void Connection::Unary(const std::string& method, const google::protobuf::Message& request,
                       google::protobuf::Message& reply, CallContext& context, Finish finish) {
  const auto channel = PickChannel(request.ByteSizeLong(), context, finish);
  grpc::TemplatedGenericStubCallback<google::protobuf::Message, google::protobuf::Message>(channel)
      .UnaryCall(&NewRpc(context), method, {}, &request, &reply,
                 [&context, finish = std::move(finish)](const grpc::Status& status) {
                   finish(context.Outcome(status));
                 });
}

void Connection::Chunked(v1::Call request, size_t streams, v1::Result& reply, CallContext& context,
                         Finish finish, std::function<void()> again) {
  // The streams' shares stop counting whichever of the two follows.
  Finish ended = [](const absl::Status&) {};
  std::vector<Route> routes(context.wants_healthy() ? 1 : streams);
  const size_t share = std::max<size_t>(request.ByteSizeLong() / routes.size(), 1);
  for (Route& route : routes) {
    route = {PickChannel(share, context, ended), std::make_shared<grpc::ClientContext>()};
    route.rpc->set_deadline(absl::ToChronoTime(context.deadline()));
    const std::string id = AddMetadata(*route.rpc);
    if (&route == routes.data()) context.NoteRequestId(id);
  }
  context.Attach(routes.front().rpc);
  std::unique_lock lock(mutex_);
  const absl::Time now = absl::Now();
  const bool split = routes.size() > 1 || (now < crowded_until_ && now >= old_until_);
  lock.unlock();
  StartChunkedCall(split, std::move(routes), std::move(request), reply, context,
                   [this, ended = std::move(ended), finish = std::move(finish),
                    again = std::move(again)](absl::Status status, Obstacle obstacle) {
                     ended(status);
                     if (obstacle == Obstacle::kNone) return finish(std::move(status));
                     {
                       const std::scoped_lock noting(mutex_);
                       (obstacle == Obstacle::kOldServer ? old_until_ : balanced_until_) =
                           absl::Now() + kObstacleTime;
                     }
                     again();
                   });
}

size_t Connection::StreamsFor(const v1::Call& call) {
  const size_t bytes = call.ByteSizeLong();
  const double shares =
      std::max(static_cast<double>(bytes), LikelyReplyBytes(call)) / kMinShareBytes;
  const size_t min_streams = FitsInMessages(call) ? 0 : 1;
  if (bytes < kMinUploadBytes && shares < 2) return min_streams;
  const std::scoped_lock lock(mutex_);
  const absl::Time now = absl::Now();
  if (now < old_until_) return min_streams;
  // Calls that overlap keep the connections busy as they are.
  const bool is_alone = std::ranges::all_of(
      pool_, [](const PooledChannel& entry) { return entry.bytes_in_flight == 0; });
  if (is_alone && shares >= 2 && pool_.size() > 1 && now >= balanced_until_) {
    return std::min({static_cast<size_t>(std::min(shares, 1e3)), pool_.size(), kMaxStreamsOfACall});
  }
  return now < crowded_until_ ? 1 : min_streams;
}

std::unique_ptr<StepStream> Connection::OpenStream(Waiter waiter) {
  auto rpc = std::make_shared<grpc::ClientContext>();
  std::string id = AddMetadata(*rpc);
  std::unique_lock lock(mutex_);
  // Round robin, since a stream's traffic is not known.
  const auto channel = Connect(pool_[streams_opened_++ % pool_.size()]);
  lock.unlock();
  return StepStream::Open(channel, std::move(rpc), std::move(id), waiter);
}

std::unique_ptr<StepStream> Connection::TakeIdleStream(Waiter waiter) {
  const std::scoped_lock lock(mutex_);
  auto& idle = idle_[static_cast<size_t>(waiter)];
  if (idle.empty()) return nullptr;
  std::unique_ptr<StepStream> stream = std::move(idle.back());
  idle.pop_back();
  return stream;
}

void Connection::KeepIdleStream(Waiter waiter, std::unique_ptr<StepStream> stream) {
  const std::scoped_lock lock(mutex_);
  auto& idle = idle_[static_cast<size_t>(waiter)];
  if (!closed_ && idle.size() < kMaxIdleStreams) idle.push_back(std::move(stream));
}

void Connection::Close() {
  Streams ending;
  const std::scoped_lock lock(mutex_);
  closed_ = true;
  ending.swap(idle_);
}

std::shared_ptr<grpc::Channel> Connection::PickChannel(size_t bytes, const CallContext& context,
                                                       Finish& finish) {
  const std::scoped_lock lock(mutex_);
  if (destination_.balanced && context.wants_healthy()) return Connect(healthy_);
  PooledChannel& entry = *std::ranges::min_element(pool_, {}, &PooledChannel::bytes_in_flight);
  entry.bytes_in_flight += bytes;
  // Before the caller's callback, so that its next call finds this channel free.
  finish = [this, &entry, bytes, finish = std::move(finish)](absl::Status status) {
    {
      const std::scoped_lock ending(mutex_);
      entry.bytes_in_flight -= bytes;
      if (absl::IsResourceExhausted(status)) crowded_until_ = absl::Now() + kCrowdedTime;
    }
    finish(std::move(status));
  };
  return Connect(entry);
}

std::shared_ptr<grpc::Channel> Connection::Connect(PooledChannel& entry) const {
  if (entry.channel != nullptr) return entry.channel;
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(kMaxMessageBytes);
  // gRPC's own engine wakes three threads in turn for a reply, and this only one.
  std::shared_ptr engine = net::ConnectingEngine();
  arguments.SetPointerWithVtable(GRPC_ARG_EVENT_ENGINE, &engine,
                                 grpc_event_engine::experimental::grpc_event_engine_arg_vtable());
  // Nothing reads what it would count for each call.
  arguments.SetInt(GRPC_ARG_ENABLE_CHANNELZ, 0);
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
  if (&entry == &healthy_) {
    arguments.SetServiceConfigJSON(R"({"healthCheckConfig": {"serviceName": ""}})");
  }
  if (destination_.balanced) arguments.SetLoadBalancingPolicyName("round_robin");
  // TLS checks a server's certificate against the authority.
  const std::string& authority =
      settings_.server_name.empty() ? destination_.authority : settings_.server_name;
  if (!authority.empty()) arguments.SetString(GRPC_ARG_DEFAULT_AUTHORITY, authority);
  entry.channel = grpc::CreateCustomChannel(destination_.target, settings_.credentials, arguments);
  return entry.channel;
}

grpc::ClientContext& Connection::NewRpc(CallContext& context) const {
  grpc::ClientContext& rpc = context.NewRpc();
  context.NoteRequestId(AddMetadata(rpc));
  return rpc;
}

std::string Connection::AddMetadata(grpc::ClientContext& rpc) const {
  // Not as call credentials, which gRPC refuses on the plaintext hop to a proxy that adds the TLS.
  if (!settings_.authorization.empty()) rpc.AddMetadata("authorization", settings_.authorization);
  // The server logs this id. Chosen here, it is known even for a call that gets no answer.
  std::string id = absl::StrCat(absl::Hex(Random()(), absl::kZeroPad16));
  rpc.AddMetadata("x-request-id", id);
  return id;
}

}  // namespace attnd::client_internal
