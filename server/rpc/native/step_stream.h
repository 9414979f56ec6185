#ifndef ATTND_SERVER_RPC_NATIVE_STEP_STREAM_H_
#define ATTND_SERVER_RPC_NATIVE_STEP_STREAM_H_

#include "server/rpc/guard/guarded_call.h"

namespace attnd::rpc {

// Serves one Steps RPC.
GuardedCall* NewStepStream(const Arrival& arrival);

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_NATIVE_STEP_STREAM_H_
