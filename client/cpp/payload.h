// The payload of a chunked call: the data of every tensor and mask list in a message, end to end.
// Tensors are found by reflection, so this serves every operation.
#ifndef ATTND_CLIENT_CPP_PAYLOAD_H_
#define ATTND_CLIENT_CPP_PAYLOAD_H_

#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "google/protobuf/message.h"

namespace attnd::client_internal {

// Moves the payload out of `message`, which leaves a header. Fails on a wrong byte count.
absl::StatusOr<absl::Cord> TakePayload(google::protobuf::Message& message);

// Lets `edit` change the data of each tensor and mask list in turn, until it fails.
absl::Status EditData(
    google::protobuf::Message& message,
    absl::FunctionRef<absl::Status(std::string_view name, absl::Cord& data)> edit);

// Distributes the start of `payload` over the tensors of `header`, and leaves the rest.
absl::Status ScatterPayload(absl::Cord& payload, google::protobuf::Message& header);
// The same, but leftover bytes are an error.
absl::Status RestorePayload(absl::Cord payload, google::protobuf::Message& header);

}  // namespace attnd::client_internal

#endif  // ATTND_CLIENT_CPP_PAYLOAD_H_
