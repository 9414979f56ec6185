#include "server/ops/common/score_rounding.h"

#include <algorithm>
#include <cmath>

namespace attnd::ops {
namespace {

using reference::kHidden;
using reference::Score;

// The most that one operation in float32 changes a number by, as a share of it.
constexpr double kUnitRoundoff = 0x1p-24;
// A score is rounded as it is scaled, as it takes the mask and ALiBi, and through a slope.
constexpr double kRoundings = 4;
// A score this far below the row's largest weighs under 1e-13.
constexpr double kWeightless = 30;

}  // namespace

// The errors of a sum's additions are independent, so they grow with the root of their number.
ScoreRounding::ScoreRounding(int32_t count, absl::FunctionRef<Score(int32_t)> score_at,
                             const Score& sink, int32_t terms, std::span<const double> allowances)
    : product_roundings_(kRoundings + std::sqrt(terms - 1)) {
  const auto rounded_at = [&](int32_t i) {
    return Rounded(score_at(i), allowances.empty() ? 0 : allowances[i]);
  };
  Interval top = {kHidden, kHidden};
  double top_in_doubt = kHidden;
  for (int32_t i = 0; i < count; ++i) {
    const Interval score = rounded_at(i);
    top = {std::max(top.low, score.low), std::max(top.high, score.high)};
    if (score.low < score.high) top_in_doubt = std::max(top_in_doubt, score.high);
  }
  const Interval rounded_sink = Rounded(sink);
  matters_ = top_in_doubt > top.low - kWeightless || rounded_sink.low < rounded_sink.high;
  if (!matters_) return;

  top = {std::max(top.low, rounded_sink.low), std::max(top.high, rounded_sink.high)};
  Interval sum;
  for (int64_t i = 0; i <= count; ++i) {
    const Interval score = i < count ? rounded_at(static_cast<int32_t>(i)) : rounded_sink;
    sum.low += std::exp(score.low - top.low);
    sum.high += std::exp(score.high - top.high);
  }
  lse_ = {top.low + std::log(sum.low), top.high + std::log(sum.high)};
}

Interval ScoreRounding::Weight(const Score& score, double allowance) const {
  const Interval rounded = Rounded(score, allowance);
  return {std::exp(rounded.low - lse_.high), std::exp(std::min(0.0, rounded.high - lse_.low))};
}

Interval ScoreRounding::Rounded(const Score& score, double allowance) const {
  if (score.value == kHidden) return {kHidden, kHidden};
  const double error =
      kUnitRoundoff * (product_roundings_ * score.product_size + kRoundings * score.bias_size);
  // An error in a score is a relative one in its weight. What the tolerance covers is left to it.
  const double excess = std::max(0.0, error - Tolerance(DType::kFloat32)) + allowance;
  return {score.value - excess, score.value + excess};
}

}  // namespace attnd::ops
