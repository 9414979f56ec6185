#include "client/cpp/transport.h"

#include <algorithm>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/cpp/payload.h"
#include "grpcpp/create_channel.h"
#include "grpcpp/generic/generic_stub_callback.h"
#include "grpcpp/impl/proto_utils.h"
#include "grpcpp/security/credentials.h"

namespace attnd {
namespace client_internal {

struct CallContext : grpc::ClientContext {};

namespace {

constexpr size_t kChunkBytes = 1 << 20;

std::shared_ptr<grpc::Channel> Connect(const std::string& address) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(kMaxMessageBytes);
  // A connection carries only so much, so clients must not be folded into one.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // gRPC would send even loopback traffic to the proxy that http_proxy names.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  return grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments);
}

absl::Status ToStatus(const grpc::Status& status) {
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

// One Chunked RPC. It reads while it writes, so a refusal of the header ends the upload. It deletes
// itself.
class ChunkedCall final : public grpc::ClientBidiReactor<v1::ChunkedRequest, v1::ChunkedReply> {
 public:
  ChunkedCall(v1::Call request, v1::Result& reply, std::function<void(absl::Status)> finish)
      : reply_(reply), finish_(std::move(finish)) {
    *outgoing_.mutable_header() = std::move(request);
  }

  void Start(const std::shared_ptr<grpc::Channel>& channel, grpc::ClientContext& context) {
    refusal_ = SplitRequest();
    // Even a refused call is started, so that its callback too runs on one of gRPC's threads.
    if (!refusal_.ok()) context.TryCancel();
    grpc::TemplatedGenericStubCallback<v1::ChunkedRequest, v1::ChunkedReply>(channel)
        .PrepareBidiStreamingCall(&context, "/attnd.v1.Attnd/Chunked", {}, this);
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
    status.Update(ToStatus(grpc_status));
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
  std::function<void(absl::Status)> finish_;
  absl::Status refusal_;
  v1::ChunkedRequest outgoing_;
  v1::ChunkedReply incoming_;
  absl::Cord unsent_;
  absl::Cord received_;
};

}  // namespace

Transport::Transport(const std::string& address) : channel_(Connect(address)) {}

CallHandle Transport::Unary(const std::string& method, const google::protobuf::Message& request,
                            google::protobuf::Message& reply, const CallOptions& options,
                            Done done) {
  auto [context, finish] = Open(options, std::move(done));
  grpc::TemplatedGenericStubCallback<google::protobuf::Message, google::protobuf::Message>(channel_)
      .UnaryCall(context.get(), method, {}, &request, &reply,
                 [finish = std::move(finish)](const grpc::Status& s) { finish(ToStatus(s)); });
  return CallHandle(context);
}

CallHandle Transport::Chunked(v1::Call request, v1::Result& reply, const CallOptions& options,
                              Done done) {
  auto [context, finish] = Open(options, std::move(done));
  (new ChunkedCall(std::move(request), reply, std::move(finish)))->Start(channel_, *context);
  return CallHandle(context);
}

std::pair<std::shared_ptr<CallContext>, std::function<void(absl::Status)>> Transport::Open(
    const CallOptions& options, Done done) {
  auto context = std::make_shared<CallContext>();
  // gRPC reads a deadline before 1970 as no deadline.
  context->set_deadline(
      absl::ToChronoTime(absl::Now() + std::max(options.timeout, absl::ZeroDuration())));
  const std::scoped_lock lock(mutex_);
  if (closed_) context->TryCancel();
  const int64_t id = next_id_++;
  calls_[id] = {.context = context, .done = std::move(done)};
  return {std::move(context), [self = shared_from_this(), id](absl::Status status) {
            self->Finish(id, std::move(status));
          }};
}

void Transport::Finish(int64_t id, absl::Status status) {
  {
    OpenCall call;
    {
      const std::scoped_lock lock(mutex_);
      call = std::exchange(calls_.at(id), {.finisher = std::this_thread::get_id()});
    }
    call.done(std::move(status));
    // What the callback captured is destroyed here, while Close still waits.
  }
  const std::scoped_lock lock(mutex_);
  calls_.erase(id);
  finished_.notify_all();
}

void Transport::Close() {
  std::vector<std::shared_ptr<CallContext>> contexts;
  {
    const std::scoped_lock lock(mutex_);
    closed_ = true;
    for (const auto& [id, call] : calls_) {
      if (call.context != nullptr) contexts.push_back(call.context);
    }
  }
  for (const std::shared_ptr<CallContext>& context : contexts) context->TryCancel();
  std::unique_lock lock(mutex_);
  finished_.wait(lock, [this] {
    return std::ranges::all_of(calls_, [](const auto& entry) {
      return entry.second.finisher == std::this_thread::get_id();
    });
  });
}

}  // namespace client_internal

void CallHandle::Cancel() const {
  if (const auto context = context_.lock()) context->TryCancel();
}

}  // namespace attnd
