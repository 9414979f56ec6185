#ifndef ATTND_SERVER_RPC_GUARD_WHOLE_CALL_H_
#define ATTND_SERVER_RPC_GUARD_WHOLE_CALL_H_

#include <memory>

#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "server/engine/engine.h"
#include "server/rpc/messages/wire.h"

namespace attnd::rpc {

// A call whose request and reply are one message each.
struct WholeCall {
  std::shared_ptr<engine::Job> job;
  absl::Cord payload;
};

absl::StatusOr<WholeCall> AdmitWhole(engine::Engine& engine, absl::StatusOr<DecodedCall> call,
                                     std::shared_ptr<engine::ConnectionQuota> quota = nullptr);

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_GUARD_WHOLE_CALL_H_
