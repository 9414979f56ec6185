#include "server/rpc/messages/operations.h"

#include <optional>
#include <utility>

#include "server/ops/attention/operation.h"
#include "server/ops/gated_delta/operation.h"
#include "server/ops/softmax/operation.h"

namespace attnd::rpc {
namespace {

using google::protobuf::Message;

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

// Null if the reply has no such field.
template <typename Field>
Field* FieldOf(Message& reply, std::string_view name) {
  const auto* field = reply.GetDescriptor()->FindFieldByName(name);
  if (field == nullptr) return nullptr;
  return static_cast<Field*>(reply.GetReflection()->MutableMessage(&reply, field));
}

void EncodeStats(const Stats& stats, v1::Stats& stated) {
  stated.set_device(stats.device);
  stated.set_kernel(stats.kernel);
  stated.set_batch_size(stats.batch_size);
  stated.set_queue_seconds(stats.queue_seconds);
  stated.set_copy_seconds(stats.copy_seconds);
  stated.set_compute_seconds(stats.compute_seconds);
  stated.set_device_bytes(stats.device_bytes);
  stated.set_draining(stats.draining);
}

void EncodeVerification(const Verification& verification, v1::Verification& stated) {
  stated.set_relative_error(verification.relative_error);
  stated.set_max_absolute_error(verification.max_absolute_error);
  stated.set_tolerance(verification.tolerance);
  stated.set_passed(verification.passed);
  stated.set_rows_checked(verification.rows_checked);
  stated.set_rows_total(verification.rows_total);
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
    case v1::Call::kSelectCache:
      result.mutable_select_cache();
      return Decode(call.select_cache(), backend, token);
    case v1::Call::OPERATION_NOT_SET:
      break;
  }
  return Invalid("the call names no operation that this server has");
}

void Encode(const engine::Operation& operation, const Outcome& outcome, ReplyData data,
            Message& reply) {
  for (size_t i = 0; i < operation.outputs.size(); ++i) {
    EncodeOutput(operation, i, outcome, data,
                 *FieldOf<v1::Tensor>(reply, operation.outputs[i].name));
  }
  if (auto* stats = FieldOf<v1::Stats>(reply, "stats")) EncodeStats(outcome.stats, *stats);
  if (!outcome.verification) return;
  EncodeVerification(*outcome.verification, *FieldOf<v1::Verification>(reply, "verification"));
}

void Encode(const engine::Operation& operation, const Outcome& outcome, ReplyData data,
            v1::Result& result) {
  const auto* member = v1::Result::descriptor()->FindFieldByNumber(result.operation_case());
  Encode(operation, outcome, data, *v1::Result::GetReflection()->MutableMessage(&result, member));
}

}  // namespace attnd::rpc
