#include "server/rpc/messages/operations.h"

#include <optional>
#include <utility>

#include "server/ops/attention/operation.h"
#include "server/ops/gated_delta/operation.h"
#include "server/ops/softmax/operation.h"

namespace attnd::rpc {
namespace {

template <typename Request, typename Header>
absl::Status AddHeadsAndCaches(const Request& request, uint64_t token, Header& header,
                               DecodedCall& call) {
  if (request.has_caches()) header.caches = DecodeCaches(request, token);
  ABSL_RETURN_IF_ERROR(AddInput("q", request.q(), header.q, call));
  ABSL_RETURN_IF_ERROR(AddInput("k", request.k(), header.k, call));
  return AddInput("v", request.v(), header.v, call);
}

absl::StatusOr<ops::MaskListSpec> DecodeMaskList(const v1::MaskList& masks) {
  ops::MaskListSpec spec{.indices = ToVector(masks.indices()), .shapes = ToVector(masks.shapes())};
  for (const int dtype : masks.dtypes()) {
    ABSL_ASSIGN_OR_RETURN(spec.dtypes.emplace_back(), DecodeDType("an entry of masks", dtype));
  }
  return spec;
}

}  // namespace

absl::StatusOr<DecodedCall> Decode(const v1::AttentionRequest& request, ops::Backend& backend,
                                   uint64_t token) {
  DecodedCall call;
  ops::AttentionHeader header;
  ABSL_RETURN_IF_ERROR(AddHeadsAndCaches(request, token, header, call));
  ABSL_RETURN_IF_ERROR(AddInput("mask", request.mask(), header.mask, call));
  if (request.has_masks()) {
    ABSL_ASSIGN_OR_RETURN(header.masks, DecodeMaskList(request.masks()));
    call.data.push_back(&request.masks().data());
  }
  ABSL_ASSIGN_OR_RETURN(const ops::Layout layout, DecodeLayout(request.layout()));
  header.options = ops::AttentionOptions::Of(request, layout);
  ABSL_ASSIGN_OR_RETURN(
      call.operation,
      ops::MakeAttention(std::move(header), backend.engine.limits(), &backend.caches));
  return call;
}

absl::StatusOr<DecodedCall> Decode(const v1::SoftmaxRequest& request, ops::Backend& backend,
                                   uint64_t /*token*/) {
  DecodedCall call;
  ops::SoftmaxHeader header{.options = {.max_bias = request.max_bias(),
                                        .sinks = ToVector(request.sinks()),
                                        .verify = request.verify()}};
  ABSL_RETURN_IF_ERROR(AddInput("x", request.x(), header.x, call));
  ABSL_RETURN_IF_ERROR(AddInput("mask", request.mask(), header.mask, call));
  if (request.has_scale()) header.options.scale = request.scale();
  if (request.has_axis()) header.options.axis = request.axis();
  ABSL_ASSIGN_OR_RETURN(call.operation,
                        ops::MakeSoftmax(std::move(header), backend.engine.limits()));
  return call;
}

absl::StatusOr<DecodedCall> Decode(const v1::GatedDeltaRequest& request, ops::Backend& backend,
                                   uint64_t token) {
  DecodedCall call;
  ops::GatedDeltaHeader header{.options = {.lens = ToVector(request.lens()),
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
      call.operation,
      ops::MakeGatedDelta(std::move(header), backend.engine.limits(), &backend.caches));
  return call;
}

absl::StatusOr<DecodedCall> Decode(const v1::Call& call, ops::Backend& backend, v1::Result& result,
                                   uint64_t token) {
  switch (call.operation_case()) {
    case v1::Call::kAttention:
      result.mutable_attention();
      return Decode(call.attention(), backend, token);
    case v1::Call::kSoftmax:
      result.mutable_softmax();
      return Decode(call.softmax(), backend, token);
    case v1::Call::kGatedDelta:
      result.mutable_gated_delta();
      return Decode(call.gated_delta(), backend, token);
    case v1::Call::kWriteCache:
      result.mutable_write_cache();
      return Decode(call.write_cache(), backend, token);
    case v1::Call::kReadCache:
      result.mutable_read_cache();
      return Decode(call.read_cache(), backend, token);
    case v1::Call::kTruncateCache:
      result.mutable_truncate_cache();
      return Decode(call.truncate_cache(), backend, token);
    case v1::Call::OPERATION_NOT_SET:
      break;
  }
  return Invalid("the call names no operation that this server has");
}

void Encode(const engine::Operation& operation, const Outcome& outcome, ReplyData data,
            v1::AttentionReply& reply) {
  EncodeOutput(operation, 0, outcome, data, *reply.mutable_out());
  if (operation.outputs.size() > 1) {
    EncodeOutput(operation, 1, outcome, data, *reply.mutable_lse());
  }
  EncodeReports(outcome, reply);
}

void Encode(const engine::Operation& operation, const Outcome& outcome, ReplyData data,
            v1::SoftmaxReply& reply) {
  EncodeOutput(operation, 0, outcome, data, *reply.mutable_out());
  EncodeReports(outcome, reply);
}

void Encode(const engine::Operation& operation, const Outcome& outcome, ReplyData data,
            v1::GatedDeltaReply& reply) {
  EncodeOutput(operation, 0, outcome, data, *reply.mutable_out());
  if (operation.outputs.size() > 1) {
    EncodeOutput(operation, 1, outcome, data, *reply.mutable_state());
  }
  EncodeReports(outcome, reply);
}

void Encode(const engine::Operation& operation, const Outcome& outcome, ReplyData data,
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
