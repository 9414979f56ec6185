#ifndef ATTND_SERVER_RPC_SHARED_SHARED_CALL_H_
#define ATTND_SERVER_RPC_SHARED_SHARED_CALL_H_

#include <cstddef>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "attnd/v1/shared_memory.pb.h"
#include "server/ops/backend.h"
#include "server/rpc/messages/wire.h"
#include "server/rpc/shared/region_table.h"

namespace attnd::rpc {

// As Decode, for a call of the region's owner whose tensors lie there. The result points to
// `inputs`. The reply may not be put in the region's first `reserved_bytes`.
absl::StatusOr<DecodedCall> DecodeShared(const v1::SharedCall& request,
                                         const std::shared_ptr<const RegionTable::Region>& region,
                                         size_t reserved_bytes, ops::Backend& backend,
                                         v1::Result& result, std::vector<absl::Cord>& inputs);

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_SHARED_SHARED_CALL_H_
