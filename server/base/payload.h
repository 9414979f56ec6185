// Tensors as a call describes them. Their bytes lie end to end in the call's payload.
#ifndef ATTND_SERVER_BASE_PAYLOAD_H_
#define ATTND_SERVER_BASE_PAYLOAD_H_

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "kernels/dtype.h"

namespace attnd {

struct TensorSpec {
  DType dtype = DType::kFloat32;
  std::vector<int64_t> shape;
};

// One field's stretch of a request's or a reply's payload.
struct PayloadPart {
  std::string_view name;
  // Unset for a list of tensors.
  std::optional<TensorSpec> spec;
  int64_t bytes = 0;
};

using PayloadParts = std::span<const PayloadPart>;

inline int64_t TotalBytes(PayloadParts parts) {
  int64_t total = 0;
  for (const PayloadPart& part : parts) total += part.bytes;
  return total;
}

}  // namespace attnd

#endif  // ATTND_SERVER_BASE_PAYLOAD_H_
