// How the CPU divides a softmax.
//
// A group is neighbouring lines that are computed together. If vectors run across lines, it has a
// line for each lane of a few vectors. If they run along lines, it has one long line, or enough
// short ones that the processor always has independent work. A group is cut along its lines into
// pieces, each weighed against its own maximum, and merging those gives each piece a factor.
// If a group fits in a core's cache, its weights wait there for their factors. Otherwise a second
// pass computes them again, and its pieces are shared among threads.
#ifndef ATTND_KERNELS_CPU_SOFTMAX_PLAN_H_
#define ATTND_KERNELS_CPU_SOFTMAX_PLAN_H_

#include <cstdint>
#include <string_view>

#include "kernels/softmax.h"

namespace attnd::cpu {

// The most weights that a thread keeps: about a core's L2 cache on a recent server.
inline constexpr int64_t kKeptWeights = 256 << 10;
// What one lane adds up in a piece. A float that has taken many more terms drops the low bits of
// the next, so pieces are added as doubles.
inline constexpr int32_t kTermsPerLane = 64;

enum class SoftmaxPass : uint8_t {
  kWhole,
  // These three, in turn, do the same for groups that are too large to keep.
  kSummarise,
  kMerge,
  kWrite,
};

struct SoftmaxPlan {
  // `problem` has passed CheckSoftmax, and must outlive this. A vector holds `lanes` floats.
  SoftmaxPlan(const SoftmaxProblem& problem, int32_t lanes, int32_t threads);

  bool across() const { return vector_axis != problem->axis; }
  bool two_pass() const { return int64_t{problem->line_length()} * width > kKeptWeights; }
  int32_t piece_floats() const { return piece_length * width; }
  // A maximum and a sum for each line of each piece of one group.
  int64_t summary_floats() const { return 2 * int64_t{pieces} * width; }

  // The first element of a group's first line.
  SoftmaxIndex GroupStart(int64_t group) const {
    const SoftmaxIndex at = SoftmaxProblem{.axis = problem->axis, .shape = grid}.LineStart(group);
    return at.With(group_axis, at.Along(group_axis) * width);
  }

  // A pass works on units, which are groups or the pieces of one group after another. A task is
  // enough of them to be worth handing to a thread.
  int64_t Units(SoftmaxPass pass) const;
  int64_t UnitsPerTask(SoftmaxPass pass) const;

  std::string_view Strategy() const;
  int64_t ScratchBytes() const;
  // A cautious estimate.
  double SecondsOnOneCore() const;

  const SoftmaxProblem* problem;
  // They decide the size of tasks, and no bit of a result.
  int32_t threads;
  SoftmaxAxis vector_axis;
  // From one line of a group to the next.
  SoftmaxAxis group_axis;
  // Lines in a group; whole vectors of them if across().
  int32_t width = 1;
  // The problem's shape with groups in place of lines.
  SoftmaxIndex grid;
  int64_t groups = 0;
  int32_t piece_length;
  int32_t pieces;
  // ScratchBytes of memory, for the summaries of all groups.
  float* scratch = nullptr;
};

}  // namespace attnd::cpu

#endif  // ATTND_KERNELS_CPU_SOFTMAX_PLAN_H_
