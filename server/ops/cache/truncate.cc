#include <utility>

#include "absl/status/status_macros.h"
#include "server/base/errors.h"
#include "server/ops/cache/operations.h"
#include "server/ops/common/work.h"

namespace attnd::ops {

absl::StatusOr<engine::Operation> MakeTruncate(const store::CacheNames& caches,
                                               std::vector<int32_t> lengths,
                                               store::CacheStore& store) {
  for (size_t i = 0; i < lengths.size(); ++i) {
    if (lengths[i] >= 0) continue;
    return Invalid("lengths[", i, "] is ", lengths[i], ", but cannot be negative");
  }
  ABSL_ASSIGN_OR_RETURN(auto transaction,
                        store::Transaction::Begin(store, caches, store::Access::kChange));
  if (transaction->answered() != nullptr) return KeptReply(std::move(transaction));
  ABSL_RETURN_IF_ERROR(transaction->Truncate(std::move(lengths)));
  const int64_t bytes = ListBytes(transaction->uses());
  return engine::Operation{.header_bytes = bytes, .side_effect = std::move(transaction)};
}

}  // namespace attnd::ops
