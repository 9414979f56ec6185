#ifndef ATTND_SERVER_RPC_NATIVE_SERVICE_H_
#define ATTND_SERVER_RPC_NATIVE_SERVICE_H_

#include <memory>
#include <string>

#include "server/rpc/guard/guarded_service.h"
#include "server/rpc/native/context_calls.h"

namespace attnd::rpc {

// attnd.v1.Attnd. `advertised` is the address that its caches are given. Info states `quota`.
std::unique_ptr<GuardedService> MakeAttndService(Guard& guard, const std::string& advertised,
                                                 ContextCalls& contexts,
                                                 const contexts::Quota& quota);

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_NATIVE_SERVICE_H_
