// Recomputes lines of `out` with the float64 reference, from the request's own bytes.
#ifndef ATTND_SERVER_ENGINE_SOFTMAX_VERIFICATION_H_
#define ATTND_SERVER_ENGINE_SOFTMAX_VERIFICATION_H_

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "server/engine/request/verification.h"
#include "server/engine/softmax/problem.h"

namespace attnd::engine {

double SoftmaxVerificationSeconds(const ValidSoftmax& softmax);
int64_t SoftmaxVerificationBytes(const ValidSoftmax& softmax);

// Asks `still_wanted` before each line, and gives up with its error.
absl::StatusOr<Verification> VerifySoftmax(const ValidSoftmax& softmax, const absl::Cord& payload,
                                           const absl::Cord& reply,
                                           absl::FunctionRef<absl::Status()> still_wanted);

}  // namespace attnd::engine

#endif  // ATTND_SERVER_ENGINE_SOFTMAX_VERIFICATION_H_
