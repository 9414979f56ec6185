#include "server/rpc/messages/cache_messages.h"

#include <utility>

#include "server/ops/cache/operations.h"

namespace attnd::rpc {

absl::StatusOr<DecodedCall> Decode(const v1::WriteCacheRequest& request, ops::Backend& backend,
                                   uint64_t token) {
  DecodedCall call;
  ops::WriteHeader header{.caches = DecodeCaches(request, token), .lens = ToVector(request.lens())};
  ABSL_RETURN_IF_ERROR(AddInput("k", request.k(), header.k, call));
  ABSL_RETURN_IF_ERROR(AddInput("v", request.v(), header.v, call));
  ABSL_RETURN_IF_ERROR(AddInput("state", request.state(), header.state, call));
  ABSL_ASSIGN_OR_RETURN(header.layout, DecodeLayout(request.layout()));
  if (request.has_first_position()) header.first_position = request.first_position();
  if (!request.has_caches()) return Invalid("caches is missing");
  ABSL_ASSIGN_OR_RETURN(call.operation,
                        ops::MakeWrite(header, backend.engine.limits(), backend.caches));
  return call;
}

absl::StatusOr<DecodedCall> Decode(const v1::ReadCacheRequest& request, ops::Backend& backend,
                                   uint64_t token) {
  DecodedCall call;
  ops::ReadHeader header{.caches = DecodeCaches(request, token)};
  if (request.has_first()) header.first = request.first();
  if (request.has_count()) header.count = request.count();
  if (!request.has_caches()) return Invalid("caches is missing");
  ABSL_ASSIGN_OR_RETURN(call.operation, ops::MakeRead(header, backend.caches));
  return call;
}

absl::StatusOr<DecodedCall> Decode(const v1::TruncateCacheRequest& request, ops::Backend& backend,
                                   uint64_t token) {
  DecodedCall call;
  if (!request.has_caches()) return Invalid("caches is missing");
  ABSL_ASSIGN_OR_RETURN(
      call.operation,
      ops::MakeTruncate(DecodeCaches(request, token), ToVector(request.lengths()), backend.caches));
  return call;
}

void EncodeInfo(const store::CacheInfo& info, v1::CacheInfo& reply) {
  reply.set_id(info.id);
  reply.set_device(info.device);
  reply.set_change(info.change);
  reply.set_busy(info.busy);
  for (const auto& [layer, tokens] : info.keep) {
    reply.add_keep_layers(layer);
    reply.add_keep_tokens(tokens);
  }
  for (const auto& [number, layer] : info.layers) {
    v1::LayerInfo& stated = *reply.add_layers();
    stated.set_layer(number);
    const auto* keys = std::get_if<store::KeyFormat>(&layer.format);
    stated.set_recurrent(keys == nullptr);
    stated.set_length(layer.length);
    stated.set_first_kept(layer.first_kept);
    stated.set_dtype(keys != nullptr ? EncodeDType(keys->dtype) : v1::DTYPE_FLOAT32);
    const auto set_sizes = [&](const auto& format) {
      stated.set_heads(format.heads);
      stated.set_key_size(format.key_size);
      stated.set_value_size(format.value_size);
    };
    std::visit(set_sizes, layer.format);
  }
}

}  // namespace attnd::rpc
