// A tensor's dtype and shape, and the bytes that they call for.
#ifndef ATTND_CLIENT_CPP_TENSOR_FORM_H_
#define ATTND_CLIENT_CPP_TENSOR_FORM_H_

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "attnd/v1/tensor.pb.h"

namespace attnd::client_internal {

// Of one element of a float dtype.
constexpr int FloatBytes(int dtype) { return dtype == v1::DTYPE_FLOAT32 ? 4 : 2; }

// As errors put it: "shape [2, 3] in float16".
std::string DescribeForm(int dtype, absl::Span<const int64_t> shape);

// Fails, calling the tensor `name`, on a dtype or shape that no tensor has.
absl::StatusOr<int64_t> BytesNeeded(std::string_view name, int dtype,
                                    absl::Span<const int64_t> shape);

// Fails, calling the tensor `name`, unless it has the bytes that its dtype and shape call for. Once
// tensors lie end to end, a server cannot tell that one was too long and the next too short.
absl::Status CheckByteCount(std::string_view name, const v1::Tensor& tensor);

}  // namespace attnd::client_internal

#endif  // ATTND_CLIENT_CPP_TENSOR_FORM_H_
