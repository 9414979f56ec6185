#ifndef ATTND_NET_SERIALIZE_H_
#define ATTND_NET_SERIALIZE_H_

#include <cstddef>
#include <cstdint>

#include "absl/log/absl_check.h"
#include "google/protobuf/message_lite.h"
#include "grpcpp/impl/proto_utils.h"
#include "grpcpp/support/byte_buffer.h"

namespace attnd::net {

// `message` must be under 2 GiB. A large one shares its tensors' bytes with the result.
inline grpc::ByteBuffer Serialize(const google::protobuf::MessageLite& message) {
  // Sharing makes two slices of each tensor, which gRPC and the kernel then handle one by one.
  constexpr size_t kMaxCopiedBytes = 16 << 10;
  if (const size_t size = message.ByteSizeLong(); size <= kMaxCopiedBytes) {
    const grpc::Slice slice(size);
    const uint8_t* end =
        message.SerializeWithCachedSizesToArray(const_cast<uint8_t*>(slice.begin()));
    ABSL_CHECK(end == slice.end());
    return {&slice, 1};
  }
  grpc::ByteBuffer bytes;
  bool owned = false;
  using Codec = grpc::SerializationTraits<google::protobuf::MessageLite>;
  ABSL_CHECK(Codec::Serialize(message, &bytes, &owned).ok());
  return bytes;
}

}  // namespace attnd::net

#endif  // ATTND_NET_SERIALIZE_H_
