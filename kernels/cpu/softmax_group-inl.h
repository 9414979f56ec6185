// The arithmetic on one group of a SoftmaxPlan.
// Compiled once for each instruction set, hence Highway's toggling guard.
#if defined(ATTND_KERNELS_CPU_SOFTMAX_GROUP_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ATTND_KERNELS_CPU_SOFTMAX_GROUP_INL_H_
#undef ATTND_KERNELS_CPU_SOFTMAX_GROUP_INL_H_
#else
#define ATTND_KERNELS_CPU_SOFTMAX_GROUP_INL_H_
#endif

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstdint>

#include "hwy/highway.h"
#include "kernels/cpu/softmax_plan.h"
#include "kernels/cpu/softmax_run-inl.h"
#include "kernels/cpu/vector-inl.h"
#include "kernels/softmax_row.h"

HWY_BEFORE_NAMESPACE();
namespace attnd::cpu::HWY_NAMESPACE {

// `count` aligned vectors of scores, `pitch` floats apart.
struct ScoreVectors {
  float* first;
  int32_t count;
  int64_t pitch;

  // Finite, so that a hidden score minus it is -inf and not NaN.
  HWY_INLINE Vector Max() const {
    Vector max = hn::Set(kFloats, -FLT_MAX);
    // From both ends at once, which halves the chain of dependent instructions.
    for (int32_t low = 0, high = count - 1; low <= high; ++low, --high) {
      max = hn::Max(hn::Max(At(low), At(high)), max);
    }
    return max;
  }

  // Turns them into weights exp(score - max), and returns their sum. Calls `meanwhile` with the
  // index of each.
  template <typename Meanwhile>
  HWY_INLINE Vector Weigh(Vector max, const Meanwhile& meanwhile) const {
    Vector sum = hn::Zero(kFloats);
    for (int32_t i = 0; i < count; ++i) {
      meanwhile(i);
      const Vector weight = Exp(hn::Sub(At(i), max));
      hn::Store(weight, kFloats, first + i * pitch);
      sum = hn::Add(sum, weight);
    }
    return sum;
  }

  HWY_INLINE Vector At(int32_t i) const { return hn::Load(kFloats, first + i * pitch); }
};

// `weights` below is aligned and has room for a piece.
class SoftmaxGroup {
 public:
  // `summaries` has plan.summary_floats() elements, and carries them from one pass to the next.
  SoftmaxGroup(const SoftmaxPlan& plan, int64_t group, float* summaries)
      : plan_(plan),
        problem_(*plan.problem),
        start_(plan.GroupStart(group)),
        lines_(std::min(plan.width,
                        problem_.shape.Along(plan.group_axis) - start_.Along(plan.group_axis))),
        summaries_(summaries) {}

  // Finds a piece's weights, and notes their maximum and sum.
  HWY_INLINE void Summarise(int32_t piece, float* weights) { Weigh(piece, weights, true); }

  // Finds the same weights again.
  void Recompute(int32_t piece, float* weights) { Weigh(piece, weights, false); }

  // Once every piece is summarised, replaces each sum by the factor that finishes its weights.
  HWY_INLINE void Merge() {
    const bool one_head = plan_.group_axis != SoftmaxAxis::kHead;
    for (int32_t line = 0; line < lines_; ++line) {
      const float sink = problem_.Sink(start_.head + (one_head ? 0 : line));
      if (plan_.pieces == 1) {
        Sums(0)[line] = FinishSoftmax(Maxima(0)[line], Sums(0)[line], sink).out_scale;
      } else {
        MergePieces(line, sink);
      }
    }
  }

  // After Merge.
  HWY_INLINE void Write(int32_t piece, float* weights) {
    const float* factors = Sums(piece);
    const SoftmaxBlock block = Block(piece, weights);
    if (plan_.across()) {
      StoreResults(problem_, block, [factors](int32_t, int32_t line) HWY_ATTR {
        return hn::LoadU(kFloats, factors + line);
      });
    } else {
      StoreResults(problem_, block, [factors](int32_t line, int32_t) HWY_ATTR {
        return hn::Set(kFloats, factors[line]);
      });
    }
  }

