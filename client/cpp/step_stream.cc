#include "client/cpp/step_stream.h"

#include <array>
#include <chrono>
#include <functional>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "absl/log/absl_check.h"
#include "client/cpp/polling.h"
#include "grpc/byte_buffer.h"
#include "grpc/grpc.h"
#include "grpcpp/alarm.h"
#include "grpcpp/channel.h"
#include "grpcpp/generic/generic_stub.h"
#include "grpcpp/impl/proto_utils.h"
#include "net/serialize.h"

namespace attnd::client_internal {
namespace {

using Stub = grpc::GenericStub;
using Codec = grpc::SerializationTraits<google::protobuf::MessageLite>;
using Rpc = std::shared_ptr<grpc::ClientContext>;

constexpr char kMethod[] = "/attnd.v1.Attnd/Steps";

// Why a call got no reply from a stream that has ended with `status`.
absl::Status Failure(CallContext& context, const grpc::Status& status) {
  absl::Status failure = context.Detach();
  failure.Update(context.Outcome(status));
  failure.Update(absl::UnavailableError("the server ended the stream without a reply"));
  return failure;
}

// A bad reply ends the stream, or the call would wait for the server to end it.
bool ParseReply(grpc::ByteBuffer& bytes, v1::StepReply& reply, grpc_call* rpc) {
  if (Codec::Deserialize(&bytes, &reply).ok()) return true;
  grpc_call_cancel_with_status(rpc, GRPC_STATUS_INTERNAL, "the reply cannot be parsed", nullptr);
  return false;
}

// Has a completion queue to itself. Unlike gRPC's synchronous stream, that can time one read out.
class BlockingStream final : public StepStream {
 public:
  BlockingStream(const std::shared_ptr<grpc::Channel>& channel, Rpc rpc) : rpc_(std::move(rpc)) {
    // The metadata goes with the first write, so there is no start to wait for.
    rpc_->set_initial_metadata_corked(true);
    stream_ = Stub(channel).PrepareCall(rpc_.get(), kMethod, &queue_);
    stream_->StartCall(nullptr);
  }

  ~BlockingStream() override {
    if (!ended_) {
      rpc_->TryCancel();
      AwaitEnd();
    }
    queue_.Shutdown();
    void* tag = nullptr;
    for (bool ok = false; queue_.Next(&tag, &ok);) {
    }
  }

  void Exchange(const v1::Call& call, v1::StepReply& reply, CallContext& context,
                Done done) override {
    context.Attach(rpc_);
    stream_->Write(net::Serialize(call), this);
    grpc::ByteBuffer bytes;
    stream_->Read(&bytes, this);
    if (!AwaitBoth(context) || !ParseReply(bytes, reply, rpc_->c_call())) {
      done(Failure(context, AwaitEnd()), /*reusable=*/false);
    } else {
      done(absl::OkStatus(), /*reusable=*/context.Detach().ok());
    }
  }

 private:
  // Whether the write and the read have succeeded.
  bool AwaitBoth(CallContext& context) {
    const Polling polling(last_was_quick_);
    auto deadline = absl::ToChronoTime(context.deadline());
    bool both_ok = true;
    for (int pending = 2; pending > 0;) {
      void* tag = nullptr;
      bool ok = false;
      if (polling.goes_on()) {
        if (queue_.AsyncNext(&tag, &ok, gpr_time_0(GPR_CLOCK_MONOTONIC)) ==
            grpc::CompletionQueue::TIMEOUT) {
          std::this_thread::yield();
          continue;
        }
      } else if (queue_.AsyncNext(&tag, &ok, deadline) == grpc::CompletionQueue::TIMEOUT) {
        context.Expire();
        deadline = std::chrono::system_clock::time_point::max();
        continue;
      }
      both_ok = both_ok && ok;
      --pending;
    }
    return both_ok;
  }

  grpc::Status AwaitEnd() {
    grpc::Status status;
    stream_->Finish(&status, this);
    void* tag = nullptr;
    bool ok = false;
    ended_ = queue_.Next(&tag, &ok);
    return status;
  }

  grpc::CompletionQueue queue_;
  const Rpc rpc_;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> stream_;
  bool ended_ = false;
  bool last_was_quick_ = false;
};

// A write and a read that end together, in one callback. gRPC's C++ classes give each its own, and
// wake a thread for the write's.
class WriteAndRead final : grpc_completion_queue_functor {
 public:
  // `done` learns whether a reply came. It may destroy this.
  explicit WriteAndRead(std::function<void(bool)> done)
      : grpc_completion_queue_functor{.functor_run = OnEnded}, done_(std::move(done)) {}

  void Start(grpc_call* rpc, const v1::Call& call, v1::StepReply& reply) {
    sent_ = ToCore(net::Serialize(call));
    rpc_ = rpc;
    reply_ = &reply;
    const std::array<grpc_op, 2> ops = {
        {{.op = GRPC_OP_SEND_MESSAGE, .data = {.send_message = {sent_}}},
         {.op = GRPC_OP_RECV_MESSAGE, .data = {.recv_message = {&received_}}}}};
    grpc_completion_queue_functor* const tag = this;
    ABSL_CHECK(grpc_call_start_batch(rpc, ops.data(), ops.size(), tag, nullptr) == GRPC_CALL_OK);
  }

