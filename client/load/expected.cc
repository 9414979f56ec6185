#include "client/load/expected.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <string>

#include "client/load/noise.h"
#include "kernels/reference/attention.h"
#include "kernels/reference/error_meter.h"
#include "kernels/reference/gated_delta.h"
#include "kernels/reference/softmax.h"

namespace attnd::load {
namespace {

// Elements that the reference may read for one request: some 10 ms.
constexpr int64_t kElementBudget = 1 << 20;
// With fewer elements, rounding alone could fail a right answer.
constexpr int64_t kMinElements = 1024;
constexpr int32_t kDeltaColumns = 16;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

// One from each of equal stretches of `total` rows, which hold `size` elements and cost `cost`
// each.
std::vector<int64_t> PickRows(int64_t total, int64_t size, int64_t cost, std::mt19937_64& random) {
  const int64_t count =
      std::min(total, std::max({kElementBudget / cost, CeilDiv(kMinElements, size), int64_t{4}}));
  std::vector<int64_t> rows(count);
  for (int64_t i = 0; i < count; ++i) {
    rows[i] = std::uniform_int_distribution(i * total / count, (i + 1) * total / count - 1)(random);
  }
  return rows;
}

// Noise makes every tensor one flat piece.
const char* DataOf(const absl::Cord& data) { return data.TryFlat().value().data(); }

// Tokens [first, first + count) of one head, laid out as a float32 tensor of that head alone.
std::vector<float> OneHead(const v1::Tensor& tensor, int64_t first, int64_t count, int64_t head) {
  const int64_t heads = tensor.shape(1);
  const auto size = static_cast<int32_t>(tensor.shape(2));
  const int64_t pitch = HeadPitch(DType::kFloat32, size);
  const char* data = DataOf(tensor.data());
  std::vector<float> rows(count * pitch);
  for (int64_t token = 0; token < count; ++token) {
    for (int64_t i = 0; i < size; ++i) {
      rows[token * pitch + i] =
          LoadFloat(KernelDType(tensor.dtype()), data, ((first + token) * heads + head) * size + i);
    }
  }
  return rows;
}

// Row `row` of q, counting tokens times heads, against `sequence`'s rows of k and v. Returns lse.
double Attend(const v1::Tensor& q, const v1::Tensor& k, const v1::Tensor& v, int64_t row,
              AttentionSequence sequence, std::vector<double>& out) {
  const int64_t head = row % q.shape(1);
  const int64_t kv_head = head / (q.shape(1) / k.shape(1));
  const auto size = static_cast<int32_t>(q.shape(2));
  const std::vector<float> query = OneHead(q, row / q.shape(1), 1, head);
  const std::vector<float> keys = OneHead(k, sequence.kv_row, sequence.kv_len, kv_head);
  const std::vector<float> values = OneHead(v, sequence.kv_row, sequence.kv_len, kv_head);
  sequence.kv_row = 0;
  sequence.scale = 1 / std::sqrt(static_cast<float>(size));
  out.resize(size);
  const AttentionShape shape = {DType::kFloat32, 1, 1, size, size};
  return reference::AttendRow({.shape = shape,
                               .q = query.data(),
                               .kv = shape.page().Views(keys.data(), values.data(), nullptr)},
                              sequence, 0, 0, out);
}

}  // namespace

Expected::Expected(const v1::AttentionRequest& request, std::mt19937_64& random)
    : out_{request.q().dtype(), std::ssize(request.q().data())} {
  const v1::Tensor& q = request.q();
  const v1::MaskList& masks = request.masks();
  const int64_t cost = 2 * q.shape(2) * std::ranges::max(request.q_lens());
  // The sequence of the current row, and where its tokens and mask start.
  int index = 0;
  int32_t first_token = 0;
  const char* mask = request.has_masks() ? DataOf(masks.data()) : nullptr;
  const auto mask_rows = [&] { return masks.shapes(3 * index + 1); };
  const auto mask_row_bytes = [&] {
    return ByteCount(KernelDType(masks.dtypes(index)), request.q_lens(index));
  };
  for (const int64_t row : PickRows(q.shape(0) * q.shape(1), q.shape(2), cost, random)) {
    for (; row / q.shape(1) >= first_token + request.q_lens(index); ++index) {
      first_token += request.q_lens(index);
      if (mask != nullptr) mask += mask_rows() * mask_row_bytes();
    }
    const auto query = static_cast<int32_t>(row / q.shape(1) - first_token);
    AttentionSequence sequence = {.kv_row = first_token,
                                  .kv_len = request.causal() ? query + 1 : request.q_lens(index)};
    if (mask != nullptr) {
      sequence.mask = {.data = mask + query % mask_rows() * mask_row_bytes(),
                       .dtype = KernelDType(masks.dtypes(index)),
                       .column_stride = 1};
    }
    Attend(q, request.k(), request.v(), row, sequence,
           out_.rows.emplace_back(row * q.shape(2)).values);
  }
}

Expected::Expected(const v1::AttentionRequest& step, const v1::WriteCacheRequest& context,
                   std::mt19937_64& random)
    : out_{step.q().dtype(), std::ssize(step.q().data())} {
  const v1::Tensor& q = step.q();
  const auto length = static_cast<int32_t>(context.k().shape(0));
  for (const int64_t head : PickRows(q.shape(1), q.shape(2), 2 * q.shape(2) * length, random)) {
    Row& row = out_.rows.emplace_back(head * q.shape(2));
    const double lse = Attend(q, context.k(), context.v(), head, {.kv_len = length}, row.values);
    row.weight = std::exp(Attend(q, step.k(), step.v(), head, {.kv_len = 1}, row.appended) - lse);
  }
}

Expected::Expected(const v1::SoftmaxRequest& request, std::mt19937_64& random)
    : out_{request.x().dtype(), std::ssize(request.x().data())} {
  const auto axis = [&](int index) { return static_cast<int32_t>(request.x().shape(index)); };
  SoftmaxProblem problem = {.dtype = KernelDType(request.x().dtype()),
                            .shape = {axis(0), axis(1), axis(2), axis(3)},
                            .x = DataOf(request.x().data())};
  problem.x_strides = DenseStrides(problem.shape);
  if (request.has_mask()) {
    const DType dtype = KernelDType(request.mask().dtype());
    const int64_t pitch = dtype == DType::kBool ? RoundUp(axis(3), 8) : axis(3);
    const int64_t rows = request.mask().shape(2);
    problem.mask = {.data = DataOf(request.mask().data()),
                    .dtype = dtype,
                    .batches = axis(0),
                    .batch_stride = rows * pitch,
                    .row_stride = rows == 1 ? 0 : pitch,
                    .column_stride = 1};
  }
  // Checking a line costs as much as computing it, and is done under load.
  for (const int64_t line : PickRows(problem.line_count(), axis(3), 64 * axis(3), random)) {
    Row& row = out_.rows.emplace_back(line * axis(3), std::vector<double>(axis(3)));
    reference::SoftmaxLine(problem, line, row.values);
  }
}

// Some columns of one head of one sequence, since no column depends on another.
Expected::Expected(const v1::GatedDeltaRequest& request, std::mt19937_64& random)
    : out_{request.v().dtype(), std::ssize(request.v().data())} {
  const auto pick = [&](int64_t count) { return static_cast<int32_t>(random() % count); };
  const auto heads = static_cast<int32_t>(request.v().shape(1));
  const auto size = static_cast<int32_t>(request.v().shape(2));
  const int32_t index = pick(request.lens_size());
  const int32_t length = request.lens(index);
  const int64_t first = std::reduce(request.lens().begin(), request.lens().begin() + index);
  const int32_t head = pick(heads);
  const int32_t count = std::min(size, kDeltaColumns);
  const reference::Columns columns = {.first = pick(size - count + 1), .count = count};

  const int64_t key_head = head / (heads / request.k().shape(1));
  const std::vector<float> q = OneHead(request.q(), first, length, key_head);
  const std::vector<float> k = OneHead(request.k(), first, length, key_head);
  const std::vector<float> v = OneHead(request.v(), first, length, head);
  const auto gate = [&](const v1::Tensor& tensor) {
    return Gate{.data = DataOf(tensor.data()) + sizeof(float) * (first * heads + head),
                .token_stride = heads};
  };
  std::vector<double> out(int64_t{length} * count);
  std::vector<double> state(int64_t{size} * count);
  reference::GatedDeltaHead({.shape = {DType::kFloat32, 1, 1, 1, size, size},
                             .q = q.data(),
                             .k = k.data(),
                             .v = v.data()},
                            {.length = length,
                             .scale = 1 / std::sqrt(static_cast<float>(size)),
                             .l2norm = true,
                             .g = gate(request.g()),
                             .beta = gate(request.beta())},
                            0, columns, out, state);

  const auto row_of = [&](const std::vector<double>& rows, int64_t row) {
    return std::vector(rows.begin() + row * count, rows.begin() + (row + 1) * count);
  };
  for (const int64_t token : PickRows(length, count, kElementBudget / 256, random)) {
    out_.rows.emplace_back(((first + token) * heads + head) * size + columns.first,
                           row_of(out, token));
  }
  const int64_t state_size = int64_t{size} * size;
  state_ = {v1::DTYPE_FLOAT32, int64_t{4} * request.lens_size() * heads * state_size};
  for (int64_t row = 0; row < size; ++row) {
    state_.rows.emplace_back(
        (int64_t{index} * heads + head) * state_size + row * size + columns.first,
        row_of(state, row));
  }
}

Verdict Expected::Check(const v1::Tensor& out, const v1::Tensor& state, int32_t steps) const {
  const double tolerance = Tolerance(KernelDType(out_.dtype));
  if (state_.rows.empty()) return Check(out_, out, steps, tolerance);
  const Verdict of_out = Check(out_, out, 0, 2 * tolerance);
  const Verdict of_state = Check(state_, state, 0, 2 * tolerance);
  return of_out.relative_error > of_state.relative_error ? of_out : of_state;
}

Verdict Expected::Check(const Rows& rows, const v1::Tensor& tensor, int32_t steps,
                        double tolerance) {
  if (tensor.dtype() != rows.dtype || std::ssize(tensor.data()) != rows.bytes) return {kInfinity};
  const DType dtype = KernelDType(rows.dtype);
  ErrorMeter meter(dtype);
  std::string got;
  for (const Row& row : rows.rows) {
    absl::CopyCordToString(tensor.data().Subcord(ByteCount(dtype, row.start),
                                                 ByteCount(dtype, std::ssize(row.values))),
                           &got);
    const double weight = steps * row.weight;
    for (int64_t i = 0; i < std::ssize(row.values); ++i) {
      const double appended = steps == 0 ? 0 : weight * row.appended[i];
      meter.Add(LoadFloat(dtype, got.data(), i), (row.values[i] + appended) / (1 + weight));
    }
  }
  const Verification report = meter.Report(tolerance, 0, 0);
  return {std::isnan(report.relative_error) ? kInfinity : report.relative_error, report.passed};
}

}  // namespace attnd::load
