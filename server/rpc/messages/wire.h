// Converts the messages that all operations share to and from the engine's types.
#ifndef ATTND_SERVER_RPC_MESSAGES_WIRE_H_
#define ATTND_SERVER_RPC_MESSAGES_WIRE_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "attnd/v1/tensor.pb.h"
#include "server/base/errors.h"
#include "server/engine/job.h"
#include "server/engine/operation.h"
#include "server/ops/common/tensor.h"
#include "server/ops/common/token_tensor.h"

namespace attnd::rpc {

struct DecodedCall {
  engine::Operation operation;
  // The message's own `data` for each of the operation's inputs.
  std::vector<const absl::Cord*> data;
  engine::SharedPlace shared;
};

// Whether a reply's tensors hold their data or are the header of a chunked or shared reply.
enum class ReplyData : uint8_t { kInline, kOmitted };

inline v1::DType EncodeDType(DType dtype) {
  if (dtype == DType::kFloat32) return v1::DTYPE_FLOAT32;
  if (dtype == DType::kFloat16) return v1::DTYPE_FLOAT16;
  if (dtype == DType::kCodes) return v1::DTYPE_CODES;
  return dtype == DType::kBFloat16 ? v1::DTYPE_BFLOAT16 : v1::DTYPE_BOOL;
}

inline absl::StatusOr<DType> DecodeDType(std::string_view name, int dtype) {
  if (dtype == v1::DTYPE_CODES)
    return Invalid(name, " has dtype codes, which only WriteCache's k and v can have");
  for (const DType known : {DType::kFloat32, DType::kFloat16, DType::kBFloat16, DType::kBool}) {
    if (EncodeDType(known) == dtype) return known;
  }
  return Invalid(name, " has dtype ", dtype,
                 dtype == v1::DTYPE_UNSPECIFIED ? ", unspecified" : ", unknown",
                 ", but needs float32, float16, bfloat16 or, for a mask, bool");
}

inline absl::StatusOr<ops::Layout> DecodeLayout(int layout) {
  if (layout == v1::LAYOUT_PACKED) return ops::Layout::kPacked;
  if (layout == v1::LAYOUT_BHLD) return ops::Layout::kBhld;
  if (layout == v1::LAYOUT_BLHD) return ops::Layout::kBlhd;
  return Invalid("layout is ", layout, ", unknown, but needs to be packed, bhld or blhd");
}

// For what a message's getter returned.
inline bool IsSet(const v1::Tensor& field) { return &field != &v1::Tensor::default_instance(); }

inline absl::StatusOr<TensorSpec> DecodeSpec(std::string_view name, const v1::Tensor& tensor,
                                             bool may_be_codes = false) {
  // Errors quote shapes, and a status has room for only a few KiB.
  constexpr int kMaxQuotedAxes = 16;
  if (!IsSet(tensor)) return Invalid(name, " is missing");
  if (tensor.shape_size() > kMaxQuotedAxes) {
    return Invalid(name, " has rank ", tensor.shape_size(), ", but may have 4 at most");
  }
  TensorSpec spec = {DType::kCodes, {tensor.shape().begin(), tensor.shape().end()}};
  if (!may_be_codes || tensor.dtype() != v1::DTYPE_CODES) {
    ABSL_ASSIGN_OR_RETURN(spec.dtype, DecodeDType(name, tensor.dtype()));
  }
  return spec;
}

template <typename T>
std::vector<T> ToVector(const google::protobuf::RepeatedField<T>& field) {
  return {field.begin(), field.end()};
}

// Inputs are added in the order of their field numbers, which is that of the payload.
inline absl::Status AddInput(std::string_view name, const v1::Tensor& tensor, TensorSpec& spec,
                             DecodedCall& call, bool may_be_codes = false) {
  ABSL_ASSIGN_OR_RETURN(spec, DecodeSpec(name, tensor, may_be_codes));
  call.data.push_back(&tensor.data());
  return absl::OkStatus();
}

inline absl::Status AddInput(std::string_view name, const v1::Tensor& tensor,
                             std::optional<TensorSpec>& spec, DecodedCall& call,
                             bool may_be_codes = false) {
  return IsSet(tensor) ? AddInput(name, tensor, spec.emplace(), call, may_be_codes)
                       : absl::OkStatus();
}

// Describes output `index` of a job.
inline void EncodeOutput(const engine::Operation& operation, size_t index, const Outcome& outcome,
                         ReplyData data, v1::Tensor& tensor) {
  const PayloadPart& part = operation.outputs[index];
  if (part.spec) {
    tensor.set_dtype(EncodeDType(part.spec->dtype));
    tensor.mutable_shape()->Add(part.spec->shape.begin(), part.spec->shape.end());
  }
  if (data == ReplyData::kOmitted) return;
  tensor.set_data(outcome.payload.Subcord(TotalBytes(operation.outputs.first(index)), part.bytes));
}

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_MESSAGES_WIRE_H_
