#include "tests/support/oracle.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <thread>

#include "kernels/reference/attention.h"
#include "kernels/reference/gated_delta.h"
#include "kernels/reference/softmax.h"

namespace attnd::testing {
namespace {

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

void InParallel(int64_t count, absl::FunctionRef<void(int64_t)> visit) {
  std::atomic<int64_t> next = 0;
  std::vector<std::jthread> threads(
      std::min<int64_t>(count, std::clamp(std::thread::hardware_concurrency(), 1U, 16U)));
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      for (int64_t i = next++; i < count; i = next++) visit(i);
    });
  }
}

// A gate as [rows, heads, size], which `storage` keeps, from row `row` on.
Gate GateFrom(const v1::Tensor& tensor, v1::Layout layout, const std::string& storage,
              int64_t row) {
  if (storage.empty()) return {};
  const Axes axes(tensor, layout);
  const DType dtype = KernelDType(tensor.dtype());
  return {.data = storage.data() + ByteCount(dtype, row * axes.heads * axes.size),
          .dtype = dtype,
          .token_stride = static_cast<int32_t>(axes.heads * axes.size),
          .head_stride = static_cast<int32_t>(axes.heads == 1 ? 0 : axes.size)};
}

// Each sequence's first row, as Axes counts rows, its length, its first mask bit and its options.
std::vector<GatedDeltaSequence> SequencesOf(const v1::GatedDeltaRequest& request) {
  const Axes q(request.q(), request.layout());
  std::vector<int32_t> lens(request.lens().begin(), request.lens().end());
  if (lens.empty()) lens.assign(q.batch, static_cast<int32_t>(q.length));
  std::vector<GatedDeltaSequence> sequences;
  GatedDeltaSequence sequence = {
      .scale = request.has_scale() ? request.scale() : static_cast<float>(1 / std::sqrt(q.size)),
      .l2norm = request.l2norm(),
      .delta = !request.has_delta() || request.delta()};
  const bool packed = request.layout() == v1::LAYOUT_PACKED;
  for (const int32_t length : lens) {
    sequence.length = length;
    sequences.push_back(sequence);
    sequence.row += packed ? length : static_cast<int32_t>(q.length);
    sequence.first_mask_bit += packed ? length : RoundUp(q.length, 8);
  }
  return sequences;
}

}  // namespace

