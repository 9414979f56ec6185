#include "client/cpp/payload.h"

#include <cstdint>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "attnd/v1/tensor.pb.h"
#include "client/cpp/tensor_form.h"
#include "google/protobuf/descriptor.h"

namespace attnd::client_internal {
namespace {

using google::protobuf::DynamicCastMessage;
using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

// A tensor or a mask list.
struct Part {
  std::string_view name;
  v1::Tensor* tensor = nullptr;
  v1::MaskList* masks = nullptr;

  const absl::Cord& data() const { return tensor != nullptr ? tensor->data() : masks->data(); }
  // Empty data is left unset, as a header has it.
  void set_data(const absl::Cord& data) const {
    const auto set = [&](auto& holder) {
      data.empty() ? holder.clear_data() : holder.set_data(data);
    };
    tensor != nullptr ? set(*tensor) : set(*masks);
  }
};

// In the order of their field numbers, as ListFields gives them.
std::vector<Part> PartsOf(Message& message, std::string_view name = "") {
  const Part part{name, DynamicCastMessage<v1::Tensor>(&message),
                  DynamicCastMessage<v1::MaskList>(&message)};
  if (part.tensor != nullptr || part.masks != nullptr) return {part};
  const google::protobuf::Reflection& reflection = *message.GetReflection();
  std::vector<const FieldDescriptor*> fields;
  reflection.ListFields(message, &fields);
  std::vector<Part> parts;
  for (const FieldDescriptor* field : fields) {
    if (field->message_type() == nullptr || field->is_repeated()) continue;
    const auto inner = PartsOf(*reflection.MutableMessage(&message, field), field->name());
    parts.insert(parts.end(), inner.begin(), inner.end());
  }
  return parts;
}

// These two accept a bad dtype or shape. The server refuses that at the header, and knows its
// limits.
absl::Status CheckData(std::string_view name, const v1::Tensor& tensor) {
  if (!BytesNeeded(name, tensor.dtype(), tensor.shape()).ok()) return absl::OkStatus();
  return CheckByteCount(name, tensor);
}

absl::Status CheckData(std::string_view name, const v1::MaskList& masks) {
  if (masks.shapes_size() != int64_t{3} * masks.dtypes_size()) return absl::OkStatus();
  int64_t total = 0;
  for (int i = 0; i < masks.dtypes_size(); ++i) {
    const absl::StatusOr<int64_t> bytes =
        BytesNeeded(name, masks.dtypes(i),
                    {masks.shapes(3 * i), masks.shapes(3 * i + 1), masks.shapes(3 * i + 2)});
    if (!bytes.ok() || __builtin_add_overflow(total, *bytes, &total)) return absl::OkStatus();
  }
  if (masks.data().size() == static_cast<size_t>(total)) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(name, " has ", masks.data().size(),
                                                 " bytes, but its dtypes and shapes need ", total));
}

}  // namespace

absl::StatusOr<absl::Cord> TakePayload(Message& message) {
  absl::Cord payload;
  for (const Part& part : PartsOf(message)) {
    ABSL_RETURN_IF_ERROR(part.tensor != nullptr ? CheckData(part.name, *part.tensor)
                                                : CheckData(part.name, *part.masks));
    payload.Append(part.data());
    part.set_data({});
  }
  return payload;
}

absl::Status EditData(Message& message,
                      absl::FunctionRef<absl::Status(std::string_view, absl::Cord&)> edit) {
  for (const Part& part : PartsOf(message)) {
    absl::Cord data = part.data();
    ABSL_RETURN_IF_ERROR(edit(part.name, data));
    part.set_data(data);
  }
  return absl::OkStatus();
}

absl::Status ScatterPayload(absl::Cord& payload, Message& header) {
  for (const Part& part : PartsOf(header)) {
    if (part.tensor == nullptr) continue;
    const absl::StatusOr<int64_t> bytes =
        BytesNeeded(part.name, part.tensor->dtype(), part.tensor->shape());
    if (!bytes.ok()) return absl::InternalError(absl::StrCat("reply: ", bytes.status().message()));
    if (payload.size() < static_cast<size_t>(*bytes)) {
      return absl::InternalError(absl::StrCat("reply: ", part.name, " needs ", *bytes,
                                              " bytes, but only ", payload.size(), " came"));
    }
    part.tensor->set_data(payload.Subcord(0, *bytes));
    payload.RemovePrefix(*bytes);
  }
  return absl::OkStatus();
}

absl::Status RestorePayload(absl::Cord payload, Message& header) {
  ABSL_RETURN_IF_ERROR(ScatterPayload(payload, header));
  if (payload.empty()) return absl::OkStatus();
  return absl::InternalError(
      absl::StrCat("reply: ", payload.size(), " bytes came beyond what its header describes"));
}

}  // namespace attnd::client_internal
