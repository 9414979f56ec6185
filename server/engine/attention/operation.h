#ifndef ATTND_SERVER_ENGINE_ATTENTION_OPERATION_H_
#define ATTND_SERVER_ENGINE_ATTENTION_OPERATION_H_

#include <memory>

#include "absl/status/statusor.h"
#include "server/engine/attention/problem.h"
#include "server/engine/cache/store.h"
#include "server/engine/limits.h"
#include "server/engine/operation.h"

namespace attnd::engine {

// Validates a header. The inputs are q, k, v and any masks; the outputs are out and maybe lse.
// `store` is needed if the header names caches.
absl::StatusOr<std::unique_ptr<const Operation>> MakeAttention(AttentionHeader header,
                                                               const Limits& limits,
                                                               CacheStore* store = nullptr);

}  // namespace attnd::engine

#endif  // ATTND_SERVER_ENGINE_ATTENTION_OPERATION_H_
