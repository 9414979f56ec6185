#include "server/rpc/guard/whole_call.h"

#include <utility>

#include "absl/status/status_macros.h"
#include "server/ops/common/tensor.h"
#include "server/rpc/net/grpc_support.h"

namespace attnd::rpc {

absl::StatusOr<WholeCall> AdmitWhole(engine::Engine& engine, absl::StatusOr<DecodedCall> call,
                                     std::shared_ptr<engine::ConnectionQuota> quota) {
  // More than a reply's shapes and reports can take.
  constexpr int64_t kReplyHeaderBytes = 512;
  ABSL_RETURN_IF_ERROR(call.status());
  // A refused operation must let go of its caches before the caller hears of it.
  engine::Operation operation = std::move(call->operation);
  WholeCall whole;
  for (size_t i = 0; i < call->data.size(); ++i) {
    ABSL_RETURN_IF_ERROR(
        ops::CheckByteCount(operation.inputs[i], static_cast<int64_t>(call->data[i]->size())));
    whole.payload.Append(*call->data[i]);
  }
  // Chunked would not help a reply that is past the server's own limit, which Admit names.
  const int64_t reply_bytes = TotalBytes(operation.outputs);
  if (call->shared.memory.empty() && reply_bytes > kMessageBytes - kReplyHeaderBytes &&
      reply_bytes <= engine.limits().reply_bytes) {
    return Invalid("the reply's tensors would have ", reply_bytes,
                   " bytes, too many for one message of ", kMessageBytes, "; use the Chunked call");
  }
  ABSL_ASSIGN_OR_RETURN(whole.job, engine.Admit(std::move(operation), std::move(quota)));
  whole.job->shared = std::move(call->shared);
  return whole;
}

}  // namespace attnd::rpc
