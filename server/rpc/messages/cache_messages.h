// Converts the messages of cache.proto to and from the engine's types, as operations.h does others.
#ifndef ATTND_SERVER_RPC_MESSAGES_CACHE_MESSAGES_H_
#define ATTND_SERVER_RPC_MESSAGES_CACHE_MESSAGES_H_

#include "absl/status/statusor.h"
#include "attnd/v1/cache.pb.h"
#include "server/ops/backend.h"
#include "server/rpc/messages/wire.h"

namespace attnd::rpc {

// `caches` is the field of `request`.
store::CacheNames DecodeCaches(const v1::Caches& caches, const google::protobuf::Message& request,
                               uint64_t token);

absl::StatusOr<DecodedCall> Decode(const v1::WriteCacheRequest& request, ops::Backend& backend,
                                   uint64_t token);
absl::StatusOr<DecodedCall> Decode(const v1::ReadCacheRequest& request, ops::Backend& backend,
                                   uint64_t token);
absl::StatusOr<DecodedCall> Decode(const v1::TruncateCacheRequest& request, ops::Backend& backend,
                                   uint64_t token);

void Encode(const engine::Operation& operation, const Outcome& outcome, ReplyData data,
            v1::WriteCacheReply& reply);
void Encode(const engine::Operation& operation, const Outcome& outcome, ReplyData data,
            v1::ReadCacheReply& reply);
void Encode(const engine::Operation& operation, const Outcome& outcome, ReplyData data,
            v1::TruncateCacheReply& reply);

// All but `address` and `draining`.
void EncodeInfo(const store::CacheInfo& info, v1::CacheInfo& reply);

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_MESSAGES_CACHE_MESSAGES_H_
