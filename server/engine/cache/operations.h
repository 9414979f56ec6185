// The calls on caches that compute nothing. cache.proto defines each field.
#ifndef ATTND_SERVER_ENGINE_CACHE_OPERATIONS_H_
#define ATTND_SERVER_ENGINE_CACHE_OPERATIONS_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "server/engine/cache/store.h"
#include "server/engine/limits.h"
#include "server/engine/operation.h"
#include "server/engine/request/token_tensor.h"

namespace attnd::engine {

struct WriteHeader {
  std::optional<TensorSpec> k;
  std::optional<TensorSpec> v;
  std::optional<TensorSpec> state;
  CacheNames caches;
  Layout layout = Layout::kPacked;
  std::vector<int32_t> lens;
  std::optional<int32_t> first_position;
};

struct ReadHeader {
  CacheNames caches;
  std::optional<int32_t> first;
  std::optional<int32_t> count;
};

// The inputs are k and v, or the state.
absl::StatusOr<std::unique_ptr<const Operation>> MakeWrite(const WriteHeader& header,
                                                           const Limits& limits, CacheStore& store);
// The outputs are k and v, or the state.
absl::StatusOr<std::unique_ptr<const Operation>> MakeRead(const ReadHeader& header,
                                                          CacheStore& store);
absl::StatusOr<std::unique_ptr<const Operation>> MakeTruncate(const CacheNames& caches,
                                                              std::vector<int32_t> lengths,
                                                              CacheStore& store);
// For a transaction whose reply was `kept`, whatever its operation was.
std::unique_ptr<const Operation> MakeRepeat(std::shared_ptr<Transaction> transaction);

}  // namespace attnd::engine

#endif  // ATTND_SERVER_ENGINE_CACHE_OPERATIONS_H_
