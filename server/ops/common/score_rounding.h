#ifndef ATTND_SERVER_OPS_COMMON_SCORE_ROUNDING_H_
#define ATTND_SERVER_OPS_COMMON_SCORE_ROUNDING_H_

#include <cstdint>
#include <span>

#include "absl/functional/function_ref.h"
#include "kernels/reference/error_meter.h"
#include "kernels/reference/score.h"

namespace attnd::ops {

// How far one row of a softmax may move because kernels hold its scores in float32. Beside a mask
// of -1e4, a score is kept only to about 1e-3, and beside -1e9 not at all.
class ScoreRounding {
 public:
  // The row has `count` scores and the sink. The product in each is a sum of `terms` terms.
  // Each score may also be off by its entry of `allowances`, unless that is empty.
  ScoreRounding(int32_t count, absl::FunctionRef<reference::Score(int32_t)> score_at,
                const reference::Score& sink, int32_t terms,
                std::span<const double> allowances = {});

  // False if every score that has weight is small enough for the tolerance to cover its rounding.
  bool matters() const { return matters_; }

  // These two need matters(). They hold whichever way each score is rounded.
  Interval lse() const { return lse_; }
  Interval Weight(const reference::Score& score, double allowance = 0) const;

 private:
  Interval Rounded(const reference::Score& score, double allowance = 0) const;

  double product_roundings_;
  bool matters_ = false;
  Interval lse_;
};

}  // namespace attnd::ops

#endif  // ATTND_SERVER_OPS_COMMON_SCORE_ROUNDING_H_
