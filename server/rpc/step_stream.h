#ifndef ATTND_SERVER_RPC_STEP_STREAM_H_
#define ATTND_SERVER_RPC_STEP_STREAM_H_

#include "attnd/v1/attnd.pb.h"
#include "grpcpp/server_context.h"
#include "grpcpp/support/server_callback.h"
#include "server/engine/engine.h"

namespace attnd::rpc {

using StepReactor = grpc::ServerBidiReactor<v1::Call, v1::StepReply>;

// Serves one Steps RPC. The reactor deletes itself.
StepReactor* StartStepStream(engine::Engine& engine, grpc::CallbackServerContext& context);

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_STEP_STREAM_H_
