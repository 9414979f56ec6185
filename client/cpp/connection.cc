#include "client/cpp/connection.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/cpp/payload.h"
#include "grpcpp/create_channel.h"
#include "grpcpp/generic/generic_stub_callback.h"
#include "grpcpp/impl/proto_utils.h"

namespace attnd::client_internal {
namespace {

constexpr size_t kChunkBytes = 1 << 20;
// Of each kind. It bounds what a burst of calls leaves open on the server.
constexpr size_t kMaxIdleStreams = 64;

// One Chunked RPC. It reads while it writes, so a refusal of the header ends the upload. It deletes
// itself.
class ChunkedCall final : public grpc::ClientBidiReactor<v1::ChunkedRequest, v1::ChunkedReply> {
 public:
  ChunkedCall(v1::Call request, v1::Result& reply, CallContext& context, Finish finish)
      : reply_(reply), context_(context), finish_(std::move(finish)) {
    reply_.Clear();
    *outgoing_.mutable_header() = std::move(request);
  }

  void Start(const std::shared_ptr<grpc::Channel>& channel, grpc::ClientContext& rpc) {
    refusal_ = SplitRequest();
    // Even a refused call is started, so that its callback too runs on one of gRPC's threads.
    if (!refusal_.ok()) rpc.TryCancel();
    grpc::TemplatedGenericStubCallback<v1::ChunkedRequest, v1::ChunkedReply>(channel)
        .PrepareBidiStreamingCall(&rpc, "/attnd.v1.Attnd/Chunked", {}, this);
    if (refusal_.ok()) StartWrite(&outgoing_);
    StartRead(&incoming_);
    StartCall();
  }

  void OnWriteDone(bool ok) override {
    if (!ok) return;
    if (unsent_.empty()) {
      StartWritesDone();
      return;
    }
    outgoing_.set_chunk(unsent_.Subcord(0, kChunkBytes));
    unsent_.RemovePrefix(outgoing_.chunk().size());
    StartWrite(&outgoing_);
  }

  void OnReadDone(bool ok) override {
    if (!ok) return;
    if (incoming_.has_header()) {
      reply_ = std::move(*incoming_.mutable_header());
    } else {
      received_.Append(incoming_.chunk());
    }
    StartRead(&incoming_);
  }

  void OnDone(const grpc::Status& grpc_status) override {
    absl::Status status = refusal_;
    status.Update(context_.Outcome(grpc_status));
    if (status.ok() && reply_.operation_case() == v1::Result::OPERATION_NOT_SET) {
      status = absl::InternalError("reply: no header came");
    }
    if (status.ok()) status = RestorePayload(std::move(received_), reply_);
    const auto finish = std::move(finish_);
    delete this;
    finish(std::move(status));
  }

 private:
  absl::Status SplitRequest() {
    absl::StatusOr<absl::Cord> payload = TakePayload(*outgoing_.mutable_header());
    if (!payload.ok()) return payload.status();
    unsent_ = *std::move(payload);
    if (outgoing_.ByteSizeLong() <= kMaxMessageBytes) return absl::OkStatus();
    return absl::InvalidArgumentError(
        absl::StrCat("the request has ", outgoing_.ByteSizeLong(), " bytes besides its tensors, ",
                     "but a message holds ", kMaxMessageBytes, "; are there too many sequences?"));
  }

  v1::Result& reply_;
  CallContext& context_;
  Finish finish_;
  absl::Status refusal_;
  v1::ChunkedRequest outgoing_;
  v1::ChunkedReply incoming_;
  absl::Cord unsent_;
  absl::Cord received_;
};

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

void Connection::Chunked(v1::Call request, v1::Result& reply, CallContext& context, Finish finish) {
  const auto channel = PickChannel(request.ByteSizeLong(), context, finish);
  (new ChunkedCall(std::move(request), reply, context, std::move(finish)))
      ->Start(channel, NewRpc(context));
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
    }
    finish(std::move(status));
  };
  return Connect(entry);
}

std::shared_ptr<grpc::Channel> Connection::Connect(PooledChannel& entry) const {
  if (entry.channel != nullptr) return entry.channel;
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
