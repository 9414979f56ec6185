// Runs DeltaSequences through a kernel, and through the reference.
#ifndef ATTND_TESTS_KERNELS_DELTA_LAUNCH_H_
#define ATTND_TESTS_KERNELS_DELTA_LAUNCH_H_

#include <span>
#include <vector>

#include "tests/kernels/backend.h"
#include "tests/kernels/delta_sequence.h"

namespace attnd::testing {

// Tests whose sequences have at most 32 tokens, for a kernel that takes no more.
class ShortGatedDeltaTest : public GatedDeltaKernelTest {};

template <typename Real>
struct DeltaResult {
  // [length, out_heads, value_size] and [state_heads, key_size, value_size]
  std::vector<Real> out;
  std::vector<Real> state;
};

// Runs `sequences` in one batch, each as a request of its own and with `gap` rows of NaN after it.
// Outputs and scratch memory start as NaN. Fails the test if a gap's rows of out are written.
std::vector<DeltaResult<float>> RunDelta(const GatedDeltaBackend& backend,
                                         const GatedDeltaShape& shape,
                                         std::span<const DeltaSequence> sequences, int gap = 3);

std::vector<DeltaResult<double>> ReferenceDelta(const GatedDeltaShape& shape,
                                                std::span<const DeltaSequence> sequences);

}  // namespace attnd::testing

#endif  // ATTND_TESTS_KERNELS_DELTA_LAUNCH_H_
