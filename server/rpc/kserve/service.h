#ifndef ATTND_SERVER_RPC_KSERVE_SERVICE_H_
#define ATTND_SERVER_RPC_KSERVE_SERVICE_H_

#include <memory>

#include "server/rpc/guard/guarded_service.h"

namespace attnd::rpc {

// inference.GRPCInferenceService
std::unique_ptr<GuardedService> MakeKserveService(Guard& guard);

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_KSERVE_SERVICE_H_
