// The calls on caches that compute nothing. cache.proto defines each field.
#ifndef ATTND_SERVER_OPS_CACHE_OPERATIONS_H_
#define ATTND_SERVER_OPS_CACHE_OPERATIONS_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "server/base/limits.h"
#include "server/engine/operation.h"
#include "server/ops/common/token_tensor.h"
#include "server/store/store.h"

namespace attnd::ops {

struct WriteHeader {
  std::optional<TensorSpec> k;
  std::optional<TensorSpec> v;
  std::optional<TensorSpec> state;
  store::CacheNames caches;
  Layout layout = Layout::kPacked;
  std::vector<int32_t> lens;
  std::optional<int32_t> first_position;
};

struct ReadHeader {
  store::CacheNames caches;
  std::optional<int32_t> first;
  std::optional<int32_t> count;
};

// The inputs are k and v, or the state.
absl::StatusOr<engine::Operation> MakeWrite(const WriteHeader& header, const Limits& limits,
                                            store::CacheStore& store);
// The outputs are k and v, or the state.
absl::StatusOr<engine::Operation> MakeRead(const ReadHeader& header, store::CacheStore& store);
absl::StatusOr<engine::Operation> MakeTruncate(const store::CacheNames& caches,
                                               std::vector<int32_t> lengths,
                                               store::CacheStore& store);

}  // namespace attnd::ops

#endif  // ATTND_SERVER_OPS_CACHE_OPERATIONS_H_
