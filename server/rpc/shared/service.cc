#include "server/rpc/shared/service.h"

#include <vector>

#include "server/rpc/messages/operations.h"
#include "server/rpc/shared/shared_call.h"

namespace attnd::rpc {

std::unique_ptr<GuardedService> MakeSharedMemoryService(Guard& guard, const RegionTable& regions) {
  auto service = std::make_unique<GuardedService>(guard, "attnd.v1.SharedMemory");
  service->AddUnary<v1::SharedCall, v1::Result>(
      "Shared", [&regions](UnaryCall& call, const v1::SharedCall& request, v1::Result& result) {
        const auto region = regions.Find(request.region(), call.caller().token);
        if (!region.ok()) return call.Answer(region.status());
        std::vector<absl::Cord> inputs;
        call.Run(
            DecodeShared(request, *region, /*reserved_bytes=*/0, call.backend(), result, inputs),
            [&result](const engine::Operation& operation, const Outcome& outcome) {
              Encode(operation, outcome, ReplyData::kOmitted, result);
            });
      });
  return service;
}

}  // namespace attnd::rpc
