#ifndef ATTND_SERVER_OPS_GATED_DELTA_OPERATION_H_
#define ATTND_SERVER_OPS_GATED_DELTA_OPERATION_H_

#include <memory>

#include "absl/status/statusor.h"
#include "server/base/limits.h"
#include "server/engine/operation.h"
#include "server/ops/gated_delta/request.h"
#include "server/store/store.h"

namespace attnd::ops {

// Validates a header. The inputs are q, k, v and any of g, beta, token_mask and initial_state; the
// outputs are out and, unless caches keep it, state. `store` is needed if the header names caches.
absl::StatusOr<engine::Operation> MakeGatedDelta(GatedDeltaHeader header, const Limits& limits,
                                                 store::CacheStore* store = nullptr);

}  // namespace attnd::ops

#endif  // ATTND_SERVER_OPS_GATED_DELTA_OPERATION_H_
