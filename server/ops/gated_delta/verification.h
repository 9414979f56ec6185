// Recomputes `out` and `state` with the float64 reference, from the request's own bytes. A token
// depends on all before it, so a sample is of heads and columns, each over its whole sequence.
#ifndef ATTND_SERVER_OPS_GATED_DELTA_VERIFICATION_H_
#define ATTND_SERVER_OPS_GATED_DELTA_VERIFICATION_H_

#include "server/engine/operation.h"
#include "server/ops/gated_delta/request.h"

namespace attnd::ops {

// `problem` must outlive it.
engine::Verifier GatedDeltaVerifier(const ValidGatedDelta& problem);

}  // namespace attnd::ops

#endif  // ATTND_SERVER_OPS_GATED_DELTA_VERIFICATION_H_
