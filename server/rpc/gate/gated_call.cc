#include "server/rpc/gate/gated_call.h"

#include <utility>

#include "absl/log/absl_check.h"
#include "absl/time/time.h"
#include "grpcpp/impl/proto_utils.h"
#include "server/engine/errors.h"
#include "server/rpc/grpc_support.h"

namespace attnd::rpc {

using Codec = grpc::SerializationTraits<GatedCall::Message>;

void GatedCall::Start() {
  if (pass_.refusal().ok()) {
    Begin();
  } else {
    End(pass_.refusal());
  }
}

void GatedCall::OnReadDone(bool ok) {
  pass_.connection().CountMessage(static_cast<int64_t>(incoming_.Length()));
  OnRead(ok);
}

absl::Status GatedCall::Parse(Message& message) {
  if (Codec::Deserialize(&incoming_, &message).ok()) return absl::OkStatus();
  return engine::Invalid("the message cannot be parsed as ", message.GetTypeName());
}

absl::Status GatedCall::NoRequest() {
  return pass_.context().IsCancelled() ? absl::CancelledError()
                                       : engine::Invalid("the call ended before its request");
}

void GatedCall::Serialize(const Message& message) {
  bool owned = false;
  // It fails only past 2 GiB, and no reply was admitted that passes one message.
  ABSL_CHECK(Codec::Serialize(message, &outgoing_, &owned).ok());
  pass_.Await(Wait::kReader);
}

void GatedCall::Write(const Message& message) {
  Serialize(message);
  StartWrite(&outgoing_);
}

void GatedCall::OnWriteDone(bool ok) {
  outgoing_.Clear();
  if (ok) {
    OnWritten();
  } else {
    OnPeerGone();
  }
}

void GatedCall::End(const absl::Status& status) {
  // A job that never ran must let go of its caches before the caller hears of it.
  SetJob(nullptr);
  pass_.Await(Wait::kReader);
  Finish(ToGrpc(pass_.Conclude(status)));
}

void GatedCall::EndWith(const Message& reply) {
  Serialize(reply);
  StartWriteAndFinish(&outgoing_, {}, ToGrpc(pass_.Conclude(absl::OkStatus())));
}

void GatedCall::SetJob(std::shared_ptr<engine::Job> job) {
  const std::scoped_lock lock(job_mutex_);
  if (job != nullptr && cancelled_) job->cancelled = true;
  job_.swap(job);
}

void GatedCall::Submit(absl::Cord payload) {
  pass_.Await(Wait::kNothing);
  engine().Submit(job_, std::move(payload), absl::FromChrono(pass_.context().deadline()),
                  [this](const absl::StatusOr<engine::Outcome>& outcome) {
                    if (outcome.ok()) pass_.Observe(*job_, *outcome);
                    OnOutcome(outcome);
                  });
}

void GatedCall::OnCancel() {
  std::unique_lock lock(job_mutex_);
  cancelled_ = true;
  const std::shared_ptr<engine::Job> job = job_;
  lock.unlock();
  if (job != nullptr) engine().Cancel(*job);
}

}  // namespace attnd::rpc
