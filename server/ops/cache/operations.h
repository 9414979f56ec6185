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

struct CodedHeads {
  DType dtype = DType::kFloat32;
  int32_t size = 0;
};

struct WriteHeader {
  std::optional<TensorSpec> k;
  std::optional<TensorSpec> v;
  std::optional<TensorSpec> state;
  store::CacheNames caches;
  Layout layout = Layout::kPacked;
  std::vector<int32_t> lens;
  std::optional<int32_t> first_position;
  std::optional<int32_t> value_size;
  std::optional<CodedHeads> k_coded;
  std::optional<CodedHeads> v_coded;
};

struct ReadHeader {
  store::CacheNames caches;
  std::optional<int32_t> first;
  std::optional<int32_t> count;
  bool codes = false;
};

// A truncation's lengths are its starts.
struct CutHeader {
  store::CacheNames caches;
  std::vector<int32_t> layers;
  std::vector<int32_t> starts;
  bool selects = false;
  std::vector<int32_t> positions;
  std::vector<int32_t> counts;
};

// The inputs are k and v, a latent k, or the state.
absl::StatusOr<engine::Operation> MakeWrite(const WriteHeader& header, const Limits& limits,
                                            store::CacheStore& store);
// Likewise the outputs.
absl::StatusOr<engine::Operation> MakeRead(const ReadHeader& header, store::CacheStore& store);
absl::StatusOr<engine::Operation> MakeCut(CutHeader header, store::CacheStore& store);

}  // namespace attnd::ops

#endif  // ATTND_SERVER_OPS_CACHE_OPERATIONS_H_
