// How far a result is from the float64 reference.
#ifndef ATTND_KERNELS_REFERENCE_ERROR_METER_H_
#define ATTND_KERNELS_REFERENCE_ERROR_METER_H_

#include <cstdint>

#include "kernels/dtype.h"

namespace attnd {

// As attnd.v1.Verification.
struct Verification {
  double relative_error = 0;
  double max_absolute_error = 0;
  double tolerance = 0;
  bool passed = false;
  int64_t rows_checked = 0;
  int64_t rows_total = 0;
};

// The relative error promised on unit-normal inputs.
double Tolerance(DType dtype);

// Of two checks of the same rows: passed if both did, with the larger of each error.
Verification Worse(Verification a, const Verification& b);

struct Interval {
  double low = 0;
  double high = 0;
};

class ErrorMeter {
 public:
  // Of results in `dtype`.
  explicit ErrorMeter(DType dtype = DType::kFloat32);

  // Where the reference underflows the dtype, an error within the dtype's smallest step is left out
  // of the norm, as it is of the promise. A long softmax in float16 is mostly such elements.
  void Add(double result, double reference) { Add(result, reference, {reference, reference}); }
  // Anything in `right` is as good as the reference. The norm counts only the distance from there.
  void Add(double result, double reference, Interval right);
  // NaN anywhere fails, as does any difference from a reference that is all zeros.
  Verification Report(double tolerance, int64_t rows_checked, int64_t rows_total) const;

 private:
  double smallest_normal_;
  double smallest_step_;
  double error_squares_ = 0;
  double reference_squares_ = 0;
  double max_error_ = 0;
};

}  // namespace attnd

#endif  // ATTND_KERNELS_REFERENCE_ERROR_METER_H_
