#include "server/rpc/guard/unary_call.h"

#include <utility>

#include "server/rpc/guard/whole_call.h"

namespace attnd::rpc {

void UnaryCall::Begin() {
  context().Await(Wait::kRequest);
  Read();
}

void UnaryCall::OnRead(bool ok) {
  context().Await(Wait::kNothing);
  if (!ok) {
    End(NoRequest());
  } else if (const absl::Status parsed = Parse(request()); !parsed.ok()) {
    End(parsed);
  } else {
    Handle();
  }
}

void UnaryCall::Answer(const absl::Status& status) {
  if (status.ok()) {
    EndWith(reply());
  } else {
    End(status);
  }
}

void UnaryCall::Run(absl::StatusOr<DecodedCall> decoded, Encoder encode) {
  absl::StatusOr<WholeCall> whole = AdmitWhole(engine(), std::move(decoded), context().quota());
  if (!whole.ok()) {
    End(whole.status());
    return;
  }
  encode_ = std::move(encode);
  SetJob(std::move(whole->job));
  Submit(std::move(whole->payload));
}

void UnaryCall::OnOutcome(const absl::StatusOr<Outcome>& outcome) {
  if (outcome.ok()) encode_(job()->operation, *outcome);
  Answer(outcome.status());
}

}  // namespace attnd::rpc
