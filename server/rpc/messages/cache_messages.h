// Converts the messages of cache.proto to and from the engine's types, as operations.h does others.
#ifndef ATTND_SERVER_RPC_MESSAGES_CACHE_MESSAGES_H_
#define ATTND_SERVER_RPC_MESSAGES_CACHE_MESSAGES_H_

#include "absl/status/statusor.h"
#include "attnd/v1/cache.pb.h"
#include "server/ops/backend.h"
#include "server/rpc/messages/wire.h"

namespace attnd::rpc {

// Of the request as the header of a chunked call has it, so that a change can be repeated on any
// kind of call. The copy shares the tensors' data.
template <typename Request>
store::Digest HeaderDigest(Request header) {
  const auto& type = *Request::descriptor();
  const auto& reflection = *Request::GetReflection();
  for (int i = 0; i < type.field_count(); ++i) {
    const auto* field = type.field(i);
    if (field->message_type() == nullptr || !reflection.HasField(header, field)) continue;
    auto* part = reflection.MutableMessage(&header, field);
    if (auto* tensor = google::protobuf::DynamicCastMessage<v1::Tensor>(part)) tensor->clear_data();
    if (auto* masks = google::protobuf::DynamicCastMessage<v1::MaskList>(part)) masks->clear_data();
  }
  return store::DigestOf(absl::StrCat(type.full_name(), header.SerializeAsString()));
}

store::CacheNames DecodeCaches(const auto& request, uint64_t token) {
  const v1::Caches& caches = request.caches();
  store::CacheNames names{
      .ids = caches.ids(), .changes = ToVector(caches.changes()), .token = token};
  if (caches.has_layer()) names.layer = caches.layer();
  if (!names.changes.empty()) names.header_digest = HeaderDigest(request);
  return names;
}

absl::StatusOr<DecodedCall> Decode(const v1::WriteCacheRequest& request, ops::Backend& backend,
                                   uint64_t token);
absl::StatusOr<DecodedCall> Decode(const v1::ReadCacheRequest& request, ops::Backend& backend,
                                   uint64_t token);
absl::StatusOr<DecodedCall> Decode(const v1::TruncateCacheRequest& request, ops::Backend& backend,
                                   uint64_t token);
absl::StatusOr<DecodedCall> Decode(const v1::SelectCacheRequest& request, ops::Backend& backend,
                                   uint64_t token);

// All but `address` and `draining`.
void EncodeInfo(const store::CacheInfo& info, v1::CacheInfo& reply);

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_MESSAGES_CACHE_MESSAGES_H_
