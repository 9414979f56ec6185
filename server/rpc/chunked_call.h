#ifndef ATTND_SERVER_RPC_CHUNKED_CALL_H_
#define ATTND_SERVER_RPC_CHUNKED_CALL_H_

#include "attnd/v1/attnd.pb.h"
#include "grpcpp/server_context.h"
#include "grpcpp/support/server_callback.h"
#include "server/engine/engine.h"

namespace attnd::rpc {

using ChunkedReactor = grpc::ServerBidiReactor<v1::ChunkedRequest, v1::ChunkedReply>;

// Serves one Chunked call of any operation. The reactor deletes itself.
ChunkedReactor* StartChunkedCall(engine::Engine& engine, grpc::CallbackServerContext& context);

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_CHUNKED_CALL_H_
