// Attention in float64, written as the formulas read. Every other kernel is judged against it.
#ifndef ATTND_KERNELS_REFERENCE_ATTENTION_H_
#define ATTND_KERNELS_REFERENCE_ATTENTION_H_

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/attention.h"
#include "kernels/reference/score.h"

namespace attnd::reference {

// Computes one query of one head from host memory into `out`, which has value_size elements, and
// returns its lse. Reads only the shape, q, k and v of `batch`.
double AttendRow(const AttentionBatch& batch, const AttentionSequence& sequence, int32_t query,
                 int32_t head, std::span<double> out);

// The two halves of AttendRow. There is a score for each key from the first that is kept.
std::vector<Score> ScoreRow(const AttentionBatch& batch, const AttentionSequence& sequence,
                            int32_t query, int32_t head);
double WeighValues(const AttentionBatch& batch, const AttentionSequence& sequence, int32_t head,
                   std::span<const Score> scores, std::span<double> out);

}  // namespace attnd::reference

#endif  // ATTND_KERNELS_REFERENCE_ATTENTION_H_
