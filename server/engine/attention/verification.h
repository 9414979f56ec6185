// Recomputes `out` and `lse` with the float64 reference. It reads the request's and the reply's own
// bytes and nothing of the batch's plan, so it catches faults in packing as well as in kernels.
#ifndef ATTND_SERVER_ENGINE_ATTENTION_VERIFICATION_H_
#define ATTND_SERVER_ENGINE_ATTENTION_VERIFICATION_H_

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "server/engine/attention/problem.h"
#include "server/engine/request/verification.h"

namespace attnd::engine {

double AttentionVerificationSeconds(const ValidAttention& problem);
int64_t AttentionVerificationBytes(const ValidAttention& problem);

// Asks `still_wanted` before each row, and gives up with its error.
absl::StatusOr<Verification> VerifyAttention(const ValidAttention& problem,
                                             const absl::Cord& payload, const absl::Cord& reply,
                                             absl::FunctionRef<absl::Status()> still_wanted);

}  // namespace attnd::engine

#endif  // ATTND_SERVER_ENGINE_ATTENTION_VERIFICATION_H_
