#ifndef ATTND_SERVER_RPC_UNARY_CALL_H_
#define ATTND_SERVER_RPC_UNARY_CALL_H_

#include <memory>
#include <utility>

#include "absl/time/time.h"
#include "grpcpp/server_context.h"
#include "grpcpp/support/server_callback.h"
#include "server/engine/engine.h"
#include "server/rpc/grpc_support.h"
#include "server/rpc/operations.h"
#include "server/rpc/whole_call.h"

namespace attnd::rpc {

// A call of any operation whose request and reply are one message each. Deletes itself.
class UnaryCall final : public grpc::ServerUnaryReactor {
 public:
  template <typename Request, typename Reply>
  UnaryCall(engine::Engine& engine, const grpc::CallbackServerContext& context,
            const Request& request, Reply& reply)
      : engine_(&engine) {
    absl::StatusOr<WholeCall> whole = AdmitWhole(engine, Decode(request, engine));
    if (!whole.ok()) {
      Finish(ToGrpc(whole.status()));
      return;
    }
    job_ = std::move(whole->job);
    engine.Submit(job_, std::move(whole->payload), absl::FromChrono(context.deadline()),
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
  engine::Engine* engine_;
  std::shared_ptr<engine::Job> job_;
};

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_UNARY_CALL_H_
