// The operations that the server has, for transports that carry any of them.
#ifndef ATTND_SERVER_RPC_OPERATIONS_H_
#define ATTND_SERVER_RPC_OPERATIONS_H_

#include "attnd/v1/attnd.pb.h"
#include "server/rpc/attention_wire.h"
#include "server/rpc/wire.h"

namespace attnd::rpc {

// Also makes `result` the operation's, so that Encode knows which to write.
inline absl::StatusOr<DecodedCall> Decode(const v1::Call& call, const Limits& limits,
                                          v1::Result& result) {
  switch (call.operation_case()) {
    case v1::Call::kAttention:
      result.mutable_attention();
      return Decode(call.attention(), limits);
    case v1::Call::OPERATION_NOT_SET:
      break;
  }
  return engine::Invalid("the header names no operation that this server has");
}

inline void Encode(const engine::Operation& operation, const engine::Outcome& outcome,
                   ReplyData data, v1::Result& result) {
  switch (result.operation_case()) {
    case v1::Result::kAttention:
      Encode(operation, outcome, data, *result.mutable_attention());
      break;
    case v1::Result::OPERATION_NOT_SET:
      break;
  }
}

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_OPERATIONS_H_