 private:
  static grpc_byte_buffer* ToCore(const grpc::ByteBuffer& bytes) {
    std::vector<grpc::Slice> slices;
    bytes.Dump(&slices);
    grpc_byte_buffer* core = grpc_raw_byte_buffer_create(nullptr, 0);
    for (const grpc::Slice& slice : slices) {
      grpc_slice_buffer_add(&core->data.raw.slice_buffer, slice.c_slice());
    }
    return core;
  }

  bool Parse() const {
    const grpc_slice_buffer& raw = received_->data.raw.slice_buffer;
    std::vector<grpc::Slice> slices;
    slices.reserve(raw.count);
    for (size_t i = 0; i < raw.count; ++i) slices.emplace_back(raw.slices[i], grpc::Slice::ADD_REF);
    grpc::ByteBuffer bytes(slices.data(), slices.size());
    return ParseReply(bytes, *reply_, rpc_);
  }

  static void OnEnded(grpc_completion_queue_functor* tag, int ok) {
    WriteAndRead& self = *static_cast<WriteAndRead*>(tag);
    const bool answered = ok != 0 && self.received_ != nullptr && self.Parse();
    grpc_byte_buffer_destroy(std::exchange(self.sent_, nullptr));
    grpc_byte_buffer_destroy(std::exchange(self.received_, nullptr));
    std::function(self.done_)(answered);
  }

  const std::function<void(bool)> done_;
  grpc_call* rpc_ = nullptr;
  grpc_byte_buffer* sent_ = nullptr;
  grpc_byte_buffer* received_ = nullptr;
  v1::StepReply* reply_ = nullptr;
};

// A hold keeps gRPC from ending it between calls. It owns itself until gRPC has.
class Reactor final : public grpc::ClientBidiReactor<grpc::ByteBuffer, grpc::ByteBuffer> {
 public:
  explicit Reactor(Rpc rpc) : rpc_(std::move(rpc)) {}

  static std::shared_ptr<Reactor> Start(const std::shared_ptr<grpc::Channel>& channel, Rpc rpc) {
    auto reactor = std::make_shared<Reactor>(std::move(rpc));
    reactor->self_ = reactor;
    Stub(channel).PrepareBidiStreamingCall(reactor->rpc_.get(), kMethod, {}, reactor.get());
    reactor->AddHold();
    reactor->StartCall();
    return reactor;
  }

  void Exchange(const v1::Call& call, v1::StepReply& reply, CallContext& context,
                StepStream::Done done) {
    context_ = &context;
    done_ = std::move(done);
    context.Attach(rpc_);
    if (context.deadline() != absl::InfiniteFuture()) {
      alarm_.emplace().Set(absl::ToChronoTime(context.deadline()),
                           [weak = context.weak_from_this()](bool fired) {
                             if (const auto late = weak.lock(); late && fired) late->Expire();
                           });
    }
    exchange_.Start(rpc_->c_call(), call, reply);
  }

  void Abandon() {
    if (broken_) return;
    rpc_->TryCancel();
    RemoveHold();
  }

  void OnDone(const grpc::Status& status) override {
    const std::shared_ptr<Reactor> self = std::move(self_);
    if (broken_) End(Failure(*context_, status), /*reusable=*/false);
  }

 private:
  void OnExchanged(bool answered) {
    broken_ = !answered;
    if (broken_) {
      // Only OnDone learns why.
      RemoveHold();
    } else {
      End(absl::OkStatus(), /*reusable=*/context_->Detach().ok());
    }
  }

  void End(absl::Status status, bool reusable) {
    alarm_.reset();
    std::exchange(done_, nullptr)(std::move(status), reusable);
  }

  std::shared_ptr<Reactor> self_;
  const Rpc rpc_;
  WriteAndRead exchange_{[this](bool answered) { OnExchanged(answered); }};
  bool broken_ = false;
  // Of the call under way.
  CallContext* context_ = nullptr;
  StepStream::Done done_;
  std::optional<grpc::Alarm> alarm_;
};

class CallbackStream final : public StepStream {
 public:
  CallbackStream(const std::shared_ptr<grpc::Channel>& channel, Rpc rpc)
      : reactor_(Reactor::Start(channel, std::move(rpc))) {}
  ~CallbackStream() override { reactor_->Abandon(); }

  void Exchange(const v1::Call& call, v1::StepReply& reply, CallContext& context,
                Done done) override {
    reactor_->Exchange(call, reply, context, std::move(done));
  }

 private:
  const std::shared_ptr<Reactor> reactor_;
};

}  // namespace

std::unique_ptr<StepStream> StepStream::Open(const std::shared_ptr<grpc::Channel>& channel, Rpc rpc,
                                             std::string request_id, Waiter waiter) {
  std::unique_ptr<StepStream> stream;
  if (waiter == Waiter::kCaller) {
    stream = std::make_unique<BlockingStream>(channel, std::move(rpc));
  } else {
    stream = std::make_unique<CallbackStream>(channel, std::move(rpc));
  }
  stream->request_id_ = std::move(request_id);
  return stream;
}

}  // namespace attnd::client_internal
