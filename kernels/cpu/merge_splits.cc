#include "kernels/cpu/merge_splits.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "kernels/attention_row.h"

namespace attnd::cpu {

void MergeSplits(const AttentionBatch& batch, const AttentionTile& row) {
  const AttentionShape& shape = batch.shape;
  const AttentionSequence& sequence = batch.sequences[row.sequence];
  const int32_t pitch = shape.value_pitch();
  const float* first = sequence.PartOf(shape, row);
  const float* end = first + int64_t{sequence.splits()} * shape.part_size();

  float max = -INFINITY;
  for (const float* part = first; part < end; part += shape.part_size()) {
    max = std::max(max, part[pitch]);
  }
  double sum = 0;
  std::array<double, kMaxHeadSize> sums{};
  for (const float* part = first; part < end; part += shape.part_size()) {
    if (part[pitch + 1] == 0) continue;
    const double weight = std::exp(double{part[pitch]} - max);
    sum += weight * part[pitch + 1];
    for (int32_t d = 0; d < shape.value_size; ++d) sums[d] += weight * part[d];
  }

  const RowResult result =
      FinishRow(sequence, row.first_query, row.first_head, max, static_cast<float>(sum));
  const int64_t index =
      (int64_t{sequence.q_row} + row.first_query) * shape.q_heads + row.first_head;
  for (int32_t d = 0; d < shape.value_size; ++d) {
    StoreFloat(shape.dtype, batch.out, index * pitch + d,
               static_cast<float>(sums[d] * result.out_scale));
  }
  if (batch.lse != nullptr) batch.lse[index] = result.lse;
}

}  // namespace attnd::cpu
