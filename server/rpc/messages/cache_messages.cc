#include "server/rpc/messages/cache_messages.h"

#include <memory>
#include <utility>
#include <vector>

#include "server/engine/cache/operations.h"

namespace attnd::rpc {
namespace {

// Of the request as the header of a chunked call has it, so that a change can be repeated on any
// kind of call. A copy shares the tensors' data.
engine::Digest HeaderDigest(const google::protobuf::Message& request) {
  const std::unique_ptr<google::protobuf::Message> header(request.New());
  header->CopyFrom(request);
  std::vector<const google::protobuf::FieldDescriptor*> fields;
  header->GetReflection()->ListFields(*header, &fields);
  for (const auto* field : fields) {
    if (field->message_type() == nullptr) continue;
    if (const auto* storage = field->message_type()->FindOneofByName("storage")) {
      auto* tensor = header->GetReflection()->MutableMessage(header.get(), field);
      tensor->GetReflection()->ClearOneof(tensor, storage);
    }
  }
  return engine::DigestOf(
      absl::Cord(absl::StrCat(request.GetTypeName(), header->SerializeAsString())));
}

}  // namespace

engine::CacheNames DecodeCaches(const v1::Caches& caches, const google::protobuf::Message& request,
                                uint64_t token) {
  engine::CacheNames names{
      .ids = caches.ids(), .changes = ToVector(caches.changes()), .token = token};
  if (caches.has_layer()) names.layer = caches.layer();
  if (!names.changes.empty()) names.header_digest = HeaderDigest(request);
  return names;
}

absl::StatusOr<DecodedCall> Decode(const v1::WriteCacheRequest& request, engine::Engine& engine,
                                   uint64_t token) {
  DecodedCall call;
  engine::WriteHeader header{.caches = DecodeCaches(request.caches(), request, token),
                             .lens = ToVector(request.lens())};
  ABSL_RETURN_IF_ERROR(AddInput("k", request.k(), header.k, call));
  ABSL_RETURN_IF_ERROR(AddInput("v", request.v(), header.v, call));
  ABSL_RETURN_IF_ERROR(AddInput("state", request.state(), header.state, call));
  ABSL_ASSIGN_OR_RETURN(header.layout, DecodeLayout(request.layout()));
  if (request.has_first_position()) header.first_position = request.first_position();
  if (!request.has_caches()) return engine::Invalid("caches is missing");
  ABSL_ASSIGN_OR_RETURN(call.operation,
                        engine::MakeWrite(header, engine.limits(), engine.caches()));
  return call;
}

absl::StatusOr<DecodedCall> Decode(const v1::ReadCacheRequest& request, engine::Engine& engine,
                                   uint64_t token) {
  DecodedCall call;
  engine::ReadHeader header{.caches = DecodeCaches(request.caches(), request, token)};
  if (request.has_first()) header.first = request.first();
  if (request.has_count()) header.count = request.count();
  if (!request.has_caches()) return engine::Invalid("caches is missing");
  ABSL_ASSIGN_OR_RETURN(call.operation, engine::MakeRead(header, engine.caches()));
  return call;
}

absl::StatusOr<DecodedCall> Decode(const v1::TruncateCacheRequest& request, engine::Engine& engine,
                                   uint64_t token) {
  DecodedCall call;
  if (!request.has_caches()) return engine::Invalid("caches is missing");
  ABSL_ASSIGN_OR_RETURN(call.operation,
                        engine::MakeTruncate(DecodeCaches(request.caches(), request, token),
                                             ToVector(request.lengths()), engine.caches()));
  return call;
}

void Encode(const engine::Operation& /*operation*/, const engine::Outcome& outcome,
            ReplyData /*data*/, v1::WriteCacheReply& reply) {
  EncodeStats(outcome.stats, *reply.mutable_stats());
}

void Encode(const engine::Operation& operation, const engine::Outcome& outcome, ReplyData data,
            v1::ReadCacheReply& reply) {
  if (operation.outputs().size() == 1) {
    EncodeOutput(operation, 0, outcome, data, *reply.mutable_state());
  } else {
    EncodeOutput(operation, 0, outcome, data, *reply.mutable_k());
    EncodeOutput(operation, 1, outcome, data, *reply.mutable_v());
  }
  EncodeStats(outcome.stats, *reply.mutable_stats());
}

void Encode(const engine::Operation& /*operation*/, const engine::Outcome& /*outcome*/,
            ReplyData /*data*/, v1::TruncateCacheReply& /*reply*/) {}

void EncodeInfo(const engine::CacheInfo& info, v1::CacheInfo& reply) {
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
    stated.set_recurrent(layer.shape.recurrent);
    stated.set_length(layer.length);
    stated.set_first_kept(layer.first_kept);
    stated.set_dtype(EncodeDType(layer.shape.dtype));
    stated.set_heads(layer.shape.heads);
    stated.set_key_size(layer.shape.key_size);
    stated.set_value_size(layer.shape.value_size);
  }
}

}  // namespace attnd::rpc
