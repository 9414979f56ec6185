#include "server/rpc/attention_wire.h"

#include <utility>

#include "server/engine/attention_operation.h"

namespace attnd::rpc {
namespace {

template <typename T>
std::vector<T> ToVector(const google::protobuf::RepeatedField<T>& field) {
  return {field.begin(), field.end()};
}

absl::StatusOr<engine::AttentionOptions> DecodeOptions(const v1::AttentionRequest& request) {
  engine::AttentionOptions options{.q_lens = ToVector(request.q_lens()),
                                   .kv_lens = ToVector(request.kv_lens()),
                                   .causal = request.causal(),
                                   .q_offsets = ToVector(request.q_offsets()),
                                   .softcap = request.softcap(),
                                   .alibi_slopes = ToVector(request.alibi_slopes()),
                                   .max_bias = request.max_bias(),
                                   .sinks = ToVector(request.sinks()),
                                   .return_lse = request.return_lse(),
                                   .verify = request.verify()};
  ABSL_ASSIGN_OR_RETURN(options.layout, DecodeLayout(request.layout()));
  if (request.has_window_left()) options.window_left = request.window_left();
  if (request.has_window_right()) options.window_right = request.window_right();
  if (request.has_scale()) options.scale = request.scale();
  return options;
}

absl::StatusOr<engine::MaskListSpec> DecodeMaskList(const v1::MaskList& masks) {
  engine::MaskListSpec spec{.indices = ToVector(masks.indices()),
                            .shapes = ToVector(masks.shapes())};
  for (const int dtype : masks.dtypes()) {
    ABSL_ASSIGN_OR_RETURN(spec.dtypes.emplace_back(), DecodeDType("an entry of masks", dtype));
  }
  return spec;
}

}  // namespace

absl::StatusOr<DecodedCall> Decode(const v1::AttentionRequest& request, const Limits& limits) {
  DecodedCall call{.data = {&request.q().data(), &request.k().data(), &request.v().data()}};
  engine::AttentionHeader header;
  ABSL_ASSIGN_OR_RETURN(header.q, DecodeSpec("q", request.q()));
  ABSL_ASSIGN_OR_RETURN(header.k, DecodeSpec("k", request.k()));
  ABSL_ASSIGN_OR_RETURN(header.v, DecodeSpec("v", request.v()));
  if (request.has_mask()) {
    ABSL_ASSIGN_OR_RETURN(header.mask, DecodeSpec("mask", request.mask()));
    call.data.push_back(&request.mask().data());
  } else if (request.has_masks()) {
    ABSL_ASSIGN_OR_RETURN(header.masks, DecodeMaskList(request.masks()));
    call.data.push_back(&request.masks().data());
  }
  ABSL_ASSIGN_OR_RETURN(header.options, DecodeOptions(request));
  ABSL_ASSIGN_OR_RETURN(call.operation, engine::MakeAttention(std::move(header), limits));
  return call;
}

void Encode(const engine::Operation& operation, const engine::Outcome& outcome, ReplyData data,
            v1::AttentionReply& reply) {
  EncodeOutput(operation, 0, outcome, data, *reply.mutable_out());
  if (operation.outputs().size() > 1) {
    EncodeOutput(operation, 1, outcome, data, *reply.mutable_lse());
  }
  EncodeReports(outcome, reply);
}

}  // namespace attnd::rpc
