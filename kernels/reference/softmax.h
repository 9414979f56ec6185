// Softmax in float64, written as the formula reads. Every other kernel is judged against it.
#ifndef ATTND_KERNELS_REFERENCE_SOFTMAX_H_
#define ATTND_KERNELS_REFERENCE_SOFTMAX_H_

#include <cstdint>
#include <span>

#include "kernels/reference/score.h"
#include "kernels/softmax.h"

namespace attnd::reference {

Score SoftmaxScore(const SoftmaxProblem& problem, const SoftmaxIndex& at);

// Computes one line from host memory into `out`, which has line_length() elements. Does not use
// the problem's own `out`.
void SoftmaxLine(const SoftmaxProblem& problem, uint32_t line, std::span<double> out);

}  // namespace attnd::reference

#endif  // ATTND_KERNELS_REFERENCE_SOFTMAX_H_