Oracle::Oracle(const Request& request) {
  const Axes q(request.q(), request.layout());
  const Axes v(request.v(), request.layout());
  batch_.shape = {.dtype = KernelDType(request.q().dtype()),
                  .q_heads = static_cast<int32_t>(q.heads),
                  .kv_heads = static_cast<int32_t>(v.heads),
                  .key_size = static_cast<int32_t>(q.size),
                  .value_size = static_cast<int32_t>(v.size),
                  .format = {KernelDType(request.k().dtype()), KernelDType(request.v().dtype())}};
  q_ = LayOut(request.q(), request.layout(), batch_.shape.key_pitch());
  k_ = LayOut(request.k(), request.layout(),
              HeadPitch(batch_.shape.format.key_dtype, batch_.shape.key_size));
  v_ = LayOut(request.v(), request.layout(),
              HeadPitch(batch_.shape.format.value_dtype, batch_.shape.value_size));
  batch_.q = q_.data();
  batch_.kv = batch_.shape.page().Views(k_.data(), v_.data(), nullptr);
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

std::vector<double> ExpectedOut(const v1::SoftmaxRequest& request) {
  const std::string x(request.x().data());
  const std::string mask(request.mask().data());
  std::array<int32_t, 4> sizes = {1, 1, 1, 1};
  std::ranges::copy_backward(request.x().shape(), sizes.end());
  const int axis = request.has_axis() ? request.axis() : -1;
  SoftmaxProblem problem = {
      .dtype = KernelDType(request.x().dtype()),
      .axis = static_cast<SoftmaxAxis>(axis < 0 ? 4 + axis : 4 - request.x().shape_size() + axis),
      .shape = {sizes[0], sizes[1], sizes[2], sizes[3]},
      .scale = request.has_scale() ? request.scale() : 1,
      .max_bias = request.max_bias(),
      .x = x.data(),
      .sinks = request.sinks().empty() ? nullptr : request.sinks().data()};
  problem.x_strides = DenseStrides(problem.shape);
  if (request.has_mask()) {
    problem.mask = WireMask(request.mask().dtype(), request.mask().shape(), mask.data());
  }
  std::vector<double> out(ElementCount(request.x().shape()));
  InParallel(out.empty() ? 0 : problem.line_count(), [&](int64_t index) {
    std::vector<double> line(problem.line_length());
    reference::SoftmaxLine(problem, index, line);
    const SoftmaxIndex start = problem.LineStart(index);
    for (int32_t i = 0; i < problem.line_length(); ++i) {
      out[Offset(start.With(problem.axis, i), problem.x_strides)] = line[i];
    }
  });
  return out;
}

GatedDeltaResult ExpectedResult(const v1::GatedDeltaRequest& request) {
  const v1::Layout layout = request.layout();
  Axes out(request.q(), layout);
  const Axes v(request.v(), layout);
  const GatedDeltaShape shape = {
      .dtype = KernelDType(request.q().dtype()),
      .q_heads = static_cast<int32_t>(out.heads),
      .k_heads = static_cast<int32_t>(Axes(request.k(), layout).heads),
      .v_heads = static_cast<int32_t>(v.heads),
      .key_size = static_cast<int32_t>(out.size),
      .value_size = static_cast<int32_t>(v.size),
      .gate_per_channel = request.g().shape_size() == request.q().shape_size()};
  out.heads = shape.out_heads();
  const std::string q_rows = LayOut(request.q(), layout, shape.key_pitch());
  const std::string k_rows = LayOut(request.k(), layout, shape.key_pitch());
  const std::string v_rows = LayOut(request.v(), layout, shape.value_pitch());
  const std::string g =
      request.has_g() ? LayOut(request.g(), layout, Axes(request.g(), layout).size) : "";
  const std::string beta = request.has_beta() ? LayOut(request.beta(), layout, 1) : "";
  const std::string mask(request.token_mask().data());
  const auto initial =
      request.has_initial_state() ? Floats(request.initial_state()) : std::vector<float>();
  const std::vector<GatedDeltaSequence> sequences = SequencesOf(request);

  GatedDeltaResult result = {
      .out_shape = {request.v().shape().begin(), request.v().shape().end()},
      .state_shape = {std::ssize(sequences), shape.state_heads(), shape.key_size, v.size}};
  *(result.out_shape.end() - (out.heads_first ? 3 : 2)) = out.heads;
  result.out.resize(ElementCount(result.out_shape));
  result.state.resize(ElementCount(result.state_shape));
  InParallel(std::ssize(sequences) * out.heads, [&](int64_t index) {
    GatedDeltaSequence sequence = sequences[index / out.heads];
    const auto head = static_cast<int32_t>(index % out.heads);
    const int64_t first_state = index / out.heads * shape.state_heads() * shape.state_size();
    sequence.g = GateFrom(request.g(), layout, g, sequence.row);
    sequence.beta = GateFrom(request.beta(), layout, beta, sequence.row);
    if (!mask.empty()) sequence.token_mask = reinterpret_cast<const uint8_t*>(mask.data());
    if (!initial.empty()) sequence.initial_state = &initial[first_state];
    std::vector<double> rows(sequence.length * v.size);
    std::vector<double> state(shape.state_size());
    reference::GatedDeltaHead(
        {.shape = shape, .q = q_rows.data(), .k = k_rows.data(), .v = v_rows.data()}, sequence,
        head, {.count = shape.value_size}, rows, state);
    for (int64_t token = 0; token < sequence.length; ++token) {
      std::copy_n(&rows[token * v.size], v.size,
                  &result.out[out.HeadIndex(sequence.row + token, head) * v.size]);
    }
    if (!shape.OwnsState(head)) return;
    std::ranges::copy(
        state, &result.state[first_state + shape.HeadOf(head, shape.state_heads()) * state.size()]);
  });
  return result;
}

}  // namespace attnd::testing
