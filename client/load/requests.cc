#include "client/load/requests.h"

#include "client/load/workload.h"

namespace attnd::load {
namespace {

v1::DType DTypeOf(const Kind& kind) {
  if (kind.dtype() == "float32") return v1::DTYPE_FLOAT32;
  return kind.dtype() == "float16" ? v1::DTYPE_FLOAT16 : v1::DTYPE_BFLOAT16;
}

v1::DType MaskDType(const Kind& kind) {
  return kind.mask() == "bias" ? DTypeOf(kind) : v1::DTYPE_BOOL;
}

template <typename... Tensors>
int64_t BytesOf(const Tensors&... tensors) {
  return (std::ssize(tensors.data()) + ...);
}

// Returns their sum.
int64_t DrawLengths(const Kind& kind, Noise& noise, google::protobuf::RepeatedField<int32_t>& out) {
  int64_t tokens = 0;
  for (int32_t i = 0; i < kind.sequences(); ++i) {
    out.Add(DrawLength(kind, noise.random()));
    tokens += out[i];
  }
  return tokens;
}

v1::Tensor Heads(const Kind& kind, Noise& noise, int64_t tokens, int64_t heads) {
  return noise.Tensor(DTypeOf(kind), {tokens, heads, kind.head_size()});
}

void AddQkv(const Kind& kind, Noise& noise, Drawn<v1::AttentionRequest>& drawn) {
  v1::AttentionRequest& request = drawn.request;
  *request.mutable_q() = Heads(kind, noise, drawn.tokens, kind.heads());
  *request.mutable_k() = Heads(kind, noise, drawn.tokens, kind.kv_heads());
  *request.mutable_v() = Heads(kind, noise, drawn.tokens, kind.kv_heads());
  drawn.bytes = BytesOf(request.q(), request.k(), request.v(), request.masks());
}

void AddMasks(const Kind& kind, Noise& noise, v1::AttentionRequest& request) {
  v1::MaskList& masks = *request.mutable_masks();
  int64_t bytes = 0;
  for (const int32_t length : request.q_lens()) {
    const int32_t rows = kind.mask() == "keys" ? 1 : length;
    masks.add_indices(masks.dtypes_size());
    masks.add_dtypes(MaskDType(kind));
    for (const int32_t axis : {1, rows, length}) masks.add_shapes(axis);
    bytes += rows * ByteCount(KernelDType(MaskDType(kind)), length);
  }
  masks.set_data(noise.Bytes(MaskDType(kind), bytes));
}

}  // namespace

Drawn<v1::AttentionRequest> DrawAttention(const Kind& kind, Noise& noise) {
  Drawn<v1::AttentionRequest> drawn;
  drawn.tokens = DrawLengths(kind, noise, *drawn.request.mutable_q_lens());
  drawn.request.set_causal(kind.causal());
  if (kind.mask() != "none") AddMasks(kind, noise, drawn.request);
  AddQkv(kind, noise, drawn);
  return drawn;
}

Drawn<v1::SoftmaxRequest> DrawSoftmax(const Kind& kind, Noise& noise) {
  const int64_t columns = DrawLength(kind, noise.random());
  v1::SoftmaxRequest request;
  *request.mutable_x() =
      noise.Tensor(DTypeOf(kind), {kind.sequences(), kind.heads(), kind.rows(), columns});
  if (kind.mask() != "none") {
    const int64_t rows = kind.mask() == "keys" ? 1 : kind.rows();
    *request.mutable_mask() = noise.Tensor(MaskDType(kind), {kind.sequences(), 1, rows, columns});
  }
  return {request, int64_t{kind.sequences()} * kind.rows(), BytesOf(request.x(), request.mask())};
}

Drawn<v1::GatedDeltaRequest> DrawGatedDelta(const Kind& kind, Noise& noise) {
  v1::GatedDeltaRequest request;
  const int64_t tokens = DrawLengths(kind, noise, *request.mutable_lens());
  *request.mutable_q() = Heads(kind, noise, tokens, kind.kv_heads());
  *request.mutable_k() = Heads(kind, noise, tokens, kind.kv_heads());
  *request.mutable_v() = Heads(kind, noise, tokens, kind.heads());
  *request.mutable_g() =
      noise.Tensor(v1::DTYPE_FLOAT32, {tokens, kind.heads()}, Noise::Values::kLogDecay);
  *request.mutable_beta() =
      noise.Tensor(v1::DTYPE_FLOAT32, {tokens, kind.heads()}, Noise::Values::kFraction);
  request.set_l2norm(true);
  return {request, tokens,
          BytesOf(request.q(), request.k(), request.v(), request.g(), request.beta())};
}

v1::WriteCacheRequest DrawContext(const Kind& kind, Noise& noise) {
  const int64_t tokens = DrawLength(kind, noise.random());
  v1::WriteCacheRequest request;
  *request.mutable_k() = Heads(kind, noise, tokens, kind.kv_heads());
  *request.mutable_v() = Heads(kind, noise, tokens, kind.kv_heads());
  return request;
}

Drawn<v1::AttentionRequest> DrawStep(const Kind& kind, Noise& noise) {
  Drawn<v1::AttentionRequest> drawn{.tokens = 1};
  drawn.request.set_causal(true);
  AddQkv(kind, noise, drawn);
  return drawn;
}

}  // namespace attnd::load
