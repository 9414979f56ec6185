#include "kernels/cpu/attention.h"

#include <algorithm>
#include <memory>
#include <span>

#include "kernels/cpu/flush_denormals.h"
#include "kernels/cpu/tile_size.h"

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

int32_t VectorLanes() { return kLanes; }

}  // namespace
}  // namespace attnd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace attnd::cpu {
namespace {

HWY_EXPORT(AttendTile);
HWY_EXPORT(VectorLanes);

// Times on one core, for a tile of `rows` rows: about twice those of a 2.6 GHz Ice Lake.
struct TileCost {
  double fixed_seconds;
  double seconds_per_key;
};

TileCost CostOf(const AttentionShape& shape, int32_t rows) {
  constexpr double kSecondsPerVector = 0.45e-9;
  // Each row also pays for its exp, and each key for being fetched and packed.
  constexpr int32_t kExpVectors = 24;
  constexpr double kSecondsPerFetchedFloat = 0.8e-9;
  constexpr double kSecondsPerRow = 60e-9;
  const int32_t lanes = HWY_DYNAMIC_DISPATCH(VectorLanes)();
  const double floats = shape.key_size + RoundUp(shape.value_size, lanes);
  return {.fixed_seconds = rows * (kSecondsPerRow + kSecondsPerFetchedFloat * floats),
          .seconds_per_key = kSecondsPerFetchedFloat * floats +
                             rows * kSecondsPerVector * (floats + kExpVectors) / lanes};
}

double SecondsOnOneCore(const AttentionBatch& batch, TileShape shape) {
  double seconds = 0;
  for (const AttentionTile& tile : std::span(batch.tiles, batch.tile_count)) {
    const AttentionSequence& sequence = batch.sequences[tile.sequence];
    const int32_t queries = std::min(shape.queries, sequence.q_len - tile.first_query);
    const KeyRange keys = sequence.Window(tile.first_query, tile.first_query + queries - 1);
    const TileCost cost = CostOf(batch.shape, queries * shape.heads);
    seconds += cost.fixed_seconds + cost.seconds_per_key * keys.size();
  }
  return seconds;
}

}  // namespace

AttentionTraits Attention::Traits(const AttentionShape& shape) const {
  const TileShape tile = TileFor(shape);
  const TileCost cost = CostOf(shape, tile.queries * tile.heads);
  return {.tile = tile,
          .concurrent_tiles = pool_->threads(),
          .seconds_per_tile = cost.fixed_seconds,
          .seconds_per_key = cost.seconds_per_key};
}

absl::Status Attention::Run(const AttentionBatch& batch, StreamHandle /*stream*/) const {
  const TileShape shape = TileFor(batch.shape);
  pool_->ShareIfWorthIt(SecondsOnOneCore(batch, shape), batch.tile_count, [&](int64_t index) {
    HWY_DYNAMIC_DISPATCH(AttendTile)(batch, shape, batch.tiles[index]);
  });
  return absl::OkStatus();
}

}  // namespace attnd::cpu
#endif  // HWY_ONCE
