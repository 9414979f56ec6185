#ifndef ATTND_SERVER_OPS_SOFTMAX_OPERATION_H_
#define ATTND_SERVER_OPS_SOFTMAX_OPERATION_H_

#include <memory>

#include "absl/status/statusor.h"
#include "server/base/limits.h"
#include "server/engine/operation.h"
#include "server/ops/softmax/request.h"

namespace attnd::ops {

// Validates a header. The inputs are x and any mask; the output is out.
absl::StatusOr<engine::Operation> MakeSoftmax(SoftmaxHeader header, const Limits& limits);

}  // namespace attnd::ops

#endif  // ATTND_SERVER_OPS_SOFTMAX_OPERATION_H_
