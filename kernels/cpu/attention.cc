#include <algorithm>
#include <array>
#include <cmath>
#include <memory>
#include <span>

#include "kernels/attention_row.h"
#include "kernels/attention_schedule.h"
#include "kernels/cpu/flush_denormals.h"
#include "kernels/cpu/operations.h"

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/attention.cc"
#include "hwy/foreach_target.h"
// These must follow foreach_target.h.
#include "hwy/highway.h"
#include "kernels/cpu/attention_tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace attnd::cpu::HWY_NAMESPACE {
namespace {

void AttendTile(const AttentionBatch& batch, TileShape shape, const AttentionTile& tile) {
  thread_local const auto worker = std::make_unique_for_overwrite<TileWorker>();
  [[maybe_unused]] const FlushDenormals flush;
  worker->Attend(batch, shape, tile);
}

// The heads of a group share a tile, so that even one query reads its keys once.
TileShape TileFor(const AttentionShape& shape) {
  int32_t heads = std::min(shape.group_size(), kTileRows / 8);
  while (shape.group_size() % heads != 0) --heads;
  return {.queries = kTileRows / heads, .heads = heads};
}

int32_t VectorLanes() { return kLanes; }

}  // namespace
}  // namespace attnd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace attnd::cpu {
namespace {

HWY_EXPORT(AttendTile);
HWY_EXPORT(TileFor);
HWY_EXPORT(VectorLanes);

// Writes out and lse for one tile of AttentionPhase::kMerge.
void MergeSplits(const AttentionBatch& batch, const AttentionTile& row) {
  const AttentionShape& shape = batch.shape;
  const AttentionSequence& sequence = batch.sequences[row.sequence];
  const int32_t pitch = shape.value_pitch();
  const float* first = batch.PartOf(sequence, row);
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

}  // namespace

AttentionTraits Attention::Traits(const AttentionShape& shape) const {
  // About twice the times of a 2.6 GHz Ice Lake core.
  constexpr double kSecondsPerVector = 0.45e-9;
  constexpr double kSecondsPerFetchedFloat = 0.8e-9;
  constexpr double kSecondsPerRow = 60e-9;
  // Each score also pays for its exp.
  constexpr int32_t kExpVectors = 24;
  // A few tenths of a millisecond, beside which a tile's start and its merge are nothing.
  constexpr int32_t kSplitKeys = 2048;
  const int32_t lanes = HWY_DYNAMIC_DISPATCH(VectorLanes)();
  const double floats = shape.key_size + RoundUp(shape.value_size, lanes);
  return {.tile = HWY_DYNAMIC_DISPATCH(TileFor)(shape),
          .concurrent_tiles = pool_->threads(),
          .seconds_per_key = kSecondsPerFetchedFloat * floats,
          .seconds_per_row = kSecondsPerRow + kSecondsPerFetchedFloat * floats,
          .seconds_per_score = kSecondsPerVector * (floats + kExpVectors) / lanes,
          .split_keys = kSplitKeys};
}

absl::Status Attention::Run(const AttentionBatch& batch, StreamHandle /*stream*/) const {
  if (batch.phase == AttentionPhase::kMerge) {
    constexpr double kSecondsPerElement = 2e-8;
    pool_->ShareIfWorthIt(kSecondsPerElement * batch.tile_count * batch.shape.value_size,
                          batch.tile_count,
                          [&](int64_t index) { MergeSplits(batch, batch.tiles[index]); });
    return absl::OkStatus();
  }
  const AttentionTraits traits = Traits(batch.shape);
  double seconds_on_one_core = 0;
  for (const AttentionTile& tile : std::span(batch.tiles, batch.tile_count)) {
    seconds_on_one_core += EstimateTileSeconds(traits, batch.sequences[tile.sequence], tile);
  }
  pool_->ShareIfWorthIt(seconds_on_one_core, batch.tile_count, [&](int64_t index) {
    HWY_DYNAMIC_DISPATCH(AttendTile)(batch, traits.tile, batch.tiles[index]);
  });
  return absl::OkStatus();
}

}  // namespace attnd::cpu
#endif  // HWY_ONCE
