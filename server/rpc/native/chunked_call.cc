#include "server/rpc/native/chunked_call.h"

#include <algorithm>
#include <string>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_join.h"
#include "server/rpc/messages/operations.h"

namespace attnd::rpc {
namespace {

constexpr size_t kChunkBytes = size_t{2} << 20;
// An upload has moved when this much more has come. A trickle could else hold its budget for ever.
constexpr int64_t kStrideBytes = int64_t{1} << 20;

// Reads the header and then the payload, runs the job, and writes the reply.
class ChunkedCall final : public GuardedCall {
 public:
  using GuardedCall::GuardedCall;

 private:
  void Begin() override { ReadFirst(Wait::kSmallRequest); }

  void OnRead(bool ok) override {
    absl::Status status = ok ? Accept() : CheckComplete();
    if (!ok || !status.ok())
      status.Update(context().connection().EndUpload(context(), status.ok()));
    if (!status.ok()) {
      payload_.Clear();
      End(status);
    } else if (ok) {
      Read();
    } else {
      Submit(std::move(payload_));
    }
  }

  absl::Status Accept() {
    v1::ChunkedRequest message;
    ABSL_RETURN_IF_ERROR(Parse(message));
    if (job() == nullptr) {
      if (!message.has_header()) return Invalid("the first message must be the header");
      context().Await(Wait::kPayload);
      return Admit(message.header());
    }
    if (!message.has_chunk()) return Invalid("every message after the header must be a chunk");
    const int64_t strides = received() / kStrideBytes;
    payload_.Append(message.chunk());
    if (received() > expected()) return WrongLength("has at least ");
    if (received() / kStrideBytes > strides) context().Await(Wait::kPayload);
    return context().connection().CountChunk(context(),
                                             static_cast<int64_t>(message.chunk().size()));
  }

  absl::Status Admit(const v1::Call& header) {
    ABSL_ASSIGN_OR_RETURN(DecodedCall call,
                          Decode(header, backend(), *outgoing_.mutable_header(), caller().token));
    for (size_t i = 0; i < call.data.size(); ++i) {
      if (call.data[i]->empty()) continue;
      return Invalid(call.operation.inputs[i].name,
                     " has data in the header, but a chunked call sends all data in chunks");
    }
    ABSL_ASSIGN_OR_RETURN(const auto job,
                          engine().Admit(std::move(call.operation), context().quota()));
    SetJob(job);
    context().connection().BeginUpload(context(), *job->ticket, expected());
    return absl::OkStatus();
  }

  absl::Status CheckComplete() {
    // A cancellation also ends the reads.
    if (context().grpc_context().IsCancelled()) return absl::CancelledError();
    if (job() == nullptr) return Invalid("the call ended before its header");
    return received() == expected() ? absl::OkStatus() : WrongLength("ended after ");
  }

  absl::Status WrongLength(std::string_view how) const {
    const std::string parts = absl::StrJoin(job()->operation.inputs, ", ",
                                            [](std::string* text, const PayloadPart& part) {
                                              absl::StrAppend(text, part.name, " ", part.bytes);
                                            });
    return Invalid("the payload ", how, received(),
                   " bytes, but the header's shapes and dtypes need ", expected(), " (", parts,
                   ")");
  }

  void OnOutcome(const absl::StatusOr<Outcome>& outcome) override {
    if (!outcome.ok()) {
      End(outcome.status());
      return;
    }
    Encode(job()->operation, *outcome, ReplyData::kOmitted, *outgoing_.mutable_header());
    unsent_ = outcome->payload;
    Write(outgoing_);
  }

  void OnWritten() override {
    if (unsent_.empty()) {
      outgoing_.Clear();
      End(absl::OkStatus());
      return;
    }
    const size_t bytes = std::min(kChunkBytes, unsent_.size());
    outgoing_.set_chunk(unsent_.Subcord(0, bytes));
    unsent_.RemovePrefix(bytes);
    Write(outgoing_);
  }

  int64_t received() const { return static_cast<int64_t>(payload_.size()); }
  int64_t expected() const { return TotalBytes(job()->operation.inputs); }

  absl::Cord payload_;
  v1::ChunkedReply outgoing_;
  absl::Cord unsent_;
};

}  // namespace

GuardedCall* NewChunkedCall(const Arrival& arrival) { return new ChunkedCall(arrival); }

}  // namespace attnd::rpc
