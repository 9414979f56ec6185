#include <algorithm>
#include <memory>

#include "kernels/cpu/flush_denormals.h"
#include "kernels/cpu/operations.h"

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/gated_delta.cc"
#include "hwy/foreach_target.h"
// These must follow foreach_target.h.
#include "hwy/highway.h"
#include "kernels/cpu/delta_slice-inl.h"

HWY_BEFORE_NAMESPACE();
namespace attnd::cpu::HWY_NAMESPACE {
namespace {

void RunSlice(const GatedDeltaBatch& batch, const GatedDeltaTile& tile, int32_t first,
              int32_t count) {
  thread_local const auto slice = std::make_unique_for_overwrite<DeltaSlice>();
  [[maybe_unused]] const FlushDenormals flush;
  slice->Run(batch, tile, first, count);
}

// Each slice prepares every token anew, so they are narrow only where threads would be idle.
int32_t SliceColumns(const GatedDeltaBatch& batch, int threads) {
  int32_t columns = kSliceColumns;
  while (columns > kStripColumns &&
         int64_t{batch.tile_count} * CeilDiv(batch.shape.value_size, columns) < threads) {
    columns /= 2;
  }
  return columns;
}

// On one core: about twice the time of a 2.6 GHz Ice Lake.
double SecondsPerToken(const GatedDeltaShape& shape) {
  constexpr double kSecondsPerStateVector = 3.4e-9;
  constexpr double kSecondsPerSlice = 150e-9;
  const double seconds_per_key_vector = shape.gate_per_channel ? 30e-9 : 10e-9;
  const int32_t state_vectors = shape.key_size * RoundUp(shape.value_size, kStripColumns) / kLanes;
  return kSecondsPerStateVector * state_vectors +
         CeilDiv(shape.value_size, kSliceColumns) *
             (kSecondsPerSlice + seconds_per_key_vector * CeilDiv(shape.key_size, kLanes));
}

}  // namespace
}  // namespace attnd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace attnd::cpu {
namespace {

HWY_EXPORT(RunSlice);
HWY_EXPORT(SliceColumns);
HWY_EXPORT(SecondsPerToken);

}  // namespace

GatedDeltaTraits GatedDelta::Traits(const GatedDeltaShape& shape,
                                    std::span<const int32_t> /*lengths*/) const {
  // To read an element of the initial state and write it to the final one.
  constexpr double kSecondsPerStateElement = 2e-9;
  return {.path = "recurrent",
          .concurrent_tiles = pool_->threads(),
          .seconds_per_tile = 300e-9 + kSecondsPerStateElement * shape.state_size(),
          .seconds_per_token = HWY_DYNAMIC_DISPATCH(SecondsPerToken)(shape)};
}

absl::Status GatedDelta::Run(const GatedDeltaBatch& batch, StreamHandle /*stream*/) const {
  const GatedDeltaTraits traits = Traits(batch.shape, {});
  double seconds = 0;
  for (const GatedDeltaTile& tile : std::span(batch.tiles, batch.tile_count)) {
    const GatedDeltaSequence& sequence = batch.sequences[tile.sequence];
    seconds += traits.seconds_per_tile + traits.seconds_per_token * sequence.length;
  }
  const int32_t columns = HWY_DYNAMIC_DISPATCH(SliceColumns)(batch, pool_->threads());
  const int64_t slices = CeilDiv(batch.shape.value_size, columns);
  pool_->ShareIfWorthIt(seconds, batch.tile_count * slices, [&](int64_t index) {
    const auto first = static_cast<int32_t>(index % slices * columns);
    HWY_DYNAMIC_DISPATCH(RunSlice)(batch, batch.tiles[index / slices], first,
                                   std::min(columns, batch.shape.value_size - first));
  });
  return absl::OkStatus();
}

}  // namespace attnd::cpu
#endif  // HWY_ONCE
