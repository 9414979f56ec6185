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

  // Finds a piece's weights, and notes their maximum and sum. `next_out` is the Results of the
  // piece that will be written next, or null.
  HWY_INLINE void Summarise(int32_t piece, float* weights, const void* next_out) {
    Weigh(piece, weights, true, next_out);
  }

  // Where a piece starts in the output.
  HWY_INLINE void* Results(int32_t piece) const {
    const SoftmaxIndex start = start_.With(problem_.axis, piece * plan_.piece_length);
    return static_cast<char*>(problem_.out) +
           ByteOffset(problem_.dtype, Offset(start, problem_.out_strides));
  }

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

  // The same for a piece whose weights were not kept.
  void RecomputeAndWrite(int32_t piece, float* weights) {
    const SoftmaxBlock block = Block(piece, weights);
    if (IsPlain(block)) {
      WriteFromX(piece, block);
    } else {
      Weigh(piece, weights, false, Results(piece));
      Write(piece, weights);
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

  HWY_NOINLINE void Weigh(int32_t piece, float* weights, bool summarise, const void* next_out) {
    const SoftmaxBlock block = Block(piece, weights);
    LoadScores(problem_, block);
    plan_.across() ? WeighAcross(piece, block, summarise)
                   : WeighAlong(piece, block, summarise, next_out);
  }

  HWY_INLINE void WeighAlong(int32_t piece, const SoftmaxBlock& block, bool summarise,
                             const void* next_out) {
    const auto scores = [&](int32_t line) HWY_ATTR {
      return ScoreVectors{block.Floats(line), CeilDiv(block.first.count, kLanes), kLanes};
    };
    float* maxima = Maxima(piece);
    float* sums = Sums(piece);
    // In a loop of its own, so that the latencies of short lines overlap.
    for (int32_t line = 0; summarise && line < lines_; ++line) {
      maxima[line] = hn::ReduceMax(kFloats, scores(line).Max());
    }
    Lookahead ahead = LookAhead(block, next_out);
    for (int32_t line = 0; line < lines_; ++line, ahead.NextLine()) {
      const Vector sum = scores(line).Weigh(hn::Set(kFloats, maxima[line]),
                                            [&](int32_t i) HWY_ATTR { ahead.Fetch(i * kLanes); });
      if (summarise) sums[line] = hn::ReduceSum(kFloats, sum);
    }
  }

  // What is likely to follow `block` in x and in the mask, and the results at `next_out`.
  HWY_INLINE Lookahead LookAhead(const SoftmaxBlock& block, const void* next_out) const {
    const BlockPlace place(block, problem_.x_strides);
    const int64_t next = place.start + (lines_ > 1 ? lines_ * place.pitch : plan_.piece_length);
    const Lookahead::Tensor x(problem_.dtype, problem_.x, next, place.pitch);
    Lookahead ahead = {x, x, x};
    if (next_out != nullptr) {
      ahead.out = {problem_.dtype, next_out, 0, problem_.out_strides.Along(block.axis)};
    }
    if (lines_ == 1 && HasAdjacentBias(problem_, block)) {
      const Mask& mask = problem_.mask;
      ahead.mask = {mask.dtype, mask.data,
                    problem_.MaskIndex(block.first.start) + block.first.count, 0};
    }
    return ahead;
  }

  // Whether a block is one run of whole vectors in x and out with nothing to apply, like logits.
  HWY_INLINE bool IsPlain(const SoftmaxBlock& block) const {
    return !plan_.across() && lines_ == 1 && problem_.mask.data == nullptr && problem_.scale == 1 &&
           problem_.x_strides.Along(problem_.axis) == 1 &&
           problem_.out_strides.Along(problem_.axis) == 1 && block.first.count % kLanes == 0;
  }

  // For a plain block. In one loop, so that reading, exps and writing all overlap.
  HWY_FLATTEN void WriteFromX(int32_t piece, const SoftmaxBlock& block) {
    const DType dtype = problem_.dtype;
    void* out = Results(piece);
    const Vector max = hn::Set(kFloats, Maxima(piece)[0]);
    const Vector factor = hn::Set(kFloats, Sums(piece)[0]);
    const Lookahead ahead =
        LookAhead(block, static_cast<char*>(out) + ByteOffset(dtype, block.first.count));
    ToVectors(dtype, problem_.x, Offset(block.first.start, problem_.x_strides), block.first.count,
              [&](int32_t i, Vector scores) HWY_ATTR {
                ahead.x.Fetch(i);
                ahead.out.Fetch(i);
                const Vector results = hn::Mul(Exp(hn::Sub(scores, max)), factor);
                FromVectors([&](int32_t) HWY_ATTR { return results; }, kLanes, dtype, out, i);
              });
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
