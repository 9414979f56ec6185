#include "server/rpc/chunked_call.h"

#include <algorithm>
#include <memory>
#include <mutex>
#include <string>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_join.h"
#include "server/rpc/grpc_support.h"
#include "server/rpc/operations.h"

namespace attnd::rpc {
namespace {

using engine::Invalid;

constexpr size_t kChunkBytes = size_t{2} << 20;

// Reads the header and then the payload, runs the job, and writes the reply, one step at a time.
// Only OnCancel can run beside another step.
class ChunkedCall final : public ChunkedReactor {
 public:
  ChunkedCall(engine::Engine& engine, grpc::CallbackServerContext& context)
      : engine_(&engine), context_(&context) {
    StartRead(&incoming_);
  }

  void OnReadDone(bool ok) override {
    const absl::Status status = ok ? Accept(std::exchange(incoming_, {})) : CheckComplete();
    if (!status.ok()) {
      // The job must let go of its caches before the caller hears of it.
      SetJob(nullptr);
      Finish(ToGrpc(status));
    } else if (ok) {
      StartRead(&incoming_);
    } else {
      engine_->Submit(job_, std::move(payload_), absl::FromChrono(context_->deadline()),
                      [this](const absl::StatusOr<engine::Outcome>& outcome) { Reply(outcome); });
    }
  }

  void OnWriteDone(bool ok) override {
    if (!ok || unsent_.empty()) {
      Finish(ok ? grpc::Status::OK : grpc::Status::CANCELLED);
      return;
    }
    const size_t bytes = std::min(kChunkBytes, unsent_.size());
    outgoing_.set_chunk(unsent_.Subcord(0, bytes));
    unsent_.RemovePrefix(bytes);
    StartWrite(&outgoing_);
  }

  void OnCancel() override {
    std::unique_lock lock(job_mutex_);
    const std::shared_ptr<engine::Job> job = job_;
    lock.unlock();
    if (job != nullptr) engine_->Cancel(*job);
  }

  void OnDone() override { delete this; }

 private:
  absl::Status Accept(const v1::ChunkedRequest& message) {
    if (job_ == nullptr) {
      if (!message.has_header()) return Invalid("the first message must be the header");
      return Admit(message.header());
    }
    if (!message.has_chunk()) return Invalid("every message after the header must be a chunk");
    payload_.Append(message.chunk());
    if (received() > expected()) return WrongLength("has at least ");
    return absl::OkStatus();
  }

  absl::Status Admit(const v1::Call& header) {
    ABSL_ASSIGN_OR_RETURN(DecodedCall call, Decode(header, *engine_, *outgoing_.mutable_header()));
    for (size_t i = 0; i < call.data.size(); ++i) {
      if (call.data[i]->empty()) continue;
      return Invalid(call.operation->inputs()[i].name,
                     " has data in the header, but a chunked call sends all data in chunks");
    }
    ABSL_ASSIGN_OR_RETURN(auto job, engine_->Admit(std::move(call.operation)));
    SetJob(std::move(job));
    return absl::OkStatus();
  }

  void SetJob(std::shared_ptr<engine::Job> job) {
    const std::scoped_lock lock(job_mutex_);
    job_.swap(job);
  }

  absl::Status CheckComplete() const {
    // A cancellation also ends the reads, and may have come before there was a job to tell.
    if (context_->IsCancelled()) return absl::CancelledError();
    if (job_ == nullptr) return Invalid("the call ended before its header");
    return received() == expected() ? absl::OkStatus() : WrongLength("ended after ");
  }

  absl::Status WrongLength(std::string_view how) const {
    const std::string parts = absl::StrJoin(job_->operation->inputs(), ", ",
                                            [](std::string* text, const engine::PayloadPart& part) {
                                              absl::StrAppend(text, part.name, " ", part.bytes);
                                            });
    return Invalid("the payload ", how, received(),
                   " bytes, but the header's shapes and dtypes need ", expected(), " (", parts,
                   ")");
  }

  void Reply(const absl::StatusOr<engine::Outcome>& outcome) {
    if (!outcome.ok()) {
      Finish(ToGrpc(outcome.status()));
      return;
    }
    Encode(*job_->operation, *outcome, ReplyData::kOmitted, *outgoing_.mutable_header());
    unsent_ = outcome->payload;
    StartWrite(&outgoing_);
  }

  int64_t received() const { return static_cast<int64_t>(payload_.size()); }
  int64_t expected() const { return engine::TotalBytes(job_->operation->inputs()); }

  engine::Engine* engine_;
  grpc::CallbackServerContext* context_;
  // Orders the writes of job_ with OnCancel's read.
  std::mutex job_mutex_;
  std::shared_ptr<engine::Job> job_;
  v1::ChunkedRequest incoming_;
  absl::Cord payload_;
  v1::ChunkedReply outgoing_;
  absl::Cord unsent_;
};

}  // namespace

ChunkedReactor* StartChunkedCall(engine::Engine& engine, grpc::CallbackServerContext& context) {
  return new ChunkedCall(engine, context);
}

}  // namespace attnd::rpc
