#include "server/rpc/guard/guarded_call.h"

#include <utility>

#include "absl/time/time.h"
#include "grpcpp/impl/proto_utils.h"
#include "net/run_next.h"
#include "net/serialize.h"
#include "server/base/errors.h"
#include "server/ops/common/tensor.h"
#include "server/rpc/net/grpc_support.h"

namespace attnd::rpc {

using Codec = grpc::SerializationTraits<GuardedCall::Message>;

absl::StatusOr<WholeCall> AdmitWhole(engine::Engine& engine, absl::StatusOr<DecodedCall> call,
                                     std::shared_ptr<engine::ConnectionQuota> quota) {
  // More than a reply's shapes and reports can take.
  constexpr int64_t kReplyHeaderBytes = 512;
  ABSL_RETURN_IF_ERROR(call.status());
  // A refused operation must let go of its caches before the caller hears of it.
  engine::Operation operation = std::move(call->operation);
  WholeCall whole;
  for (size_t i = 0; i < call->data.size(); ++i) {
    ABSL_RETURN_IF_ERROR(
        ops::CheckByteCount(operation.inputs[i], static_cast<int64_t>(call->data[i]->size())));
    whole.payload.Append(*call->data[i]);
  }
  // Chunked would not help a reply that is past the server's own limit, which Admit names.
  const int64_t reply_bytes = TotalBytes(operation.outputs);
  if (call->shared.memory.empty() && reply_bytes > kMessageBytes - kReplyHeaderBytes &&
      reply_bytes <= engine.limits().reply_bytes) {
    return Invalid("the reply's tensors would have ", reply_bytes,
                   " bytes, too many for one message of ", kMessageBytes, "; use the Chunked call");
  }
  ABSL_ASSIGN_OR_RETURN(whole.job, engine.Admit(std::move(operation), std::move(quota)));
  whole.job->shared = std::move(call->shared);
  return whole;
}

void GuardedCall::Start() {
  if (context_.refusal().ok()) {
    Begin();
  } else {
    End(context_.refusal());
  }
}

void GuardedCall::ReadFirst(Wait wait) {
  const absl::Status room = context_.connection().BeginRequest(context_, wait);
  room.ok() ? Read() : End(room);
}

void GuardedCall::OnReadDone(bool ok) {
  context_.connection().CountMessage(context_, static_cast<int64_t>(incoming_.Length()));
  OnRead(ok);
}

absl::Status GuardedCall::Parse(Message& message) {
  if (Codec::Deserialize(&incoming_, &message).ok()) return absl::OkStatus();
  return Invalid("the message cannot be parsed as ", message.GetTypeName());
}

absl::Status GuardedCall::NoRequest() {
  return context_.grpc_context().IsCancelled() ? absl::CancelledError()
                                               : Invalid("the call ended before its request");
}

void GuardedCall::Serialize(const Message& message) {
  grpc::ByteBuffer bytes = net::Serialize(message);
  outgoing_.Swap(&bytes);
  context_.Await(Wait::kReader);
}

void GuardedCall::Write(const Message& message) {
  Serialize(message);
  StartWrite(&outgoing_);
}

void GuardedCall::OnWriteDone(bool ok) {
  outgoing_.Clear();
  if (ok) {
    OnWritten();
  } else {
    OnPeerGone();
  }
}

void GuardedCall::End(const absl::Status& status) {
  // A job that never ran must let go of its caches before the caller hears of it.
  SetJob(nullptr);
  if (!status.ok() && context_.refusal().ok()) context_.connection().NoteAbort();
  context_.Await(Wait::kReader);
  Finish(ToGrpc(context_.Conclude(status)));
}

void GuardedCall::EndWith(const Message& reply) {
  Serialize(reply);
  // The callbacks that follow only end the call, which is quicker than waking a thread for them.
  constexpr int kTasksOfAnEnding = 8;
  net::RunWithNext(kTasksOfAnEnding, [&] {
    StartWriteAndFinish(&outgoing_, {}, ToGrpc(context_.Conclude(absl::OkStatus())));
  });
}

void GuardedCall::SetJob(std::shared_ptr<engine::Job> job) {
  const std::scoped_lock lock(job_mutex_);
  if (job != nullptr && cancelled_) job->cancelled = true;
  job_.swap(job);
}

void GuardedCall::Submit(absl::Cord payload) {
  if (!context_.connection().StopWaiting(context_)) job_->cancelled = true;
  engine().Submit(job_, std::move(payload), absl::FromChrono(context_.grpc_context().deadline()),
                  [this](const absl::StatusOr<Outcome>& outcome) {
                    if (outcome.ok()) context_.Observe(*job_, *outcome);
                    OnOutcome(outcome);
                  });
}

void GuardedCall::AdmitAndSubmit(absl::StatusOr<DecodedCall> call) {
  absl::StatusOr<WholeCall> whole = AdmitWhole(engine(), std::move(call), context_.quota());
  if (!whole.ok()) return OnOutcome(whole.status());
  SetJob(std::move(whole->job));
  OnAdmitted();
  Submit(std::move(whole->payload));
}

void GuardedCall::OnCancel() {
  if (context_.refusal().ok()) context_.connection().NoteAbort();
  std::unique_lock lock(job_mutex_);
  cancelled_ = true;
  std::shared_ptr<engine::Job> job = job_;
  lock.unlock();
  if (job != nullptr) engine().Cancel(*std::exchange(job, nullptr));
  OnAbandoned();
}

}  // namespace attnd::rpc
