#ifndef ATTND_SERVER_RPC_GUARD_UNARY_CALL_H_
#define ATTND_SERVER_RPC_GUARD_UNARY_CALL_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <utility>

#include "absl/functional/any_invocable.h"
#include "absl/status/status_macros.h"
#include "absl/status/statusor.h"
#include "server/rpc/guard/guarded_call.h"

namespace attnd::rpc {

// An RPC whose request and reply are one message each. Its handler calls Answer or Run, once.
class UnaryCall : public GuardedCall {
 public:
  using Encoder = absl::AnyInvocable<void(const engine::Operation&, const Outcome&)>;

  using GuardedCall::GuardedCall;

  // Sends the reply, or else the error. The call and its messages may then be gone.
  void Answer(const absl::Status& status) { status.ok() ? EndWith(reply()) : End(status); }
  // Admits and runs the operation, has `encode` write the reply, and answers. By then the
  // request has been cleared.
  void Run(absl::StatusOr<DecodedCall> decoded, Encoder encode) {
    encode_ = std::move(encode);
    AdmitAndSubmit(std::move(decoded));
  }

  // For work that is no job. Admits a request of `bytes`, and queues `task`, which must Answer.
  absl::Status RunOn(engine::TaskQueue& threads, int64_t bytes, engine::TaskQueue::Task task) {
    ABSL_ASSIGN_OR_RETURN(
        ticket_, engine().admission().Admit({.bytes = bytes, .places = 1}, context().quota()));
    threads.Push([this, task = std::move(task)]() mutable {
      ticket_->LeaveQueue();
      std::move(task)();
    });
    return absl::OkStatus();
  }
  // Such a task then asks for room for its reply.
  absl::Status CountReply(int64_t bytes) { return ticket_->Resize(ticket_->bytes() + bytes); }
  bool abandoned() { return context().grpc_context().IsCancelled(); }

 private:
  virtual const Message& reply() const = 0;

  void OnOutcome(const absl::StatusOr<Outcome>& outcome) final {
    if (outcome.ok()) encode_(job()->operation, *outcome);
    Answer(outcome.status());
  }

  Encoder encode_;
  std::unique_ptr<engine::Admission::Ticket> ticket_;
};

template <typename Request, typename Reply>
class TypedUnaryCall final : public UnaryCall {
 public:
  using Handler = std::function<void(UnaryCall&, const Request&, Reply&)>;

  // `handler` must outlive the call.
  TypedUnaryCall(const Arrival& arrival, const Handler& handler, Wait wait)
      : UnaryCall(arrival), handler_(&handler), wait_(wait) {}

 private:
  const Message& reply() const override { return reply_; }

  void Begin() override { ReadFirst(wait_); }

  void OnRead(bool ok) override {
    const absl::Status parsed = ok ? Parse(request_) : NoRequest();
    parsed.ok() ? (*handler_)(*this, request_, reply_) : End(parsed);
  }

  // The engine may move the payload, and gRPC's buffers are then free while they are still warm.
  void OnAdmitted() override { request_.Clear(); }

  const Handler* handler_;
  const Wait wait_;
  Request request_;
  Reply reply_;
};

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_GUARD_UNARY_CALL_H_
