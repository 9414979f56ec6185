#include "kernels/reference/error_meter.h"

#include <algorithm>
#include <cmath>

namespace attnd {
namespace {

// NaN is the largest error.
double Larger(double a, double b) { return std::isnan(b) ? b : std::max(a, b); }

}  // namespace

double Tolerance(DType dtype) {
  if (dtype == DType::kFloat32) return 1e-5;
  return dtype == DType::kFloat16 ? 1e-3 : 5e-3;
}

Verification Worse(Verification a, const Verification& b) {
  a.relative_error = Larger(a.relative_error, b.relative_error);
  a.max_absolute_error = Larger(a.max_absolute_error, b.max_absolute_error);
  a.passed &= b.passed;
  return a;
}

// Kernels may flush float32's subnormal numbers, and so bfloat16's, to zero.
ErrorMeter::ErrorMeter(DType dtype)
    : smallest_normal_(dtype == DType::kFloat16 ? 0x1p-14 : 0x1p-126),
      smallest_step_(dtype == DType::kFloat16 ? 0x1p-24 : 0x1p-126) {}

void ErrorMeter::Add(double result, double reference, Interval right) {
  // In this order, a reference that is NaN makes the error NaN.
  const double nearest =
      std::min(std::max(reference, right.high), std::max(std::min(reference, right.low), result));
  const double error = std::abs(result - nearest);
  const bool underflows = nearest != 0 && std::abs(nearest) < smallest_normal_;
  error_squares_ += underflows && error <= smallest_step_ ? 0 : error * error;
  reference_squares_ += reference * reference;
  max_error_ = Larger(max_error_, std::abs(result - reference));
}

Verification ErrorMeter::Report(double tolerance, int64_t rows_checked, int64_t rows_total) const {
  const double relative_error =
      error_squares_ == 0 ? 0 : std::sqrt(error_squares_ / reference_squares_);
  return {.relative_error = relative_error,
          .max_absolute_error = max_error_,
          .tolerance = tolerance,
          .passed = relative_error < tolerance,
          .rows_checked = rows_checked,
          .rows_total = rows_total};
}

}  // namespace attnd
