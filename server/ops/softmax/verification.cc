// Recomputes lines of `out` with the float64 reference, from the request's own bytes.
#include <cstddef>
#include <functional>
#include <span>
#include <vector>

#include "absl/status/status_macros.h"
#include "kernels/reference/kernels.h"
#include "kernels/reference/softmax.h"
#include "server/device/byte_source.h"
#include "server/ops/common/row_sample.h"
#include "server/ops/common/score_rounding.h"
#include "server/ops/softmax/request.h"

namespace attnd::ops {
namespace {

// Finding a line in the payloads, and each of its elements if they are not adjacent.
constexpr double kSecondsPerRead = 1e-7;

double LineSeconds(const SoftmaxProblem& problem) {
  const int32_t reads = problem.axis == SoftmaxAxis::kColumn ? 1 : problem.line_length();
  return reference::Softmax().Traits(problem).seconds / static_cast<double>(problem.line_count()) +
         kSecondsPerRead * reads;
}

// Elements of a tensor in a payload. `first` and `stride` count elements from its byte `start`.
struct Line {
  DType dtype;
  int64_t start;
  int64_t first;
  int64_t stride;
  int64_t count;

  // Makes them adjacent in `elements`.
  void Read(ByteSource& payload, std::vector<std::byte>& elements) const {
    const int bits = BitsPerElement(dtype);
    elements.assign(ByteCount(dtype, count), std::byte{0});
    if (stride == 1 && first * bits % 8 == 0) {
      payload.Read(start + first * bits / 8, elements);
      return;
    }
    for (int64_t i = 0; i < count; ++i) {
      const int64_t bit = (first + i * stride) * bits;
      if (dtype == DType::kBool) {
        std::byte byte{};
        payload.Read(start + bit / 8, {&byte, 1});
        elements[i / 8] |= (byte >> bit % 8 & std::byte{1}) << i % 8;
      } else {
        payload.Read(start + bit / 8, std::span(elements).subspan(i * bits / 8, bits / 8));
      }
    }
  }
};

// A mask whose strides lead every line to that which starts `at`, which it reads into `elements`.
Mask LoadMaskLine(const MaskTensor& tensor, const SoftmaxProblem& problem, const SoftmaxIndex& at,
                  ByteSource& payload, std::vector<std::byte>& elements) {
  const Mask& mask = problem.mask;
  const SoftmaxIndex shape = {tensor.batches, tensor.heads, tensor.rows, tensor.columns};
  const SoftmaxStrides strides = {mask.batch_stride, mask.head_stride, mask.row_stride,
                                  mask.column_stride};
  const Line line{mask.dtype, tensor.start, problem.MaskIndex(at), strides.Along(problem.axis),
                  shape.Along(problem.axis)};
  line.Read(payload, elements);
  const auto [batch, head, row, column] =
      SoftmaxStrides().With(problem.axis, line.count > 1 ? 1 : 0);
  return {elements.data(), mask.dtype, mask.batches, mask.heads, batch, head, row, column};
}

// Shows the reference one line at a time, in a problem whose strides lead every line to it.
absl::StatusOr<Verification> VerifySoftmax(const ValidSoftmax& softmax, const RowSample& sample,
                                           const absl::Cord& payload, const absl::Cord& reply,
                                           engine::Verifier::StillWanted still_wanted) {
  const SoftmaxProblem problem = softmax.ForKernel();
  SoftmaxProblem one_line = problem;
  one_line.x_strides = SoftmaxStrides().With(problem.axis, 1);
  ByteSource inputs(payload);
  ByteSource outputs(reply);
  std::vector<std::byte> x;
  std::vector<std::byte> mask;
  std::vector<std::byte> out;
  std::vector<double> expected(problem.line_length());
  ErrorMeter meter(problem.dtype);
  for (int64_t checked = 0; checked < sample.size(); ++checked) {
    ABSL_RETURN_IF_ERROR(still_wanted());
    const auto index = static_cast<uint32_t>(sample[checked]);
    const SoftmaxIndex at = problem.LineStart(index);
    const Line line{problem.dtype, 0, Offset(at, problem.x_strides),
                    problem.x_strides.Along(problem.axis), problem.line_length()};
    line.Read(inputs, x);
    line.Read(outputs, out);
    one_line.x = x.data();
    if (softmax.mask) one_line.mask = LoadMaskLine(*softmax.mask, problem, at, inputs, mask);
    reference::SoftmaxLine(one_line, index, expected);

    const auto score_at = [&](int32_t i) {
      return reference::SoftmaxScore(one_line, at.With(problem.axis, i));
    };
    const ScoreRounding rounding(problem.line_length(), score_at, {problem.Sink(at.head)}, 1);
    for (int32_t i = 0; i < problem.line_length(); ++i) {
      meter.Add(
          LoadFloat(line.dtype, out.data(), i), expected[i],
          rounding.matters() ? rounding.Weight(score_at(i)) : Interval{expected[i], expected[i]});
    }
  }
  return meter.Report(Tolerance(problem.dtype), sample.size(), problem.line_count());
}

}  // namespace

engine::Verifier SoftmaxVerifier(const ValidSoftmax& softmax) {
  if (softmax.bytes() == 0) {
    return {.run = [&](auto&&...) { return ErrorMeter().Report(Tolerance(softmax.dtype), 0, 0); }};
  }
  const SoftmaxProblem problem = softmax.ForKernel();
  const double seconds = LineSeconds(problem);
  const RowSample sample(problem.line_count(), seconds * static_cast<double>(problem.line_count()));
  return {.seconds = seconds * static_cast<double>(sample.size()),
          // One line: x, out and the mask in float32 at most, and the expected out in float64.
          .host_bytes = int64_t{20} * problem.line_length(),
          .run = std::bind_front(VerifySoftmax, std::cref(softmax), sample)};
}

}  // namespace attnd::ops
