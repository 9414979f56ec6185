// Recomputes lines of `out` with the float64 reference, from the request's own bytes.
#ifndef ATTND_SERVER_OPS_SOFTMAX_VERIFICATION_H_
#define ATTND_SERVER_OPS_SOFTMAX_VERIFICATION_H_

#include "server/engine/operation.h"
#include "server/ops/softmax/request.h"

namespace attnd::ops {

// `softmax` must outlive it.
engine::Verifier SoftmaxVerifier(const ValidSoftmax& softmax);

}  // namespace attnd::ops

#endif  // ATTND_SERVER_OPS_SOFTMAX_VERIFICATION_H_
