#ifndef ATTND_SERVER_ENGINE_GATED_DELTA_OPERATION_H_
#define ATTND_SERVER_ENGINE_GATED_DELTA_OPERATION_H_

#include <memory>

#include "absl/status/statusor.h"
#include "server/engine/gated_delta/problem.h"
#include "server/engine/limits.h"
#include "server/engine/operation.h"

namespace attnd::engine {

// Validates a header. The inputs are q, k, v and any of g, beta, token_mask and initial_state; the
// outputs are out and state.
absl::StatusOr<std::unique_ptr<const Operation>> MakeGatedDelta(GatedDeltaHeader header,
                                                                const Limits& limits);

}  // namespace attnd::engine

#endif  // ATTND_SERVER_ENGINE_GATED_DELTA_OPERATION_H_
