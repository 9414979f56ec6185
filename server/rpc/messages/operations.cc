#include "server/rpc/messages/operations.h"

#include <optional>
#include <utility>

#include "server/engine/attention/operation.h"
#include "server/engine/gated_delta/operation.h"
#include "server/engine/softmax/operation.h"

namespace attnd::rpc {
namespace {

template <typename Request, typename Header>
absl::Status AddHeadsAndCaches(const Request& request, uint64_t token, Header& header,
                               DecodedCall& call) {
  if (request.has_caches()) header.caches = DecodeCaches(request.caches(), request, token);
  ABSL_RETURN_IF_ERROR(AddInput("q", request.q(), header.q, call));
  ABSL_RETURN_IF_ERROR(AddInput("k", request.k(), header.k, call));
  return AddInput("v", request.v(), header.v, call);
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

absl::StatusOr<DecodedCall> Decode(const v1::AttentionRequest& request, engine::Engine& engine,
                                   uint64_t token) {
  DecodedCall call;
  engine::AttentionHeader header;
  ABSL_RETURN_IF_ERROR(AddHeadsAndCaches(request, token, header, call));
  ABSL_RETURN_IF_ERROR(AddInput("mask", request.mask(), header.mask, call));
  if (request.has_masks()) {
    ABSL_ASSIGN_OR_RETURN(header.masks, DecodeMaskList(request.masks()));
    call.data.push_back(&request.masks().data());
  }
  ABSL_ASSIGN_OR_RETURN(header.options, DecodeOptions(request));
  ABSL_ASSIGN_OR_RETURN(
      call.operation, engine::MakeAttention(std::move(header), engine.limits(), &engine.caches()));
  return call;
}

absl::StatusOr<DecodedCall> Decode(const v1::SoftmaxRequest& request, engine::Engine& engine,
                                   uint64_t /*token*/) {
  DecodedCall call;
  engine::SoftmaxHeader header{.options = {.max_bias = request.max_bias(),
                                           .sinks = ToVector(request.sinks()),
                                           .verify = request.verify()}};
  ABSL_RETURN_IF_ERROR(AddInput("x", request.x(), header.x, call));
  ABSL_RETURN_IF_ERROR(AddInput("mask", request.mask(), header.mask, call));
  if (request.has_scale()) header.options.scale = request.scale();
  if (request.has_axis()) header.options.axis = request.axis();
  ABSL_ASSIGN_OR_RETURN(call.operation, engine::MakeSoftmax(std::move(header), engine.limits()));
  return call;
}

absl::StatusOr<DecodedCall> Decode(const v1::GatedDeltaRequest& request, engine::Engine& engine,
                                   uint64_t token) {
  DecodedCall call;
  engine::GatedDeltaHeader header{.options = {.lens = ToVector(request.lens()),
                                              .l2norm = request.l2norm(),
                                              .verify = request.verify()}};
  ABSL_RETURN_IF_ERROR(AddHeadsAndCaches(request, token, header, call));
  ABSL_RETURN_IF_ERROR(AddInput("g", request.g(), header.g, call));
  ABSL_RETURN_IF_ERROR(AddInput("beta", request.beta(), header.beta, call));
  ABSL_RETURN_IF_ERROR(AddInput("token_mask", request.token_mask(), header.token_mask, call));
  ABSL_RETURN_IF_ERROR(
      AddInput("initial_state", request.initial_state(), header.initial_state, call));
  ABSL_ASSIGN_OR_RETURN(header.options.layout, DecodeLayout(request.layout()));
  if (request.has_scale()) header.options.scale = request.scale();
  if (request.has_delta()) header.options.delta = request.delta();
  ABSL_ASSIGN_OR_RETURN(
      call.operation, engine::MakeGatedDelta(std::move(header), engine.limits(), &engine.caches()));
  return call;
}

absl::StatusOr<DecodedCall> Decode(const v1::Call& call, engine::Engine& engine, v1::Result& result,
                                   uint64_t token) {
  switch (call.operation_case()) {
    case v1::Call::kAttention:
      result.mutable_attention();
      return Decode(call.attention(), engine, token);
    case v1::Call::kSoftmax:
      result.mutable_softmax();
      return Decode(call.softmax(), engine, token);
    case v1::Call::kGatedDelta:
      result.mutable_gated_delta();
      return Decode(call.gated_delta(), engine, token);
    case v1::Call::kWriteCache:
      result.mutable_write_cache();
      return Decode(call.write_cache(), engine, token);
    case v1::Call::kReadCache:
      result.mutable_read_cache();
      return Decode(call.read_cache(), engine, token);
    case v1::Call::kTruncateCache:
      result.mutable_truncate_cache();
      return Decode(call.truncate_cache(), engine, token);
    case v1::Call::OPERATION_NOT_SET:
      break;
  }
  return engine::Invalid("the call names no operation that this server has");
}

void Encode(const engine::Operation& operation, const engine::Outcome& outcome, ReplyData data,
            v1::AttentionReply& reply) {
  EncodeOutput(operation, 0, outcome, data, *reply.mutable_out());
  if (operation.outputs().size() > 1) {
    EncodeOutput(operation, 1, outcome, data, *reply.mutable_lse());
  }
  EncodeReports(outcome, reply);
}

void Encode(const engine::Operation& operation, const engine::Outcome& outcome, ReplyData data,
            v1::SoftmaxReply& reply) {
  EncodeOutput(operation, 0, outcome, data, *reply.mutable_out());
  EncodeReports(outcome, reply);
}

void Encode(const engine::Operation& operation, const engine::Outcome& outcome, ReplyData data,
            v1::GatedDeltaReply& reply) {
  EncodeOutput(operation, 0, outcome, data, *reply.mutable_out());
  if (operation.outputs().size() > 1) {
    EncodeOutput(operation, 1, outcome, data, *reply.mutable_state());
  }
  EncodeReports(outcome, reply);
}

void Encode(const engine::Operation& operation, const engine::Outcome& outcome, ReplyData data,
            v1::Result& result) {
  switch (result.operation_case()) {
    case v1::Result::kAttention:
      Encode(operation, outcome, data, *result.mutable_attention());
      break;
    case v1::Result::kSoftmax:
      Encode(operation, outcome, data, *result.mutable_softmax());
      break;
    case v1::Result::kGatedDelta:
      Encode(operation, outcome, data, *result.mutable_gated_delta());
      break;
    case v1::Result::kWriteCache:
      Encode(operation, outcome, data, *result.mutable_write_cache());
      break;
    case v1::Result::kReadCache:
      Encode(operation, outcome, data, *result.mutable_read_cache());
      break;
    case v1::Result::kTruncateCache:
      Encode(operation, outcome, data, *result.mutable_truncate_cache());
      break;
    case v1::Result::OPERATION_NOT_SET:
      break;
  }
}

}  // namespace attnd::rpc
