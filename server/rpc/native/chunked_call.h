#ifndef ATTND_SERVER_RPC_NATIVE_CHUNKED_CALL_H_
#define ATTND_SERVER_RPC_NATIVE_CHUNKED_CALL_H_

#include "server/rpc/guard/guarded_service.h"

namespace attnd::rpc {

// Chunked and Split.
void AddChunkedCalls(GuardedService& service);

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_NATIVE_CHUNKED_CALL_H_
