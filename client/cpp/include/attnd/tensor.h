// Makes the tensors of a request and reads those of a reply. Elements are dense and row-major.
#ifndef ATTND_TENSOR_H_
#define ATTND_TENSOR_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "attnd/v1/tensor.pb.h"

namespace attnd {

// A tensor of `values`, rounded to nearest even if `dtype` is float16 or bfloat16. If this or the
// next two make a tensor whose shape and data disagree, the call that sends it says so.
v1::Tensor TensorFromFloats(v1::DType dtype, absl::Span<const int64_t> shape,
                            absl::Span<const float> values);

// A tensor with a copy of `bytes`, which are already in `dtype`.
v1::Tensor CopyTensor(v1::DType dtype, absl::Span<const int64_t> shape,
                      std::span<const std::byte> bytes);

// The same without the copy. `owner` must keep `bytes` alive and unchanged. It is held until
// nothing can read them, which may be after a cancelled call has ended.
v1::Tensor BorrowTensor(v1::DType dtype, absl::Span<const int64_t> shape,
                        std::span<const std::byte> bytes, std::shared_ptr<const void> owner);

// A bool mask, packed into bits from one byte an element. 0 hides a key.
absl::StatusOr<v1::Tensor> PackBoolMask(absl::Span<const int64_t> shape,
                                        absl::Span<const uint8_t> visible);

// The masks of a packed batch, each of rank 3 or less. Sequence i reads masks[indices[i]], or no
// mask if that index is -1.
absl::StatusOr<v1::MaskList> PackMaskList(absl::Span<const v1::Tensor> masks,
                                          absl::Span<const int32_t> indices);

// The elements of a float32, float16 or bfloat16 tensor.
absl::StatusOr<std::vector<float>> TensorToFloats(const v1::Tensor& tensor);

}  // namespace attnd

#endif  // ATTND_TENSOR_H_
