#ifndef ATTND_KERNELS_GATED_DELTA_KERNEL_H_
#define ATTND_KERNELS_GATED_DELTA_KERNEL_H_

#include <cstdint>
#include <span>
#include <string_view>

#include "absl/status/status.h"
#include "kernels/gated_delta.h"
#include "kernels/stream_handle.h"

namespace attnd {

// What a planner needs to know of a kernel for one request.
struct GatedDeltaTraits {
  // How the request will be computed, such as "chunked". It is a literal.
  std::string_view path;
  // The tokens in a segment, a multiple of kSegmentUnit, or 0 to run each sequence whole.
  int32_t segment_length = 0;
  // The rest depends on the shape alone: the tiles under way at once when the device is full, and
  // a cautious estimate of one tile's time.
  int32_t concurrent_tiles = 1;
  double seconds_per_tile = 0;
  double seconds_per_token = 0;
  // A segment's summary over its output: in time, and in the workers that it takes.
  double summary_share = 1;
  double summary_width = 1;
  // Whether summaries run beside the first segments.
  bool launches_overlap = true;
};

// One implementation of the gated delta rule. A sequence's bits depend on itself and the shape
// alone, never on what else the batch holds. Thread-safe.
class GatedDeltaKernel {
 public:
  virtual ~GatedDeltaKernel() = default;

  virtual std::string_view name() const = 0;
  // `lengths` are those of one request's sequences.
  virtual GatedDeltaTraits Traits(const GatedDeltaShape& shape,
                                  std::span<const int32_t> lengths) const = 0;

  // Runs one launch of ScheduleGatedDelta. Together they write every sequence's rows of out and
  // its final state, and nothing else but its scratch memory.
  virtual absl::Status Run(const GatedDeltaBatch& batch, StreamHandle stream) const = 0;
};

}  // namespace attnd

#endif  // ATTND_KERNELS_GATED_DELTA_KERNEL_H_
