#ifndef ATTND_SERVER_RPC_SHARED_SERVICE_H_
#define ATTND_SERVER_RPC_SHARED_SERVICE_H_

#include <memory>

#include "server/rpc/guard/guarded_service.h"
#include "server/rpc/shared/region_table.h"

namespace attnd::rpc {

// attnd.v1.SharedMemory
std::unique_ptr<GuardedService> MakeSharedMemoryService(Guard& guard, const RegionTable& regions);

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_SHARED_SERVICE_H_
