#ifndef ATTND_SERVER_RPC_ATTENTION_WIRE_H_
#define ATTND_SERVER_RPC_ATTENTION_WIRE_H_

#include "absl/status/statusor.h"
#include "attnd/v1/attention.pb.h"
#include "server/engine/limits.h"
#include "server/rpc/wire.h"

namespace attnd::rpc {

// Validates all of a request but its data, to which the result points.
absl::StatusOr<DecodedCall> Decode(const v1::AttentionRequest& request, const Limits& limits);

void Encode(const engine::Operation& operation, const engine::Outcome& outcome, ReplyData data,
            v1::AttentionReply& reply);

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_ATTENTION_WIRE_H_
