#ifndef ATTND_SERVER_OPS_ATTENTION_PLAN_H_
#define ATTND_SERVER_OPS_ATTENTION_PLAN_H_

#include <span>

#include "server/device/device.h"
#include "server/engine/plan_builder.h"
#include "server/ops/attention/request.h"

namespace attnd::ops {

// Lays out requests of one shape and kernel, with their valid rows end to end:
//   outputs:  out; lse if any request asks for it; what verification needs from caches
//   inputs:   q; k; v; each request's slopes, sinks, masks and page tables; the copies that append
//             k and v to caches
// The requests must outlive the plan.
absl::Status PlanAttention(std::span<const ValidAttention* const> jobs, const Device& device,
                           engine::PlanBuilder& builder);

}  // namespace attnd::ops

#endif  // ATTND_SERVER_OPS_ATTENTION_PLAN_H_
