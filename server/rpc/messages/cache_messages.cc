#include "server/rpc/messages/cache_messages.h"

#include <utility>

#include "server/ops/cache/operations.h"

namespace attnd::rpc {
namespace {

absl::StatusOr<ops::CodedHeads> DecodeCoded(std::string_view name, const v1::CodedHeads& coded) {
  ABSL_ASSIGN_OR_RETURN(const DType dtype, DecodeDType(name, coded.dtype()));
  return ops::CodedHeads{dtype, coded.size()};
}

absl::StatusOr<DecodedCall> DecodeCut(const auto& request, ops::CutHeader header,
                                      ops::Backend& backend, uint64_t token) {
  if (!request.has_caches()) return Invalid("caches is missing");
  header.caches = DecodeCaches(request, token);
  header.layers = ToVector(request.layers());
  DecodedCall call;
  ABSL_ASSIGN_OR_RETURN(call.operation, ops::MakeCut(std::move(header), backend.caches));
  return call;
}

}  // namespace

absl::StatusOr<DecodedCall> Decode(const v1::WriteCacheRequest& request, ops::Backend& backend,
                                   uint64_t token) {
  DecodedCall call;
  ops::WriteHeader header{.caches = DecodeCaches(request, token), .lens = ToVector(request.lens())};
  ABSL_RETURN_IF_ERROR(AddInput("k", request.k(), header.k, call, /*may_be_codes=*/true));
  ABSL_RETURN_IF_ERROR(AddInput("v", request.v(), header.v, call, /*may_be_codes=*/true));
  ABSL_RETURN_IF_ERROR(AddInput("state", request.state(), header.state, call));
  ABSL_ASSIGN_OR_RETURN(header.layout, DecodeLayout(request.layout()));
  if (request.has_first_position()) header.first_position = request.first_position();
  if (request.has_value_size()) header.value_size = request.value_size();
  if (request.has_k_coded()) {
    ABSL_ASSIGN_OR_RETURN(header.k_coded, DecodeCoded("k_coded", request.k_coded()));
  }
  if (request.has_v_coded()) {
    ABSL_ASSIGN_OR_RETURN(header.v_coded, DecodeCoded("v_coded", request.v_coded()));
  }
  if (!request.has_caches()) return Invalid("caches is missing");
  ABSL_ASSIGN_OR_RETURN(call.operation,
                        ops::MakeWrite(header, backend.engine.limits(), backend.caches));
  return call;
}

absl::StatusOr<DecodedCall> Decode(const v1::ReadCacheRequest& request, ops::Backend& backend,
                                   uint64_t token) {
  DecodedCall call;
  ops::ReadHeader header{.caches = DecodeCaches(request, token), .codes = request.codes()};
  if (request.has_first()) header.first = request.first();
  if (request.has_count()) header.count = request.count();
  if (!request.has_caches()) return Invalid("caches is missing");
  ABSL_ASSIGN_OR_RETURN(call.operation, ops::MakeRead(header, backend.caches));
  return call;
}

absl::StatusOr<DecodedCall> Decode(const v1::TruncateCacheRequest& request, ops::Backend& backend,
                                   uint64_t token) {
  return DecodeCut(request, {.starts = ToVector(request.lengths())}, backend, token);
}

absl::StatusOr<DecodedCall> Decode(const v1::SelectCacheRequest& request, ops::Backend& backend,
                                   uint64_t token) {
  return DecodeCut(request,
                   {.starts = ToVector(request.starts()),
                    .selects = true,
                    .positions = ToVector(request.positions()),
                    .counts = ToVector(request.counts())},
                   backend, token);
}

void EncodeInfo(const store::CacheInfo& info, v1::CacheInfo& reply) {
  reply.set_id(info.id);
  reply.set_device(info.device);
  reply.set_change(info.change);
  reply.set_busy(info.busy);
  reply.set_key_bits(info.options.coded_keys ? 8 : 0);
  reply.set_value_bits(info.options.coded_values ? 8 : 0);
  for (const auto& [layer, tokens] : info.options.keep) {
    reply.add_keep_layers(layer);
    reply.add_keep_tokens(tokens);
  }
  for (const auto& [number, layer] : info.layers) {
    v1::LayerInfo& stated = *reply.add_layers();
    stated.set_layer(number);
    const auto* keys = std::get_if<store::KeyFormat>(&layer.format);
    stated.set_recurrent(keys == nullptr);
    stated.set_latent(keys != nullptr && keys->latent);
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
