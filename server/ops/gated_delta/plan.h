#ifndef ATTND_SERVER_OPS_GATED_DELTA_PLAN_H_
#define ATTND_SERVER_OPS_GATED_DELTA_PLAN_H_

#include <span>

#include "server/device/device.h"
#include "server/engine/plan_builder.h"
#include "server/ops/gated_delta/request.h"

namespace attnd::ops {

// Lays out requests of one shape and kernel, with their valid rows end to end:
//   outputs:  out; the final states that are in no cache; what verification needs from caches
//   inputs:   q; k; v; each request's token mask, initial states, g and beta; the copies from
//   caches
// The requests must outlive the plan.
absl::Status PlanGatedDelta(std::span<const ValidGatedDelta* const> jobs, const Device& device,
                            engine::PlanBuilder& builder);

}  // namespace attnd::ops

#endif  // ATTND_SERVER_OPS_GATED_DELTA_PLAN_H_
