// Recomputes `out` and `lse` with the float64 reference. It reads the request's and the reply's own
// bytes and nothing of the batch's plan, so it catches faults in packing as well as in kernels.
#ifndef ATTND_SERVER_OPS_ATTENTION_VERIFICATION_H_
#define ATTND_SERVER_OPS_ATTENTION_VERIFICATION_H_

#include "server/engine/operation.h"
#include "server/ops/attention/request.h"

namespace attnd::ops {

// `problem` must outlive it.
engine::Verifier AttentionVerifier(const ValidAttention& problem);

}  // namespace attnd::ops

#endif  // ATTND_SERVER_OPS_ATTENTION_VERIFICATION_H_
