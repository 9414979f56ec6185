#include "kernels/attention_splits.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <tuple>
#include <utility>

#include "kernels/attention_time.h"

namespace attnd {
namespace {

// With more rows to a key/value head, parts of a fixed length would be as large as the keys.
constexpr int32_t kMaxFixedSplitRows = 512;
// This many sequences fill a device unsplit. Their parts would grow with queries times keys, where
// the keys that they share do not.
constexpr int32_t kMaxFixedSplitSharers = 64;

// A request is split as if it ran alone. This bounds its parts, and what they waste when it does
// not: to about so many tiles for each worker, unless such splits would be out of step.
constexpr int kMaxWaves = 8;
// From each length of split that is tried to the next. The best is then refined.
constexpr double kLengthRatio = 1.2;
// A request that takes this long is worth a finer search.
constexpr double kLongSeconds = 2e-4;
constexpr double kFineLengthRatio = 1.05;

// What steps cost, as the bytes that an H100 could read in the time: for each worker to start a
// tile, for the merge's launch, and for each row and each split that it merges.
constexpr double kWaveBytes = 4e6;
constexpr double kMergeBytes = 12e6;
constexpr double kMergeRowBytes = 4e3;
constexpr double kMergeSplitBytes = 6e4;
// Tiles that read the same keys wait less on memory, so a device needs more of them to be busy.
constexpr double kRereadingBusyShare = 0.55;

// Steps on forks of one context read a split once for all, if it is the same in each and ends
// within what they have in common. So their splits are powers of two. Each
// step gets kSharedSplits, or as many as cost at most kSharingSlowdown in kMaxSharingWaves.
constexpr double kSharedSplits = 16;
constexpr double kSharingSlowdown = 1.012;
constexpr int kMaxSharingWaves = 64;
// Steps of several queries have larger parts, and get those splits only if they cost this little.
constexpr double kDraftSharingSlowdown = 1.03;

// This and FitStepSplits give the length of split with which a request ends soonest, or 0.
int32_t SearchSplits(const TimeModel& model, const AttentionTraits& traits, int32_t longest) {
  int32_t best = 0;
  TimeModel::Time time = model.Predict(0);
  double best_seconds = time.seconds;
  const double shortest = std::max({std::min(model.even_share() / kMaxWaves, model.in_step_keys()),
                                    1.0 * traits.split_keys, 1.0 * traits.pace.min_split_keys});
  const double ratio = time.even_seconds > kLongSeconds ? kFineLengthRatio : kLengthRatio;
  int32_t length = longest;
  const auto attempt = [&](double most) {
    const int64_t tight = model.Tighten(most);
    if (tight >= longest || tight == length) return;
    length = static_cast<int32_t>(tight);
    time = model.Predict(length);
    if (time.seconds < best_seconds) std::tie(best, best_seconds) = std::pair(length, time.seconds);
  };
  // Longer splits would leave most workers idle.
  double most = std::min(longest - 1.0, 4 * model.even_share() + kMaxUnsplitKeys);
  while (most > shortest / ratio && time.even_seconds < best_seconds) {
    attempt(std::max(most, shortest));
    most = std::min<double>(most, length) / ratio;
  }
  // Times fall with the length until the tiles no longer fit their waves.
  for (const double step : {1.09, 1.045, 1.02}) {
    if (best / step >= shortest) attempt(best / step);
  }
  return best;
}

// Steps wait on memory, and those of equal lengths run in waves. Times here are in keys of a tile.
int32_t FitStepSplits(const AttentionShape& shape, const AttentionTraits& traits,
                      const AttentionExtent& extent) {
  const double tiles = CountUnsplitTiles(shape, extent, traits.tile);
  const double workers = traits.concurrent_tiles;
  const double longest = extent.keys;
  const double key_bytes = shape.page().token_bytes();
  const double start = kWaveBytes / (workers * key_bytes);
  // Parts are written, and read again.
  const double parts =
      2.0 * extent.queries * traits.tile.heads * shape.part_size() * sizeof(float) / key_bytes;
  const double merge =
      (kMergeBytes + kMergeRowBytes * extent.total_queries * shape.q_heads) / (workers * key_bytes);
  const bool rereads = tiles > extent.sequences * shape.kv_heads;
  const double busy_share = std::max(traits.busy_share, rereads ? kRereadingBusyShare : 0);
  const auto time = [&](double splits) {
    const double waves = tiles * splits / workers;
    const double last = waves - (std::ceil(waves) - 1);
    const double length = longest / splits + (splits > 1 ? parts : 0);
    const double drift = DriftSlowdown(shape, traits, tiles * splits, longest / splits);
    return (waves - last + std::max(last, busy_share)) * length * drift + std::ceil(waves) * start +
           (splits > 1 ? merge + splits * kMergeSplitBytes / (workers * key_bytes) : 0);
  };
  double best_time = time(1);
  for (int halves = 1; halves <= 2 * kMaxWaves; halves += halves == 1 ? 1 : 2) {
    const double splits =
        std::min(std::floor(halves * workers / 2 / tiles), std::ceil(longest / kMaxUnsplitKeys));
    if (splits >= 2) best_time = std::min(best_time, time(splits));
  }

  const auto time_with = [&](int32_t length) { return time(length == 0 ? 1 : longest / length); };
  const auto longest_length =
      static_cast<int32_t>(std::bit_floor(static_cast<uint32_t>(extent.keys - 1)));
  int32_t fitted = 0;
  for (int32_t length = longest_length; length >= traits.min_step_split_keys; length /= 2) {
    if (tiles * longest / length > kMaxSharingWaves * workers) break;
    const bool enough = fitted != 0 && longest / fitted >= kSharedSplits;
    if (time_with(length) < std::max(time_with(fitted), enough ? 0 : kSharingSlowdown * best_time))
      fitted = length;
  }
  return RoundUp(fitted, traits.split_keys);
}

int32_t FitSplits(const AttentionShape& shape, const AttentionTraits& traits,
                  const AttentionExtent& extent) {
  if (extent.keys <= traits.max_unsplit_keys) return 0;
  const bool alike = extent.total_scores >= 0.9 * extent.sequences * extent.queries * extent.keys;
  const bool could_share = alike && extent.queries <= traits.tile.queries / 2;
  if (could_share && extent.queries == 1) return FitStepSplits(shape, traits, extent);
  const TimeModel model(shape, traits, extent);
  const int32_t fastest = SearchSplits(model, traits, extent.keys);
  if (!could_share) return fastest;
  const int32_t shared = FitStepSplits(shape, traits, extent);
  const double most_seconds = kDraftSharingSlowdown * model.Predict(fastest).seconds;
  return model.Predict(shared).seconds <= most_seconds ? shared : fastest;
}

}  // namespace

double CountUnsplitTiles(const AttentionShape& shape, const AttentionExtent& extent,
                         TileShape tile) {
  const int32_t head_tiles = shape.q_heads / tile.heads;
  return head_tiles * extent.QueryTiles(tile.queries);
}

double PredictSeconds(const AttentionShape& shape, const AttentionTraits& traits,
                      const AttentionExtent& extent) {
  return TimeModel(shape, traits, extent).Predict(FitSplits(shape, traits, extent)).seconds;
}

Splitter::Splitter(const AttentionShape& shape, const AttentionTraits& traits,
                   const AttentionExtent& extent) {
  if (traits.fits_splits) {
    length_ = FitSplits(shape, traits, extent);
  } else if (extent.key_sharers <= kMaxFixedSplitSharers) {
    length_ = traits.split_keys;
    max_queries_ = kMaxFixedSplitRows / shape.group_size();
  }
}

void Splitter::Split(AttentionSequence& sequence) const {
  // Every tile has a part for every split. Under a window that slides far, most would be empty.
  const bool worth_it = length_ != 0 && sequence.q_len > 0 && sequence.q_len <= max_queries_ &&
                        sequence.Window(0, sequence.q_len - 1).size() / 2 <=
                            std::max(sequence.WidestWindow(), length_);
  sequence.SplitEvery(worth_it ? length_ : 0);
}

}  // namespace attnd
