#ifndef ATTND_SERVER_RPC_UNARY_CALL_H_
#define ATTND_SERVER_RPC_UNARY_CALL_H_

#include <memory>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/time/time.h"
#include "grpcpp/server_context.h"
#include "grpcpp/support/server_callback.h"
#include "server/engine/engine.h"
#include "server/rpc/grpc_support.h"
#include "server/rpc/operations.h"

namespace attnd::rpc {

// A call of any operation whose request and reply are one message each. Deletes itself.
class UnaryCall final : public grpc::ServerUnaryReactor {
 public:
  template <typename Request, typename Reply>
  UnaryCall(engine::Engine& engine, const grpc::CallbackServerContext& context,
            const Request& request, Reply& reply)
      : engine_(&engine) {
    absl::StatusOr<absl::Cord> payload = Admit(Decode(request, engine.limits()));
    if (!payload.ok()) {
      Finish(ToGrpc(payload.status()));
      return;
    }
    engine.Submit(job_, *std::move(payload), absl::FromChrono(context.deadline()),
                  [this, &reply](const absl::StatusOr<engine::Outcome>& outcome) {
                    if (outcome.ok()) Encode(*job_->operation, *outcome, ReplyData::kInline, reply);
                    Finish(ToGrpc(outcome.status()));
                  });
  }

  void OnCancel() override {
    if (job_ != nullptr) engine_->Cancel(*job_);
  }
  void OnDone() override { delete this; }

 private:
  // More than a reply's shapes and reports can take.
  static constexpr int64_t kReplyHeaderBytes = 512;

  // Sets job_ and returns its payload.
  absl::StatusOr<absl::Cord> Admit(absl::StatusOr<DecodedCall> call) {
    ABSL_RETURN_IF_ERROR(call.status());
    absl::Cord payload;
    for (size_t i = 0; i < call->data.size(); ++i) {
      ABSL_RETURN_IF_ERROR(engine::CheckByteCount(call->operation->inputs()[i],
                                                  static_cast<int64_t>(call->data[i]->size())));
      payload.Append(*call->data[i]);
    }
    // Chunked would not help a reply that is past the server's own limit, which Admit names.
    const int64_t reply_bytes = engine::TotalBytes(call->operation->outputs());
    if (reply_bytes > kMessageBytes - kReplyHeaderBytes &&
        reply_bytes <= engine_->limits().reply_bytes) {
      return engine::Invalid("the reply's tensors would have ", reply_bytes,
                             " bytes, too many for one message of ", kMessageBytes,
                             "; use the Chunked call");
    }
    ABSL_ASSIGN_OR_RETURN(job_, engine_->Admit(std::move(call->operation)));
    return payload;
  }

  engine::Engine* engine_;
  std::shared_ptr<engine::Job> job_;
};

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_UNARY_CALL_H_
