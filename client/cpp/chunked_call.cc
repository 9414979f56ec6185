#include "client/cpp/chunked_call.h"

#include <atomic>
#include <deque>
#include <string>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "client/cpp/operations.h"
#include "client/cpp/payload.h"
#include "grpcpp/channel.h"
#include "grpcpp/generic/generic_stub_callback.h"
#include "grpcpp/impl/proto_utils.h"

namespace attnd::client_internal {
namespace {

constexpr size_t kChunkBytes = 1 << 20;

// It deletes itself once all its streams have ended.
class ChunkedCall {
 public:
  ChunkedCall(bool split, std::vector<Route> routes, v1::Result& reply, CallContext& context,
              std::function<void(absl::Status, Obstacle)> finish)
      : split_(split), reply_(reply), context_(context), finish_(std::move(finish)) {
    for (Route& route : routes) streams_.emplace_back(*this, std::move(route));
  }

  void Start(v1::Call request) {
    Stream& first = streams_.front();
    *first.outgoing.mutable_header() = std::move(request);
    if (split_) first.outgoing.set_streams(static_cast<uint32_t>(streams_.size()));
    refusal_ = ShareOut(first.outgoing);
    // Even a refused call is started, so that its callback too runs on one of gRPC's threads.
    if (!refusal_.ok()) first.route.rpc->TryCancel();
    first.waits = split_ ? 2 : 1;
    first.Start();
  }

 private:
  // It reads while it writes, so a refusal ends the upload.
  struct Stream final : grpc::ClientBidiReactor<v1::ChunkedRequest, v1::ChunkedReply> {
    Stream(ChunkedCall& call, Route route) : call(call), route(std::move(route)) {}

    void Start() {
      ++call.open_;
      grpc::TemplatedGenericStubCallback<v1::ChunkedRequest, v1::ChunkedReply>(route.channel)
          .PrepareBidiStreamingCall(
              route.rpc.get(), call.split_ ? "/attnd.v1.Attnd/Split" : "/attnd.v1.Attnd/Chunked",
              {}, this);
      if (call.refusal_.ok()) StartWrite(&outgoing);
      StartRead(&incoming);
      StartCall();
    }

    void WriteNext() {
      if (--waits > 0) return;
      if (unsent.empty()) return StartWritesDone();
      waits = 1;
      outgoing.Clear();
      outgoing.set_chunk(unsent.Subcord(0, kChunkBytes));
      unsent.RemovePrefix(outgoing.chunk().size());
      StartWrite(&outgoing);
    }

    void OnWriteDone(bool ok) override {
      if (ok) WriteNext();
    }

    void OnReadDone(bool ok) override {
      if (!ok) return;
      if (incoming.has_header()) {
        header = std::move(*incoming.mutable_header());
      } else if (!incoming.has_go_ahead()) {
        received.Append(incoming.chunk());
      } else if (call.split_ && !call.joined_.exchange(true)) {
        call.Join(incoming.go_ahead());
        WriteNext();
      }
      StartRead(&incoming);
    }

    void OnDone(const grpc::Status& ending) override {
      status = ending;
      call.OnStreamDone(*this);
    }

    ChunkedCall& call;
    const Route route;
    // What the next write waits for: the last one, and at first maybe the go-ahead.
    std::atomic<int> waits = 1;
    v1::ChunkedRequest outgoing;
    v1::ChunkedReply incoming;
    absl::Cord unsent;
    v1::Result header;
    absl::Cord received;
    grpc::Status status;
  };

  absl::Status ShareOut(v1::ChunkedRequest& message) {
    ABSL_ASSIGN_OR_RETURN(const absl::Cord payload, TakePayload(*message.mutable_header()));
    const auto start = [&](size_t stream) { return payload.size() * stream / streams_.size(); };
    for (size_t i = 0; i < streams_.size(); ++i) {
      streams_[i].unsent = payload.Subcord(start(i), start(i + 1) - start(i));
    }
    if (message.ByteSizeLong() <= kMaxMessageBytes) return absl::OkStatus();
    return absl::InvalidArgumentError(
        absl::StrCat("the request has ", message.ByteSizeLong(), " bytes besides its tensors, ",
                     "but a message holds ", kMaxMessageBytes, "; are there too many sequences?"));
  }

  void Join(const std::string& name) {
    for (size_t i = 1; i < streams_.size(); ++i) {
      v1::Join& join = *streams_[i].outgoing.mutable_join();
      join.set_call(name);
      join.set_stream(static_cast<uint32_t>(i));
      streams_[i].Start();
    }
  }

  void OnStreamDone(const Stream& stream) {
    if (const Stream* none = nullptr;
        !stream.status.ok() && first_failed_.compare_exchange_strong(none, &stream)) {
      for (const Stream& other : streams_) other.route.rpc->TryCancel();
    }
    if (--open_ > 0) return;
    Obstacle obstacle = Obstacle::kNone;
    absl::Status status = refusal_;
    if (status.ok()) status = Conclude(obstacle);
    const auto finish = std::move(finish_);
    delete this;
    finish(std::move(status), obstacle);
  }

  absl::Status Conclude(Obstacle& obstacle) {
    const Stream& first = streams_.front();
    if (const Stream* failed = first_failed_) {
      const grpc::StatusCode code = first.status.error_code();
      if (split_ && !joined_ && code == grpc::UNIMPLEMENTED) obstacle = Obstacle::kOldServer;
      if (failed == &first || (code != grpc::OK && code != grpc::CANCELLED)) {
        return context_.Outcome(first.status);
      }
      // The first stream was cancelled here, so nothing says whether a change has been made.
      if (failed->status.error_code() == grpc::NOT_FOUND) obstacle = Obstacle::kBalancer;
      return context_.Outcome({grpc::CANCELLED, failed->status.error_message()});
    }
    reply_ = first.header;
    if (reply_.operation_case() == v1::Result::OPERATION_NOT_SET) {
      return absl::InternalError("reply: no header came");
    }
    absl::Cord payload;
    for (Stream& stream : streams_) payload.Append(std::move(stream.received));
    return RestorePayload(std::move(payload), reply_);
  }

  const bool split_;
  v1::Result& reply_;
  CallContext& context_;
  std::function<void(absl::Status, Obstacle)> finish_;
  absl::Status refusal_;
  std::deque<Stream> streams_;
  std::atomic<bool> joined_ = false;
  std::atomic<int> open_ = 0;
  std::atomic<const Stream*> first_failed_ = nullptr;
};

}  // namespace

void StartChunkedCall(bool split, std::vector<Route> routes, v1::Call request, v1::Result& reply,
                      CallContext& context, std::function<void(absl::Status, Obstacle)> finish) {
  (new ChunkedCall(split, std::move(routes), reply, context, std::move(finish)))
      ->Start(std::move(request));
}

}  // namespace attnd::client_internal
