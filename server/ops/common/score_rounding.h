#ifndef ATTND_SERVER_OPS_COMMON_SCORE_ROUNDING_H_
#define ATTND_SERVER_OPS_COMMON_SCORE_ROUNDING_H_

#include <cstdint>

#include "absl/functional/function_ref.h"
#include "kernels/reference/error_meter.h"
#include "kernels/reference/score.h"

namespace attnd::ops {

// How far one row of a softmax may move because kernels hold its scores in float32. Beside a mask
// of -1e4, a score is kept only to about 1e-3, and beside -1e9 not at all.
class ScoreRounding {
 public:
  // The row has `count` scores and the sink. The product in each is a sum of `terms` terms.
  // A kernel may first round the keys to `key_dtype`, as it does those that it decodes.
  ScoreRounding(int32_t count, absl::FunctionRef<reference::Score(int32_t)> score_at,
                const reference::Score& sink, int32_t terms, DType key_dtype = DType::kFloat32);

  // False if every score that has weight is small enough for the tolerance to cover its rounding.
  bool matters() const { return matters_; }

  // These two need matters(). They hold whichever way each score is rounded.
  Interval lse() const { return lse_; }
  Interval Weight(const reference::Score& score) const;

 private:
  Interval Rounded(const reference::Score& score) const;

  double product_roundings_;
  double key_roundoff_;
  double key_tolerance_;
  bool matters_ = false;
  Interval lse_;
};

}  // namespace attnd::ops

#endif  // ATTND_SERVER_OPS_COMMON_SCORE_ROUNDING_H_
