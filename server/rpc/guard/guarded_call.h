#ifndef ATTND_SERVER_RPC_GUARD_GUARDED_CALL_H_
#define ATTND_SERVER_RPC_GUARD_GUARDED_CALL_H_

#include <memory>
#include <mutex>

#include "absl/status/status.h"
#include "absl/strings/cord.h"
#include "google/protobuf/message_lite.h"
#include "grpcpp/server_context.h"
#include "grpcpp/support/byte_buffer.h"
#include "grpcpp/support/server_callback.h"
#include "server/rpc/guard/guard.h"
#include "server/rpc/messages/wire.h"

namespace attnd::rpc {

// An RPC of which only the metadata has been read.
struct Arrival {
  Guard& guard;
  MethodMetrics& method;
  grpc::CallbackServerContext& context;
};

// A call whose request and reply are one message each.
struct WholeCall {
  std::shared_ptr<engine::Job> job;
  absl::Cord payload;
};

absl::StatusOr<WholeCall> AdmitWhole(engine::Engine& engine, absl::StatusOr<DecodedCall> call,
                                     std::shared_ptr<engine::ConnectionQuota> quota = nullptr);

// Any RPC behind the Guard, with at most one job at a time. It does one thing at a time, reading,
// running or writing, and only a cancellation can run beside that. Deletes itself.
class GuardedCall : public grpc::ServerBidiReactor<grpc::ByteBuffer, grpc::ByteBuffer> {
 public:
  using Message = google::protobuf::MessageLite;

  explicit GuardedCall(const Arrival& arrival)
      : context_(arrival.guard, arrival.method, arrival.context) {}

  // Begins, unless the Guard has refused it.
  void Start();

  ops::Backend& backend() const { return context_.backend(); }
  engine::Engine& engine() const { return backend().engine; }
  const Caller& caller() const { return context_.caller(); }

 protected:
  virtual void Begin() = 0;

  CallContext& context() { return context_; }

  // OnRead follows, in which Parse takes the message.
  void Read() { StartRead(&incoming_); }
  // The same for the message that begins a request, unless there is no room and the call ends.
  void ReadFirst(Wait wait);
  virtual void OnRead(bool ok) = 0;
  absl::Status Parse(Message& message);
  grpc::ByteBuffer& incoming() { return incoming_; }
  // Why a read that had to succeed has not.
  absl::Status NoRequest();
  // OnWritten follows, unless the peer has gone. The call then ends, through OnPeerGone.
  void Write(const Message& message);
  virtual void OnWritten() {}
  virtual void OnPeerGone() { End(absl::CancelledError()); }

  // Each counts a request and ends the RPC, after which `this` may be gone.
  void End(const absl::Status& status);
  void EndWith(const Message& reply);

  // The job's bytes count as in flight until another, or null, takes its place.
  void SetJob(std::shared_ptr<engine::Job> job);
  const std::shared_ptr<engine::Job>& job() const { return job_; }
  // Runs the job. OnOutcome follows, maybe before this returns.
  void Submit(absl::Cord payload);
  // The same for a whole call, which it first admits. A refusal goes to OnOutcome too.
  void AdmitAndSubmit(absl::StatusOr<DecodedCall> call);
  // In between. The job has all that it needs of the request.
  virtual void OnAdmitted() {}
  virtual void OnOutcome(const absl::StatusOr<Outcome>& outcome) = 0;
  // The peer has cancelled, for a call that may have no read, write or job to tell it so.
  virtual void OnAbandoned() {}

 private:
  void Serialize(const Message& message);
  void OnReadDone(bool ok) final;
  void OnWriteDone(bool ok) final;
  void OnCancel() final;
  void OnDone() final { delete this; }

  CallContext context_;
  grpc::ByteBuffer incoming_;
  grpc::ByteBuffer outgoing_;
  // Orders the writes of job_ with OnCancel.
  std::mutex job_mutex_;
  std::shared_ptr<engine::Job> job_;
  bool cancelled_ = false;
};

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_GUARD_GUARDED_CALL_H_
