#ifndef ATTND_SERVER_OPS_ATTENTION_OPERATION_H_
#define ATTND_SERVER_OPS_ATTENTION_OPERATION_H_

#include <memory>

#include "absl/status/statusor.h"
#include "server/base/limits.h"
#include "server/engine/operation.h"
#include "server/ops/attention/request.h"
#include "server/store/store.h"

namespace attnd::ops {

// Validates a header. The inputs are q, k, v and any masks; the outputs are out and maybe lse.
// `store` is needed if the header names caches.
absl::StatusOr<engine::Operation> MakeAttention(AttentionHeader header, const Limits& limits,
                                                store::CacheStore* store = nullptr);

}  // namespace attnd::ops

#endif  // ATTND_SERVER_OPS_ATTENTION_OPERATION_H_
