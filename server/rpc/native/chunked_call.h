#ifndef ATTND_SERVER_RPC_NATIVE_CHUNKED_CALL_H_
#define ATTND_SERVER_RPC_NATIVE_CHUNKED_CALL_H_

#include "server/rpc/guard/guarded_call.h"

namespace attnd::rpc {

// Serves one Chunked call of any operation.
GuardedCall* NewChunkedCall(const Arrival& arrival);

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_NATIVE_CHUNKED_CALL_H_
