#include "tests/support/oracle.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "kernels/reference/attention.h"

namespace attnd::testing {
namespace {

DType KernelDType(int dtype) {
  if (dtype == v1::DTYPE_FLOAT32) return DType::kFloat32;
  if (dtype == v1::DTYPE_FLOAT16) return DType::kFloat16;
  return dtype == v1::DTYPE_BFLOAT16 ? DType::kBFloat16 : DType::kBool;
}

// The tensor as [rows, heads, pitch].
std::string LayOut(const v1::Tensor& tensor, v1::Layout layout, int64_t pitch) {
  const Axes axes(tensor, layout);
  const int64_t element = ByteCount(KernelDType(tensor.dtype()), 1);
  const std::string source(tensor.data());
  std::string target(axes.rows() * axes.heads * pitch * element, '\0');
  for (int64_t i = 0; i < axes.rows() * axes.heads; ++i) {
    source.copy(&target[i * pitch * element], axes.size * element,
                axes.HeadIndex(i / axes.heads, i % axes.heads) * axes.size * element);
  }
  return target;
}

// A mask read in place, with the strides of the wire format.
Mask WireMask(int dtype, Shape shape, const char* data) {
  std::array<int64_t, 4> sizes = {1, 1, 1, 1};
  std::ranges::copy_backward(shape, sizes.end());
  const auto [batches, heads, rows, columns] = sizes;
  const int64_t row_pitch = dtype == v1::DTYPE_BOOL ? RoundUp(columns, 8) : columns;
  return {.data = data,
          .dtype = KernelDType(dtype),
          .batches = static_cast<int32_t>(batches),
          .heads = static_cast<int32_t>(heads),
          .batch_stride = heads * rows * row_pitch,
          .head_stride = rows * row_pitch,
          .row_stride = rows == 1 ? 0 : row_pitch,
          .column_stride = columns == 1 ? 0 : 1};
}

// The options that all sequences of a request share.
AttentionSequence SharedOptions(const Request& request, int32_t key_size) {
  const int32_t right = request.has_window_right() ? request.window_right() : kUnbounded;
  return {
      .window_left = request.has_window_left() ? request.window_left() : kUnbounded,
      .window_right = request.causal() ? 0 : right,
      .scale = request.has_scale() ? request.scale() : static_cast<float>(1 / std::sqrt(key_size)),
      .softcap = request.softcap(),
      .max_bias = request.max_bias(),
      .alibi_slopes = request.alibi_slopes().empty() ? nullptr : request.alibi_slopes().data(),
      .sinks = request.sinks().empty() ? nullptr : request.sinks().data()};
}

}  // namespace

Oracle::Oracle(const Request& request) {
  const Axes q(request.q(), request.layout());
  const Axes v(request.v(), request.layout());
  batch_.shape = {.dtype = KernelDType(request.q().dtype()),
                  .q_heads = static_cast<int32_t>(q.heads),
                  .kv_heads = static_cast<int32_t>(v.heads),
                  .key_size = static_cast<int32_t>(q.size),
                  .value_size = static_cast<int32_t>(v.size)};
  q_ = LayOut(request.q(), request.layout(), batch_.shape.key_pitch());
  k_ = LayOut(request.k(), request.layout(), batch_.shape.key_pitch());
  v_ = LayOut(request.v(), request.layout(), batch_.shape.value_pitch());
  batch_.q = q_.data();
  batch_.k = k_.data();
  batch_.v = v_.data();
  AddSequences(request);
  AddMasks(request);
}

void Oracle::AddSequences(const Request& request) {
  const Axes q(request.q(), request.layout());
  const Axes k(request.k(), request.layout());
  const bool packed = request.layout() == v1::LAYOUT_PACKED;
  std::vector<int32_t> q_lens(request.q_lens().begin(), request.q_lens().end());
  std::vector<int32_t> kv_lens(request.kv_lens().begin(), request.kv_lens().end());
  if (kv_lens.empty()) kv_lens = q_lens;
  if (q_lens.empty()) q_lens.assign(q.batch, static_cast<int32_t>(q.length));
  if (kv_lens.empty()) kv_lens.assign(q.batch, static_cast<int32_t>(k.length));

  sequence_of_row_.assign(q.rows(), -1);
  AttentionSequence sequence = SharedOptions(request, batch_.shape.key_size);
  for (int32_t i = 0; i < std::ssize(q_lens); ++i) {
    sequence.q_len = q_lens[i];
    sequence.kv_len = kv_lens[i];
    sequence.q_offset = request.q_offsets().empty()
                            ? kv_lens[i] - q_lens[i]
                            : request.q_offsets(i % request.q_offsets_size());
    sequence.mask_batch = i;
    sequences_.push_back(sequence);
    std::fill_n(sequence_of_row_.begin() + sequence.q_row, sequence.q_len, i);
    sequence.q_row += packed ? q_lens[i] : static_cast<int32_t>(q.length);
    if (packed || k.batch > 1)
      sequence.kv_row += packed ? kv_lens[i] : static_cast<int32_t>(k.length);
  }
}

void Oracle::AddMasks(const Request& request) {
  if (request.has_mask()) {
    mask_data_ = std::string(request.mask().data());
    const Mask mask = WireMask(request.mask().dtype(), request.mask().shape(), mask_data_.data());
    for (AttentionSequence& sequence : sequences_) sequence.mask = mask;
    return;
  }
  const v1::MaskList& list = request.masks();
  mask_data_ = std::string(list.data());
  std::vector<Mask> masks;
  const char* data = mask_data_.data();
  for (int i = 0; i < list.dtypes_size(); ++i) {
    masks.push_back(WireMask(list.dtypes(i),
                             {list.shapes(3 * i), list.shapes(3 * i + 1), list.shapes(3 * i + 2)},
                             data));
    data += ByteCount(masks.back().dtype, masks.back().batch_stride);
  }
  for (int i = 0; i < list.indices_size(); ++i) {
    if (list.indices(i) >= 0) sequences_[i].mask = masks[list.indices(i)];
  }
}

double Oracle::Attend(int64_t row, int32_t head, std::span<double> out) const {
  if (sequence_of_row_[row] < 0) {
    std::ranges::fill(out, 0);
    return -kInf;
  }
  const AttentionSequence& sequence = sequences_[sequence_of_row_[row]];
  return reference::AttendRow(batch_, sequence, static_cast<int32_t>(row - sequence.q_row), head,
                              out);
}

}  // namespace attnd::testing
