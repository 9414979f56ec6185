#include "server/ops/softmax/verification.h"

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

namespace attnd::ops {
namespace {

// Finding a line in the payloads, and each of its elements if they are not adjacent.
constexpr double kSecondsPerRead = 1e-7;

double LineSeconds(const SoftmaxProblem& problem) {
  const int32_t reads = problem.axis == SoftmaxAxis::kColumn ? 1 : problem.line_length();
  return reference::Softmax().Traits(problem).seconds / static_cast<double>(problem.line_count()) +
         kSecondsPerRead * reads;
}

RowSample SampleLines(const SoftmaxProblem& problem) {
  return {problem.line_count(), LineSeconds(problem) * static_cast<double>(problem.line_count())};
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

// Shows the reference one line at a time, in a problem whose strides lead every line to it.
class LineChecker {
 public:
  LineChecker(const ValidSoftmax& softmax, const absl::Cord& payload, const absl::Cord& reply)
      : softmax_(&softmax),
        problem_(softmax.ForKernel()),
        payload_(payload),
        reply_(reply),
        expected_(problem_.line_length()) {}

  void Check(uint32_t index, ErrorMeter& meter) {
    const SoftmaxIndex at = problem_.LineStart(index);
    const Line line{problem_.dtype, 0, Offset(at, problem_.x_strides),
                    problem_.x_strides.Along(problem_.axis), problem_.line_length()};
    line.Read(payload_, x_);
    SoftmaxProblem one_line = problem_;
    one_line.x = x_.data();
    one_line.x_strides = SoftmaxStrides().With(problem_.axis, 1);
    if (softmax_->mask) one_line.mask = LoadMaskLine(*softmax_->mask, at);
    reference::SoftmaxLine(one_line, index, expected_);

    const auto score_at = [&](int32_t i) {
      return reference::SoftmaxScore(one_line, at.With(problem_.axis, i));
    };
    const ScoreRounding rounding(problem_.line_length(), score_at, {problem_.Sink(at.head)}, 1);
    line.Read(reply_, out_);
    for (int32_t i = 0; i < problem_.line_length(); ++i) {
      const double expected = expected_[i];
      meter.Add(LoadFloat(line.dtype, out_.data(), i), expected,
                rounding.matters() ? rounding.Weight(score_at(i)) : Interval{expected, expected});
    }
  }

 private:
  Mask LoadMaskLine(const MaskTensor& tensor, const SoftmaxIndex& at) {
    Mask mask = problem_.mask;
    const SoftmaxIndex shape = {tensor.batches, tensor.heads, tensor.rows, tensor.columns};
    const SoftmaxStrides strides = {mask.batch_stride, mask.head_stride, mask.row_stride,
                                    mask.column_stride};
    const Line line{mask.dtype, tensor.start, problem_.MaskIndex(at), strides.Along(problem_.axis),
                    shape.Along(problem_.axis)};
    line.Read(payload_, mask_elements_);
    const SoftmaxStrides adjacent = SoftmaxStrides().With(problem_.axis, line.count > 1 ? 1 : 0);
    mask.data = mask_elements_.data();
    mask.batch_stride = adjacent.batch;
    mask.head_stride = adjacent.head;
    mask.row_stride = adjacent.row;
    mask.column_stride = adjacent.column;
    return mask;
  }

  const ValidSoftmax* softmax_;
  SoftmaxProblem problem_;
  ByteSource payload_;
  ByteSource reply_;
  std::vector<std::byte> x_;
  std::vector<std::byte> out_;
  std::vector<std::byte> mask_elements_;
  std::vector<double> expected_;
};

double SoftmaxVerificationSeconds(const ValidSoftmax& softmax) {
  if (softmax.bytes() == 0) return 0;
  const SoftmaxProblem problem = softmax.ForKernel();
  return LineSeconds(problem) * static_cast<double>(SampleLines(problem).size());
}

int64_t SoftmaxVerificationBytes(const ValidSoftmax& softmax) {
  if (softmax.bytes() == 0) return 0;
  // One line: x, out and the mask in float32 at most, and the expected out in float64.
  return int64_t{20} * softmax.ForKernel().line_length();
}

absl::StatusOr<Verification> VerifySoftmax(const ValidSoftmax& softmax, const absl::Cord& payload,
                                           const absl::Cord& reply,
                                           engine::Verifier::StillWanted still_wanted) {
  const double tolerance = Tolerance(softmax.dtype);
  ErrorMeter meter(softmax.dtype);
  if (softmax.bytes() == 0) return meter.Report(tolerance, 0, 0);

  const SoftmaxProblem problem = softmax.ForKernel();
  const RowSample sample = SampleLines(problem);
  LineChecker checker(softmax, payload, reply);
  for (int64_t i = 0; i < sample.size(); ++i) {
    ABSL_RETURN_IF_ERROR(still_wanted());
    checker.Check(static_cast<uint32_t>(sample[i]), meter);
  }
  return meter.Report(tolerance, sample.size(), problem.line_count());
}

}  // namespace

engine::Verifier SoftmaxVerifier(const ValidSoftmax& softmax) {
  engine::Verifier verifier = {.seconds = SoftmaxVerificationSeconds(softmax),
                               .host_bytes = SoftmaxVerificationBytes(softmax),
                               .run = std::bind_front(VerifySoftmax, std::cref(softmax))};
  return verifier;
}

}  // namespace attnd::ops
