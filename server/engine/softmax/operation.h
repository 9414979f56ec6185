#ifndef ATTND_SERVER_ENGINE_SOFTMAX_OPERATION_H_
#define ATTND_SERVER_ENGINE_SOFTMAX_OPERATION_H_

#include <memory>

#include "absl/status/statusor.h"
#include "server/engine/limits.h"
#include "server/engine/operation.h"
#include "server/engine/softmax/problem.h"

namespace attnd::engine {

// Validates a header. The inputs are x and any mask; the output is out.
absl::StatusOr<std::unique_ptr<const Operation>> MakeSoftmax(SoftmaxHeader header,
                                                             const Limits& limits);

}  // namespace attnd::engine

#endif  // ATTND_SERVER_ENGINE_SOFTMAX_OPERATION_H_
