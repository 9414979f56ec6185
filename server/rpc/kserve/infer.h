// Translates KServe's inference messages to and from attnd's own. An input or a parameter is the
// field of the operation's request that has its name.
#ifndef ATTND_SERVER_RPC_KSERVE_INFER_H_
#define ATTND_SERVER_RPC_KSERVE_INFER_H_

#include "absl/status/statusor.h"
#include "attnd/v1/attnd.pb.h"
#include "grpcpp/support/byte_buffer.h"
#include "kserve/inference.pb.h"
#include "server/engine/operation.h"

namespace attnd::rpc {

// Refuses an unparsed request of so many entries that parsing would take many times its size.
absl::Status CheckEntryCount(grpc::ByteBuffer& request);

// Takes the request's raw contents.
absl::StatusOr<v1::Call> ToCall(inference::ModelInferRequest& request);

// For a request that ToCall has accepted.
void AddOutputs(const inference::ModelInferRequest& request, const engine::Operation& operation,
                const Outcome& outcome, inference::ModelInferResponse& response);

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_KSERVE_INFER_H_
