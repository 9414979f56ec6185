// Recomputes `out` and `state` with the float64 reference, from the request's own bytes. A token
// depends on all before it, so a sample is of heads and columns, each over its whole sequence.
#ifndef ATTND_SERVER_ENGINE_GATED_DELTA_VERIFICATION_H_
#define ATTND_SERVER_ENGINE_GATED_DELTA_VERIFICATION_H_

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "server/engine/gated_delta/problem.h"
#include "server/engine/request/verification.h"

namespace attnd::engine {

double GatedDeltaVerificationSeconds(const ValidGatedDelta& problem);
int64_t GatedDeltaVerificationBytes(const ValidGatedDelta& problem);

// Asks `still_wanted` before each range of columns, and gives up with its error.
absl::StatusOr<Verification> VerifyGatedDelta(const ValidGatedDelta& problem,
                                              const absl::Cord& payload, const absl::Cord& reply,
                                              absl::FunctionRef<absl::Status()> still_wanted);

}  // namespace attnd::engine

#endif  // ATTND_SERVER_ENGINE_GATED_DELTA_VERIFICATION_H_
