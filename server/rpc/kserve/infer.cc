#include "server/rpc/kserve/infer.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "google/protobuf/io/coded_stream.h"
#include "google/protobuf/wire_format_lite.h"
#include "grpcpp/support/proto_buffer_reader.h"
#include "server/rpc/kserve/models.h"
#include "server/rpc/messages/wire.h"

namespace attnd::rpc {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using inference::InferParameter;
using Input = inference::ModelInferRequest::InferInputTensor;

struct Datatype {
  std::string_view name;
  size_t bytes;
  // Unspecified for integers, which only lists have.
  v1::DType dtype;
  // Its field of InferTensorContents, if it has one.
  std::string_view contents;
};

constexpr std::array<Datatype, 6> kDatatypes = {
    {{"FP32", 4, v1::DTYPE_FLOAT32, "fp32_contents"},
     {"FP16", 2, v1::DTYPE_FLOAT16, ""},
     {"BF16", 2, v1::DTYPE_BFLOAT16, ""},
     {"BOOL", 1, v1::DTYPE_BOOL, "bool_contents"},
     {"INT32", 4, v1::DTYPE_UNSPECIFIED, "int_contents"},
     {"INT64", 8, v1::DTYPE_UNSPECIFIED, "int64_contents"}}};

constexpr std::string_view kWantsFinalResponse = "triton_enable_empty_final_response";

// Triton's tools add these by themselves. None changes a result.
bool IsTritonsOwn(std::string_view parameter) {
  return parameter == kWantsFinalResponse || parameter == "priority" || parameter == "timeout" ||
         parameter == "binary_data_output";
}

template <typename T>
std::string BytesOf(const google::protobuf::RepeatedField<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

std::string TypedContents(const Input& input) {
  const inference::InferTensorContents& contents = input.contents();
  if (input.datatype() == "FP32") return BytesOf(contents.fp32_contents());
  if (input.datatype() == "BOOL") return BytesOf(contents.bool_contents());
  if (input.datatype() == "INT32") return BytesOf(contents.int_contents());
  return input.datatype() == "INT64" ? BytesOf(contents.int64_contents()) : "";
}

absl::Status CheckSize(const Input& input, const Datatype& datatype, size_t bytes) {
  if (input.shape_size() > 4) {
    return Invalid(input.name(), " has rank ", input.shape_size(), ", but may have 4 at most");
  }
  // A double cannot overflow, and is exact at any size that a message has room for.
  auto needed = static_cast<double>(datatype.bytes);
  for (const int64_t size : input.shape()) needed *= static_cast<double>(size);
  const bool negative = std::ranges::any_of(input.shape(), [](int64_t size) { return size < 0; });
  if (!negative && needed == static_cast<double>(bytes)) return absl::OkStatus();
  return Invalid(
      input.name(), " has ", bytes, " bytes of contents, which is not shape ",
      ops::ShapeText(input.shape()), " in ", datatype.name,
      bytes == 0 && datatype.contents.empty() ? "; FP16 and BF16 need raw_input_contents" : "");
}

// Any contents but those that are read would be dropped silently.
absl::Status CheckContents(const Input& input, const Datatype& datatype, bool has_raw) {
  std::vector<const FieldDescriptor*> fields;
  inference::InferTensorContents::GetReflection()->ListFields(input.contents(), &fields);
  for (const FieldDescriptor* field : fields) {
    if (has_raw) {
      return Invalid(input.name(), " has ", field->name(),
                     ", but the request has raw_input_contents; send only one of them");
    }
    if (field->name() == datatype.contents) continue;
    return Invalid(input.name(), " has ", field->name(), ", but ", datatype.name, " needs ",
                   datatype.contents.empty() ? "raw_input_contents" : datatype.contents);
  }
  return absl::OkStatus();
}

std::string PackBits(std::string_view bools, size_t columns) {
  if (bools.empty()) return "";
  const auto row_bytes = CeilDiv<size_t>(columns, 8);
  std::string bits(bools.size() / columns * row_bytes, 0);
  for (size_t row = 0; row * columns < bools.size(); ++row) {
    for (size_t column = 0; column < columns; ++column) {
      char& byte = bits[row * row_bytes + column / 8];
      byte = static_cast<char>(byte | (bools[row * columns + column] != 0) << column % 8);
    }
  }
  return bits;
}

absl::Status SetTensor(const Input& input, const Datatype& datatype, std::string bytes,
                       v1::Tensor& tensor) {
  if (datatype.dtype == v1::DTYPE_UNSPECIFIED) {
    return Invalid(input.name(), " is ", datatype.name,
                   ", but needs FP32, FP16, BF16 or, for a mask, BOOL");
  }
  tensor.set_dtype(datatype.dtype);
  *tensor.mutable_shape() = input.shape();
  if (datatype.dtype == v1::DTYPE_BOOL) {
    bytes = PackBits(bytes, input.shape().empty() ? 1 : *input.shape().rbegin());
  }
  tensor.set_data(absl::Cord(std::move(bytes)));
  return absl::OkStatus();
}

template <typename T>
T ElementAt(std::string_view bytes, size_t offset) {
  T value;
  std::memcpy(&value, &bytes[offset], sizeof(T));
  return value;
}

absl::Status SetList(const FieldDescriptor& field, const Datatype& datatype, std::string_view bytes,
                     Message& request) {
  const bool floats = field.cpp_type() == FieldDescriptor::CPPTYPE_FLOAT;
  if (datatype.dtype != (floats ? v1::DTYPE_FLOAT32 : v1::DTYPE_UNSPECIFIED)) {
    return Invalid(field.name(), " is ", datatype.name, ", but needs ",
                   floats ? "FP32" : "INT32 or INT64");
  }
  for (size_t offset = 0; offset < bytes.size(); offset += datatype.bytes) {
    if (floats) {
      request.GetReflection()->AddFloat(&request, &field, ElementAt<float>(bytes, offset));
      continue;
    }
    const int64_t value =
        datatype.bytes == 4 ? ElementAt<int32_t>(bytes, offset) : ElementAt<int64_t>(bytes, offset);
    if (!std::in_range<int32_t>(value)) {
      return Invalid(field.name(), " holds ", value, ", which does not fit in 32 bits");
    }
    request.GetReflection()->AddInt32(&request, &field, static_cast<int32_t>(value));
  }
  return absl::OkStatus();
}

bool IsInput(const FieldDescriptor& field) {
  return field.is_repeated() || field.message_type() == v1::Tensor::descriptor();
}

// Outputs stand in for return_lse, and a response has no place for a verification.
bool IsParameter(const FieldDescriptor& field) {
  return !field.is_repeated() && field.message_type() == nullptr && field.name() != "verify" &&
         field.name() != "return_lse";
}

absl::StatusOr<const FieldDescriptor*> FindField(const Message& request, std::string_view name,
                                                 std::string_view kind,
                                                 bool (*is_kind)(const FieldDescriptor&)) {
  const google::protobuf::Descriptor& type = *request.GetDescriptor();
  const FieldDescriptor* field = type.FindFieldByName(name);
  if (field != nullptr && is_kind(*field)) return field;
  std::string known;
  for (int i = 0; i < type.field_count(); ++i) {
    if (is_kind(*type.field(i)))
      absl::StrAppend(&known, known.empty() ? "" : ", ", type.field(i)->name());
  }
  return Invalid("there is no ", kind, " ", Quoted(name), "; this model's are ", known);
}

// Takes the bytes of `raw`, which is null if the request has no raw_input_contents.
absl::Status SetInput(const Input& input, std::string* raw, Message& request) {
  ABSL_ASSIGN_OR_RETURN(const FieldDescriptor* field,
                        FindField(request, input.name(), "input", IsInput));
  const auto* datatype = std::ranges::find(kDatatypes, input.datatype(), &Datatype::name);
  if (datatype == kDatatypes.end()) {
    return Invalid(input.name(), " has datatype ", Quoted(input.datatype()),
                   ", but needs FP32, FP16, BF16, BOOL, INT32 or INT64");
  }
  ABSL_RETURN_IF_ERROR(CheckContents(input, *datatype, raw != nullptr));
  std::string bytes = raw != nullptr ? std::move(*raw) : TypedContents(input);
  ABSL_RETURN_IF_ERROR(CheckSize(input, *datatype, bytes.size()));
  if (field->is_repeated()) return SetList(*field, *datatype, bytes, request);
  Message* tensor = request.GetReflection()->MutableMessage(&request, field);
  return SetTensor(input, *datatype, std::move(bytes),
                   *google::protobuf::DownCastMessage<v1::Tensor>(tensor));
}

// Clients differ in the kinds that they can send, so each is read as text.
std::string TextOf(const InferParameter& parameter) {
  switch (parameter.parameter_choice_case()) {
    case InferParameter::kBoolParam:
      return parameter.bool_param() ? "true" : "false";
    case InferParameter::kInt64Param:
      return absl::StrCat(parameter.int64_param());
    case InferParameter::kUint64Param:
      return absl::StrCat(parameter.uint64_param());
    case InferParameter::kDoubleParam:
      return absl::StrCat(absl::HighPrecision(parameter.double_param()));
    default:
      return parameter.string_param();
  }
}

absl::Status SetParameter(std::string_view name, const std::string& text, Message& request) {
  ABSL_ASSIGN_OR_RETURN(const FieldDescriptor* field,
                        FindField(request, name, "parameter", IsParameter));
  const google::protobuf::Reflection& reflection = *request.GetReflection();
  const auto needs = [&](std::string_view what) {
    return Invalid(name, " is ", Quoted(text), ", but needs to be ", what);
  };
  if (field->cpp_type() == FieldDescriptor::CPPTYPE_BOOL) {
    bool value = false;
    if (!absl::SimpleAtob(text, &value)) return needs("true or false");
    reflection.SetBool(&request, field, value);
  } else if (field->cpp_type() == FieldDescriptor::CPPTYPE_INT32) {
    int32_t value = 0;
    if (!absl::SimpleAtoi(text, &value)) return needs("a 32-bit integer");
    reflection.SetInt32(&request, field, value);
  } else if (field->cpp_type() == FieldDescriptor::CPPTYPE_FLOAT) {
    float value = 0;
    if (!absl::SimpleAtof(text, &value)) return needs("a number");
    reflection.SetFloat(&request, field, value);
  } else {
    v1::Layout layout{};
    if (!v1::Layout_Parse("LAYOUT_" + absl::AsciiStrToUpper(text), &layout)) {
      return needs("packed, bhld or blhd");
    }
    reflection.SetEnumValue(&request, field, layout);
  }
  return absl::OkStatus();
}

bool IsWanted(const inference::ModelInferRequest& request, std::string_view output) {
  return request.outputs().empty() ||
         std::ranges::any_of(request.outputs(), [&](auto& each) { return each.name() == output; });
}

// Of an input or output. KServe's and MLServer's clients add hints at how HTTP would encode it.
absl::Status CheckTensorParameters(std::string_view kind, const auto& tensor) {
  for (const auto& [name, value] : tensor.parameters()) {
    if (name == "binary_data" || name == "binary_data_size" ||
        (name == "content_type" && value.string_param() == "np")) {
      continue;
    }
    std::string_view reason = "a tensor takes none";
    if (name.starts_with("shared_memory_")) reason = "Triton's shared memory is not served";
    if (name == "classification") reason = "outputs come whole, so leave out class_count";
    return Invalid(kind, " ", Quoted(tensor.name()), " has the parameter ", Quoted(name), ", but ",
                   reason);
  }
  return absl::OkStatus();
}

// The operation's own request cannot tell an empty list from none, and so would take its default.
// That is right only for an empty batch.
absl::Status CheckEmptyLists(const inference::ModelInferRequest& request, const Model& model,
                             const Message& operation) {
  const auto is_empty = [](const Input& input) { return std::ranges::count(input.shape(), 0) > 0; };
  const auto first = std::ranges::find(request.inputs(), model.inputs.front().name, &Input::name);
  if (first == request.inputs().end() || is_empty(*first)) return absl::OkStatus();
  for (const Input& input : request.inputs()) {
    if (is_empty(input) &&
        operation.GetDescriptor()->FindFieldByName(input.name())->is_repeated()) {
      return Invalid(input.name(), " is empty, but ", first->name(),
                     " is not; leave it out to get its default");
    }
  }
  return absl::OkStatus();
}

absl::Status CheckOutputs(const inference::ModelInferRequest& request, const Model& model) {
  for (const auto& output : request.outputs()) {
    ABSL_RETURN_IF_ERROR(CheckTensorParameters("output", output));
    if (std::ranges::count(model.outputs, output.name(), &Model::Tensor::name) > 0) continue;
    return Invalid("there is no output ", Quoted(output.name()), "; this model has out",
                   model.outputs.size() > 1 ? absl::StrCat(" and ", model.outputs[1].name) : "");
  }
  return absl::OkStatus();
}

// Counts the fields of a message and of those within it, but for numbers, which parse into arrays.
// False once there are more than `left`. What is malformed is left to the parser.
bool CountEntries(google::protobuf::io::CodedInputStream& stream,
                  const google::protobuf::Descriptor& type, int& left) {
  using Wire = google::protobuf::internal::WireFormatLite;
  while (const uint32_t tag = stream.ReadTag()) {
    const FieldDescriptor* field = type.FindFieldByNumber(Wire::GetTagFieldNumber(tag));
    if ((field == nullptr || !field->is_packable()) && --left < 0) return false;
    if (field != nullptr && field->message_type() != nullptr &&
        Wire::GetTagWireType(tag) == Wire::WIRETYPE_LENGTH_DELIMITED) {
      const auto limit = stream.ReadLengthAndPushLimit();
      if (!CountEntries(stream, *field->message_type(), left)) return false;
      stream.PopLimit(limit);
    } else if (!Wire::SkipField(&stream, tag)) {
      break;
    }
  }
  return true;
}

}  // namespace

absl::Status CheckEntryCount(grpc::ByteBuffer& request) {
  constexpr int kMaxEntries = 256;
  grpc::ProtoBufferReader reader(&request);
  google::protobuf::io::CodedInputStream stream(&reader);
  int left = kMaxEntries;
  if (CountEntries(stream, *inference::ModelInferRequest::descriptor(), left)) {
    return absl::OkStatus();
  }
  return Invalid("the request has more than ", kMaxEntries,
                 " inputs, outputs, parameters and fields of those");
}

absl::StatusOr<v1::Call> ToCall(inference::ModelInferRequest& request) {
  ABSL_ASSIGN_OR_RETURN(const Model* model,
                        FindModel(request.model_name(), request.model_version()));
  ABSL_RETURN_IF_ERROR(CheckOutputs(request, *model));
  // Before the contents are counted, as an input in shared memory has none.
  for (const Input& input : request.inputs()) {
    ABSL_RETURN_IF_ERROR(CheckTensorParameters("input", input));
  }
  const int raw = request.raw_input_contents_size();
  if (raw != 0 && raw != request.inputs_size()) {
    return Invalid("raw_input_contents has ", raw, " entries, but there are ",
                   request.inputs_size(), " inputs");
  }
  v1::Call call;
  Message& operation = *v1::Call::GetReflection()->MutableMessage(
      &call, v1::Call::descriptor()->FindFieldByName(model->name));
  std::set<std::string_view> names;
  for (int i = 0; i < request.inputs_size(); ++i) {
    const Input& input = request.inputs(i);
    if (!names.insert(input.name()).second) return Invalid(input.name(), " is given twice");
    ABSL_RETURN_IF_ERROR(
        SetInput(input, raw != 0 ? request.mutable_raw_input_contents(i) : nullptr, operation));
  }
  ABSL_RETURN_IF_ERROR(CheckEmptyLists(request, *model, operation));
  for (const auto& [name, value] : request.parameters()) {
    if (IsTritonsOwn(name)) continue;
    ABSL_RETURN_IF_ERROR(SetParameter(name, TextOf(value), operation));
  }
  if (call.has_attention()) call.mutable_attention()->set_return_lse(IsWanted(request, "lse"));
  return call;
}

void AddOutputs(const inference::ModelInferRequest& request, const engine::Operation& operation,
                const Outcome& outcome, inference::ModelInferResponse& response) {
  const std::span<const PayloadPart> parts = operation.outputs;
  for (size_t index = 0; index < parts.size(); ++index) {
    if (!IsWanted(request, parts[index].name)) continue;
    v1::Tensor tensor;
    EncodeOutput(operation, index, outcome, ReplyData::kInline, tensor);
    auto& output = *response.add_outputs();
    output.set_name(parts[index].name);
    output.set_datatype(std::ranges::find(kDatatypes, tensor.dtype(), &Datatype::dtype)->name);
    *output.mutable_shape() = tensor.shape();
    absl::CopyCordToString(tensor.data(), response.add_raw_output_contents());
  }
  // Such a caller reads until it sees this. As from Triton, a model's only response is the last.
  const auto wants_final = request.parameters().find(kWantsFinalResponse);
  if (wants_final != request.parameters().end() && TextOf(wants_final->second) == "true") {
    (*response.mutable_parameters())["triton_final_response"].set_bool_param(true);
  }
}

}  // namespace attnd::rpc