 private:
  HWY_INLINE SoftmaxBlock Block(int32_t piece, float* weights) const {
    const int32_t first = piece * plan_.piece_length;
    const int32_t length = std::min(plan_.piece_length, problem_.line_length() - first);
    const SoftmaxIndex start = start_.With(problem_.axis, first);
    if (plan_.across()) {
      return {{start, plan_.group_axis, lines_}, problem_.axis, length, weights, plan_.width};
    }
    return {
        {start, problem_.axis, length}, plan_.group_axis, lines_, weights, RoundUp(length, kLanes)};
  }

  void MergePieces(int32_t line, float sink) {
    float max = -FLT_MAX;
    for (int32_t piece = 0; piece < plan_.pieces; ++piece) max = std::max(max, Maxima(piece)[line]);
    double sum = 0;
    for (int32_t piece = 0; piece < plan_.pieces; ++piece) {
      const float factor = std::exp(Maxima(piece)[line] - max);
      sum += double{factor} * Sums(piece)[line];
      Sums(piece)[line] = factor;
    }
    const float scale = FinishSoftmax(max, static_cast<float>(sum), sink).out_scale;
    for (int32_t piece = 0; piece < plan_.pieces; ++piece) Sums(piece)[line] *= scale;
  }

  // One for each line.
  float* Maxima(int64_t piece) const { return summaries_ + 2 * piece * plan_.width; }
  float* Sums(int64_t piece) const { return Maxima(piece) + plan_.width; }

  HWY_NOINLINE void Weigh(int32_t piece, float* weights, bool summarise) {
    const SoftmaxBlock block = Block(piece, weights);
    LoadScores(problem_, block);
    plan_.across() ? WeighAcross(piece, block, summarise) : WeighAlong(piece, block, summarise);
  }

  HWY_INLINE void WeighAlong(int32_t piece, const SoftmaxBlock& block, bool summarise) {
    const auto scores = [&](int32_t line) HWY_ATTR {
      return ScoreVectors{block.Floats(line), CeilDiv(block.first.count, kLanes), kLanes};
    };
    float* maxima = Maxima(piece);
    float* sums = Sums(piece);
    // In a loop of its own, so that the latencies of short lines overlap.
    for (int32_t line = 0; summarise && line < lines_; ++line) {
      maxima[line] = hn::ReduceMax(kFloats, scores(line).Max());
    }
    // Memory would be idle during the exps, so it fetches the x that is likely to come next, and
    // where these results go unless that would be out of the cache again before they do.
    const BlockPlace x(block, problem_.x_strides);
    const BlockPlace out(block, problem_.out_strides);
    const int64_t ahead = lines_ > 1 ? lines_ * x.pitch : plan_.piece_length;
    const int64_t bytes = ByteOffset(problem_.dtype, 1);
    const bool soon =
        plan_.two_pass() ? !summarise : problem_.line_length() * (4 + 2 * bytes) <= kCacheBytes;
    for (int32_t line = 0; line < lines_; ++line) {
      const uintptr_t next = reinterpret_cast<uintptr_t>(problem_.x) + (x.At(line) + ahead) * bytes;
      const uintptr_t results =
          soon ? reinterpret_cast<uintptr_t>(problem_.out) + out.At(line) * bytes : next;
      const Vector sum =
          scores(line).Weigh(hn::Set(kFloats, maxima[line]), [&](int32_t i) HWY_ATTR {
            PrefetchAddress(next + i * bytes * kLanes);
            PrefetchAddress(results + i * bytes * kLanes);
          });
      if (summarise) sums[line] = hn::ReduceSum(kFloats, sum);
    }
  }

  HWY_INLINE void WeighAcross(int32_t piece, const SoftmaxBlock& block, bool summarise) {
    for (int32_t line = 0; line < lines_; line += kLanes) {
      const ScoreVectors scores = {block.floats + line, block.runs, block.pitch};
      if (summarise) hn::StoreU(scores.Max(), kFloats, Maxima(piece) + line);
      const Vector sums = scores.Weigh(hn::LoadU(kFloats, Maxima(piece) + line), [](int32_t) {});
      if (summarise) hn::StoreU(sums, kFloats, Sums(piece) + line);
    }
  }

  const SoftmaxPlan& plan_;
  const SoftmaxProblem& problem_;
  SoftmaxIndex start_;
  int32_t lines_;
  float* summaries_;
};

}  // namespace attnd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
