// Converts each operation's messages to and from the engine's types.
#ifndef ATTND_SERVER_RPC_MESSAGES_OPERATIONS_H_
#define ATTND_SERVER_RPC_MESSAGES_OPERATIONS_H_

#include "absl/status/statusor.h"
#include "attnd/v1/attnd.pb.h"
#include "server/ops/backend.h"
#include "server/rpc/messages/cache_messages.h"
#include "server/rpc/messages/wire.h"

namespace attnd::rpc {

// Each validates all of a request but its data, to which the result points. `token` is the
// caller's, for its caches.
absl::StatusOr<DecodedCall> Decode(const v1::AttentionRequest& request, ops::Backend& backend,
                                   uint64_t token);
absl::StatusOr<DecodedCall> Decode(const v1::SoftmaxRequest& request, ops::Backend& backend,
                                   uint64_t token);
absl::StatusOr<DecodedCall> Decode(const v1::GatedDeltaRequest& request, ops::Backend& backend,
                                   uint64_t token);
// Also makes `result` the operation's, so that Encode knows which to write.
absl::StatusOr<DecodedCall> Decode(const v1::Call& call, ops::Backend& backend, v1::Result& result,
                                   uint64_t token = 0);

// Writes any operation's reply, in which each output is the field of its name.
void Encode(const engine::Operation& operation, const Outcome& outcome, ReplyData data,
            google::protobuf::Message& reply);
void Encode(const engine::Operation& operation, const Outcome& outcome, ReplyData data,
            v1::Result& result);

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_MESSAGES_OPERATIONS_H_
