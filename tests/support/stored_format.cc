#include "tests/support/stored_format.h"

#include <string>
#include <vector>

#include "attnd/tensor.h"
#include "kernels/coding.h"

namespace attnd::testing {
namespace {

v1::Tensor Encoded(const v1::Tensor& floats) {
  const auto size = static_cast<int32_t>(floats.shape(2));
  const DType dtype = KernelDType(floats.dtype());
  const std::string source(floats.data());
  std::vector<std::byte> codes(floats.shape(0) * floats.shape(1) * CodedHeadBytes(size));
  for (int64_t i = 0; i < floats.shape(0) * floats.shape(1); ++i) {
    std::byte* head = &codes[i * CodedHeadBytes(size)];
    EncodeHead(dtype, &source[ByteCount(dtype, i * size)], size, head, head + RoundUp(size, 8));
  }
  return CopyTensor(v1::DTYPE_CODES, {floats.shape(0), floats.shape(1), CodedHeadBytes(size)},
                    codes);
}

v1::Tensor EncodedAndDecoded(const v1::Tensor& floats) {
  const auto size = static_cast<int32_t>(floats.shape(2));
  const std::string codes(Encoded(floats).data());
  std::vector<float> head(RoundUp(size, 8));
  std::vector<float> values;
  for (size_t at = 0; at < codes.size(); at += CodedHeadBytes(size)) {
    const auto* coded = reinterpret_cast<const std::byte*>(&codes[at]);
    DecodeHead(coded, coded + head.size(), head);
    values.insert(values.end(), head.begin(), head.begin() + size);
  }
  return TensorFromFloats(v1::DTYPE_FLOAT32, floats.shape(), values);
}

v1::Tensor FirstColumns(const v1::Tensor& tensor, int64_t size) {
  const std::vector<float> all = Floats(tensor);
  std::vector<float> values;
  for (auto head = all.begin(); head != all.end(); head += tensor.shape(2)) {
    values.insert(values.end(), head, head + size);
  }
  return TensorFromFloats(tensor.dtype(), {tensor.shape(0), tensor.shape(1), size}, values);
}

}  // namespace

HostLayer StoredFormat::Values(const HostLayer& sent) const {
  HostLayer seen = sent;
  if (key_bits != 0) seen.k = EncodedAndDecoded(sent.k);
  if (latent) {
    seen.v = FirstColumns(seen.k, sent.v.shape(2));
  } else if (value_bits != 0) {
    seen.v = EncodedAndDecoded(sent.v);
  }
  return seen;
}

::testing::AssertionResult StoredFormat::IsStored(const absl::StatusOr<v1::ReadCacheReply>& read,
                                                  const HostLayer& sent, int32_t first) const {
  const v1::Tensor k = key_bits != 0 ? Encoded(sent.k) : sent.k;
  if (!read.ok() || !latent)
    return Holds(read, {k, value_bits != 0 ? Encoded(sent.v) : sent.v}, first);
  if (read->has_v()) return ::testing::AssertionFailure() << "a latent layer has v";
  v1::ReadCacheReply twice = *read;
  *twice.mutable_v() = read->k();
  return Holds(twice, {k, k}, first);
}

v1::WriteCacheRequest WriteBack(const v1::ReadCacheReply& read, const v1::LayerInfo& layer) {
  v1::WriteCacheRequest write;
  const auto describe = [&](v1::CodedHeads* coded, int32_t size) {
    coded->set_dtype(layer.dtype());
    coded->set_size(size);
  };
  *write.mutable_k() = read.k();
  if (read.k().dtype() == v1::DTYPE_CODES) describe(write.mutable_k_coded(), layer.key_size());
  if (read.v().dtype() == v1::DTYPE_CODES) describe(write.mutable_v_coded(), layer.value_size());
  if (layer.latent()) {
    write.set_value_size(layer.value_size());
  } else {
    *write.mutable_v() = read.v();
  }
  write.set_first_position(layer.first_kept());
  return write;
}

v1::SelectCacheRequest Selecting(int32_t start, const std::vector<int32_t>& positions) {
  v1::SelectCacheRequest request;
  request.add_starts(start);
  Assign(request.mutable_positions(), positions);
  return request;
}

void Select(HostLayer& layer, int32_t start, std::span<const int32_t> positions) {
  const HostLayer whole = layer;
  layer.Truncate(start);
  for (const int32_t position : positions) {
    AppendRows(layer.k, Rows(whole.k, position, 1));
    AppendRows(layer.v, Rows(whole.v, position, 1));
  }
}

}  // namespace attnd::testing
