#include "server/rpc/native/step_stream.h"

#include "net/poller.h"
#include "net/run_next.h"
#include "server/rpc/messages/operations.h"

namespace attnd::rpc {
namespace {

// Reads a call only once the last reply is written, so a caller that never reads holds one reply
// at most. Each call counts as a request, and the stream does not.
class StepStream final : public GuardedCall {
 public:
  using GuardedCall::GuardedCall;

 private:
  void Begin() override { ReadFirst(Wait::kNextStep); }

  void OnRead(bool ok) override {
    if (!ok) {
      Finish(grpc::Status::OK);
      return;
    }
    context().BeginStep();
    if (const absl::Status parsed = Parse(call_); !parsed.ok()) return OnOutcome(parsed);
    AdmitAndSubmit(Decode(call_, backend(), *reply_.mutable_result(), caller().token));
  }

  void OnAdmitted() override {
    call_.Clear();
    // The stream, its socket and the step's caches are warm on the thread that has read it.
    job()->finish_with = net::BackToThisThread();
  }

  void OnOutcome(const absl::StatusOr<Outcome>& outcome) override {
    const absl::Status status = context().Conclude(outcome.status());
    if (outcome.ok()) {
      Encode(job()->operation, *outcome, ReplyData::kInline, *reply_.mutable_result());
    } else {
      // No budget counts a refused call, so it must not stay while the refusal goes unread.
      call_ = {};
      reply_.clear_result();
      reply_.set_code(static_cast<uint32_t>(status.code()));
      reply_.set_message(status.message());
    }
    // The write's callback only starts the next read, which is quicker than waking a thread for it.
    net::RunWithNext(1, [&] { Write(reply_); });
  }

  void OnWritten() override {
    // An idle stream holds no tensors.
    SetJob(nullptr);
    reply_ = {};
    Begin();
  }

  void OnPeerGone() override { Finish(grpc::Status::CANCELLED); }

  v1::Call call_;
  v1::StepReply reply_;
};

}  // namespace

GuardedCall* NewStepStream(const Arrival& arrival) { return new StepStream(arrival); }

}  // namespace attnd::rpc
