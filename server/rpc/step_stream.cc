#include "server/rpc/step_stream.h"

#include <memory>
#include <mutex>
#include <utility>

#include "server/rpc/operations.h"
#include "server/rpc/whole_call.h"

namespace attnd::rpc {
namespace {

// Reads a call only once the last reply is written, so a caller that never reads holds one reply
// at most. Only OnCancel can run beside another step.
class StepStream final : public StepReactor {
 public:
  StepStream(engine::Engine& engine, grpc::CallbackServerContext& context)
      : engine_(&engine), context_(&context) {
    StartRead(&call_);
  }

  void OnReadDone(bool ok) override {
    if (!ok) {
      Finish(grpc::Status::OK);
      return;
    }
    absl::StatusOr<WholeCall> whole =
        AdmitWhole(*engine_, Decode(call_, *engine_, *reply_.mutable_result()));
    if (!whole.ok()) {
      Reply(whole.status());
      return;
    }
    SetJob(whole->job);
    // A cancellation may have come before there was a job to tell.
    if (context_->IsCancelled()) engine_->Cancel(*whole->job);
    engine_->Submit(std::move(whole->job), std::move(whole->payload),
                    absl::FromChrono(context_->deadline()),
                    [this](const absl::StatusOr<engine::Outcome>& outcome) { Reply(outcome); });
  }

  void OnWriteDone(bool ok) override {
    // An idle stream holds no tensors.
    SetJob(nullptr);
    call_ = {};
    reply_ = {};
    if (ok) {
      StartRead(&call_);
    } else {
      Finish(grpc::Status::CANCELLED);
    }
  }

  void OnCancel() override {
    std::unique_lock lock(job_mutex_);
    const std::shared_ptr<engine::Job> job = job_;
    lock.unlock();
    if (job != nullptr) engine_->Cancel(*job);
  }

  void OnDone() override { delete this; }

 private:
  void SetJob(std::shared_ptr<engine::Job> job) {
    const std::scoped_lock lock(job_mutex_);
    job_.swap(job);
  }

  void Reply(const absl::StatusOr<engine::Outcome>& outcome) {
    if (outcome.ok()) {
      Encode(*job_->operation, *outcome, ReplyData::kInline, *reply_.mutable_result());
    } else {
      reply_.clear_result();
      reply_.set_code(static_cast<uint32_t>(outcome.status().code()));
      reply_.set_message(outcome.status().message());
    }
    StartWrite(&reply_);
  }

  engine::Engine* engine_;
  grpc::CallbackServerContext* context_;
  // Orders the writes of job_ with OnCancel's read.
  std::mutex job_mutex_;
  std::shared_ptr<engine::Job> job_;
  v1::Call call_;
  v1::StepReply reply_;
};

}  // namespace

StepReactor* StartStepStream(engine::Engine& engine, grpc::CallbackServerContext& context) {
  return new StepStream(engine, context);
}

}  // namespace attnd::rpc
