// Tensors as a call describes them. Their bytes lie end to end in the call's payload.
#ifndef ATTND_SERVER_ENGINE_REQUEST_TENSOR_H_
#define ATTND_SERVER_ENGINE_REQUEST_TENSOR_H_

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/dtype.h"
#include "server/engine/limits.h"

namespace attnd::engine {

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

int64_t TotalBytes(std::span<const PayloadPart> parts);

// Such as "[14, 8, 64]".
std::string ShapeText(std::span<const int64_t> shape);

// An accepted shape of rank 4 or less, with axes of 1 added on the left.
std::array<int64_t, 4> FourAxes(std::span<const int64_t> shape);

// Refuses bool.
absl::Status CheckFloat(std::string_view name, const TensorSpec& spec);

// The bytes of a tensor from a caller. Once it is accepted, each axis fits in 32 bits and no
// product of axes and an element size overflows 64, even if the tensor is empty.
absl::StatusOr<int64_t> CheckedBytes(std::string_view name, const TensorSpec& spec,
                                     const Limits& limits);

// Refuses a part that came with the wrong number of bytes, naming the likely mistake.
absl::Status CheckByteCount(const PayloadPart& part, int64_t bytes);

}  // namespace attnd::engine

#endif  // ATTND_SERVER_ENGINE_REQUEST_TENSOR_H_
