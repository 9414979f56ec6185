// The gated delta rule in float64, one token at a time. Every other kernel is judged against it.
#ifndef ATTND_KERNELS_REFERENCE_GATED_DELTA_H_
#define ATTND_KERNELS_REFERENCE_GATED_DELTA_H_

#include <cstdint>
#include <span>

#include "kernels/gated_delta.h"

namespace attnd::reference {

// Columns [first, first + count) of v, out and the state. No column depends on another, so a few
// of them can be checked at a fraction of the cost.
struct Columns {
  int32_t first = 0;
  int32_t count = 0;
};

// Runs one output head of a sequence from host memory, into `out` [length, columns.count] and
// `state` [key_size, columns.count]. Reads only the shape, q, k and v of `batch`, and does not use
// the sequence's final_state, segment_length or scratch.
void GatedDeltaHead(const GatedDeltaBatch& batch, const GatedDeltaSequence& sequence, int32_t head,
                    Columns columns, std::span<double> out, std::span<double> state);

}  // namespace attnd::reference

#endif  // ATTND_KERNELS_REFERENCE_GATED_DELTA_H_
