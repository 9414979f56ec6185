#include "client/cpp/operations.h"

#include <algorithm>
#include <limits>

#include "client/cpp/tensor_form.h"

namespace attnd::client_internal {
namespace {

// Room in a reply for all but its tensors.
constexpr double kReportBytes = 4096;
constexpr double kMaxValueSize = 576;

// An axis counted from the right, where the last is 1. Missing axes are 1.
double Axis(const v1::Tensor& tensor, int from_right) {
  const int axis = tensor.shape_size() - from_right;
  return axis < 0 ? 1 : static_cast<double>(tensor.shape(axis));
}

double AttentionReplyBytes(const v1::AttentionRequest& request) {
  const v1::Tensor& q = request.q();
  // With neither, only the cache knows the size. Guessing high at worst puts a large reply in
  // chunks.
  double value_size = request.has_v() ? Axis(request.v(), 1) : kMaxValueSize;
  if (request.has_value_size()) value_size = request.value_size();
  return Axis(q, 4) * Axis(q, 3) * Axis(q, 2) *
         (value_size * FloatBytes(q.dtype()) + (request.return_lse() ? 4 : 0));
}

double GatedDeltaReplyBytes(const v1::GatedDeltaRequest& request) {
  const v1::Tensor& q = request.q();
  const int head_axis = request.layout() == v1::LAYOUT_BHLD ? 3 : 2;
  const double tokens = Axis(q, 4) * Axis(q, 5 - head_axis);
  const double states =
      request.has_caches() ? 0 : std::max<double>(Axis(q, 4), request.lens_size());
  const double state_heads = std::max(Axis(request.k(), head_axis), Axis(request.v(), head_axis));
  const double out_heads = std::max(Axis(q, head_axis), state_heads);
  return Axis(request.v(), 1) *
         (tokens * out_heads * FloatBytes(q.dtype()) + states * state_heads * Axis(q, 1) * 4);
}

}  // namespace

double ReplyBytes(const v1::Call& call) {
  if (call.has_attention()) return AttentionReplyBytes(call.attention());
  if (call.has_softmax()) return static_cast<double>(call.softmax().x().data().size());
  if (call.has_gated_delta()) return GatedDeltaReplyBytes(call.gated_delta());
  return call.has_read_cache() ? std::numeric_limits<double>::infinity() : 0;
}

double LikelyReplyBytes(const v1::Call& call) {
  return call.has_read_cache() ? 16 << 20 : ReplyBytes(call);
}

bool FitsInMessages(const v1::Call& call) {
  return call.ByteSizeLong() <= kMaxMessageBytes &&
         ReplyBytes(call) + kReportBytes <= kMaxMessageBytes;
}

}  // namespace attnd::client_internal
