#include "server/ops/attention/operation.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <utility>

#include "absl/status/status_macros.h"
#include "server/ops/attention/plan.h"
#include "server/ops/common/work.h"

namespace attnd::ops {
namespace {

void FillAttentionPadding(const ValidAttention& request, std::span<std::byte> reply) {
  int64_t padding = int64_t{request.q.batches} * request.q.tokens;
  request.ForEachSequence(
      [&](const RequestSequence& sequence) { padding -= sequence.queries.count; });
  if (padding == 0) return;
  std::ranges::fill(reply.first(request.out.bytes()), std::byte{0});
  constexpr float kEmptyRow = -INFINITY;
  for (size_t at = request.lse.start; at < reply.size(); at += sizeof(kEmptyRow)) {
    std::memcpy(&reply[at], &kEmptyRow, sizeof(kEmptyRow));
  }
}

}  // namespace

absl::StatusOr<engine::Operation> MakeAttention(AttentionHeader header, const Limits& limits,
                                                store::CacheStore* store) {
  std::shared_ptr<store::Transaction> caches;
  if (header.caches) {
    const auto access = header.k || header.v ? store::Access::kChange : store::Access::kRead;
    ABSL_ASSIGN_OR_RETURN(caches, store::Transaction::Begin(*store, *header.caches, access));
    if (caches->answered() != nullptr) return KeptReply(std::move(caches));
  }
  ABSL_ASSIGN_OR_RETURN(ValidAttention valid,
                        ValidateAttention(std::move(header), limits, std::move(caches)));
  const AttentionOptions& options = valid.options;
  const AttentionShape& shape = valid.shape;
  engine::Operation operation = {
      .header_bytes =
          ListBytes(options.q_lens, options.kv_lens, options.q_offsets, options.alibi_slopes,
                    options.sinks, valid.masks, valid.mask_indices),
      .batch_key = {
          "attention",
          {static_cast<int32_t>(shape.dtype), shape.q_heads, shape.kv_heads, shape.key_size,
           shape.value_size, static_cast<int32_t>(shape.format.key_dtype),
           static_cast<int32_t>(shape.format.value_dtype), shape.format.values_alias_keys}}};
  ValidAttention* request =
      RequestWork<ValidAttention>::AddTo(operation, std::move(valid), PlanAttention);
  operation.check_payload = [request](const absl::Cord& payload) {
    FindLeftPadding(*request, payload);
    return CheckFreedKeysAreHidden(*request, payload);
  };
  operation.fill_padding = std::bind_front(FillAttentionPadding, std::cref(*request));
  if (request->options.verify) operation.verifier = AttentionVerifier(*request);
  return operation;
}

}  // namespace attnd::ops
