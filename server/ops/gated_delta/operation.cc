#include "server/ops/gated_delta/operation.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "absl/status/status_macros.h"
#include "server/ops/common/work.h"
#include "server/ops/gated_delta/plan.h"

namespace attnd::ops {
namespace {

void FillGatedDeltaPadding(const ValidGatedDelta& request, std::span<std::byte> reply) {
  const TokenTensor& out = request.out;
  int64_t padding = int64_t{out.batches} * out.tokens;
  request.ForEachSequence(
      [&](int32_t /*index*/, const TokenRange& tokens) { padding -= tokens.count; });
  if (padding > 0) std::ranges::fill(reply.first(out.bytes()), std::byte{0});
}

}  // namespace

absl::StatusOr<engine::Operation> MakeGatedDelta(GatedDeltaHeader header, const Limits& limits,
                                                 store::CacheStore* store) {
  std::shared_ptr<store::Transaction> caches;
  if (header.caches) {
    ABSL_ASSIGN_OR_RETURN(
        caches, store::Transaction::Begin(*store, *header.caches, store::Access::kChange));
    if (caches->answered() != nullptr) return KeptReply(std::move(caches));
  }
  ABSL_ASSIGN_OR_RETURN(ValidGatedDelta valid,
                        ValidateGatedDelta(std::move(header), limits, std::move(caches)));
  const GatedDeltaShape& shape = valid.shape;
  engine::Operation operation = {
      .header_bytes = ListBytes(valid.options.lens),
      .batch_key = {"gated delta",
                    {static_cast<int32_t>(shape.dtype), shape.q_heads, shape.k_heads, shape.v_heads,
                     shape.key_size, shape.value_size, shape.gate_per_channel ? 1 : 0}}};
  const auto* request =
      RequestWork<ValidGatedDelta>::AddTo(operation, std::move(valid), PlanGatedDelta);
  operation.check_payload = std::bind_front(CheckDecay, std::cref(*request));
  operation.fill_padding = std::bind_front(FillGatedDeltaPadding, std::cref(*request));
  if (request->options.verify) operation.verifier = GatedDeltaVerifier(*request);
  return operation;
}

}  // namespace attnd::ops
