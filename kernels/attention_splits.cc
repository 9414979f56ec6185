#include "kernels/attention_splits.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace attnd {
namespace {

// With more rows to a key/value head, parts of a fixed length would be as large as the keys.
constexpr int32_t kMaxFixedSplitRows = 512;
// This many sequences fill a device unsplit. Their parts would grow with queries times keys, where
// the keys that they share do not.
constexpr int32_t kMaxFixedSplitSharers = 64;

// A request is split as if it ran alone. This bounds what that wastes when it does not.
constexpr double kMinSplitKeys = 256;
// And this bounds its parts: to about so many tiles for each worker.
constexpr int kMaxWaves = 8;
// Costs, as the bytes that an H100 could read in the time: for each worker to start a tile, for the
// merge's launch, for each row that it merges, and for a second of a cautious estimate.
constexpr double kWaveBytes = 4e6;
constexpr double kMergeBytes = 12e6;
constexpr double kMergeRowBytes = 4e3;
constexpr double kEstimatedSecondBytes = 1.5e12;
// Two fits to the times of ragged requests that wait on memory. A tile that is left alone takes
// this share of its time on a full device, and parts cost this many times their bytes.
constexpr double kLoneTileTime = 0.8;
constexpr double kRaggedPartCost = 2;
// Tiles that read the same keys wait less on memory, so a device needs more of them to be busy.
constexpr double kRereadingBusyShare = 0.55;

// Steps on forks of one context read a split once for all, if it is the same in each and ends
// within what they have in common. So their splits are powers of two. Each
// step gets kSharedSplits, or as many as cost at most kSharingSlowdown in kMaxSharingWaves.
constexpr double kSharedSplits = 16;
constexpr double kSharingSlowdown = 1.012;
constexpr int kMaxSharingWaves = 64;

// In keys of one tile, where a key takes as long as reading `key_bytes`.
struct Overheads {
  double start;
  double parts;
  double merge;
};

Overheads OverheadsOf(const AttentionShape& shape, const AttentionTraits& traits,
                      const AttentionExtent& extent, double key_bytes) {
  const double all_bytes = traits.concurrent_tiles * key_bytes;
  const double rows = std::min<double>(traits.tile.queries, extent.queries) * traits.tile.heads;
  // Parts are written, and read again.
  return {
      .start = kWaveBytes / all_bytes,
      .parts = 2 * rows * shape.part_size() * sizeof(float) / key_bytes,
      .merge = (kMergeBytes + kMergeRowBytes * extent.total_queries * shape.q_heads) / all_bytes};
}

// Each of these gives the length of split with which a request ends soonest, or 0. Here the longest
// tiles start first, so the workers end within about half a tile of each other.
double FitRaggedSplits(const AttentionShape& shape, const AttentionTraits& traits,
                       const AttentionExtent& extent) {
  const double tiles = CountUnsplitTiles(shape, extent, traits.tile);
  const double workers = traits.concurrent_tiles;
  const double longest = extent.keys;
  const double read_bytes = shape.page().token_bytes();
  const double math_bytes = traits.seconds_per_key * kEstimatedSecondBytes / workers;
  // Whether arithmetic sets a tile's time, and not memory. Its empty rows then count too.
  const bool computes =
      traits.busy_share == 1 && tiles * math_bytes > extent.sequences * shape.kv_heads * read_bytes;
  const auto [start, parts, merge] =
      OverheadsOf(shape, traits, extent, std::max(read_bytes, computes ? math_bytes : 0));
  const double query_tiles = computes ? extent.QueryTiles(traits.tile.queries)
                                      : extent.total_queries / traits.tile.queries;
  const double walked = query_tiles * extent.total_scores / extent.total_queries;
  const int32_t head_tiles = shape.q_heads / traits.tile.heads;
  const double share = head_tiles * std::max(extent.total_keys, walked) / workers;

  const double overhead = start + (computes ? 1 : kRaggedPartCost) * parts;
  const double length =
      std::max({std::sqrt(2 * share * overhead), share / kMaxWaves, kMinSplitKeys});
  const double split = share * (1 + overhead / length) + length / 2 + merge;
  const double unsplit = std::max((computes ? 1 : kLoneTileTime) * longest, share + longest / 4);
  if (tiles < workers && (computes || split < unsplit)) {
    // So few may do better in one wave. Each one's last split is about half empty.
    const double in_wave = std::max(share * workers / (workers - tiles / 2), kMinSplitKeys);
    if (in_wave + overhead + merge < std::min(split, unsplit)) return in_wave;
  }
  return length < longest && split < unsplit ? length : 0;
}

// Tiles that are alike run in waves, and the last should be full.
double FitEvenSplits(const AttentionShape& shape, const AttentionTraits& traits,
                     const AttentionExtent& extent) {
  const double tiles = CountUnsplitTiles(shape, extent, traits.tile);
  const double workers = traits.concurrent_tiles;
  const double longest = extent.keys;
  const auto [start, parts, merge] = OverheadsOf(shape, traits, extent, shape.page().token_bytes());
  const bool rereads = tiles > extent.sequences * shape.kv_heads;
  const double busy_share = std::max(traits.busy_share, rereads ? kRereadingBusyShare : 0);
  const auto time = [&](double splits, double length) {
    const double waves = tiles * splits / workers;
    const double last = waves - (std::ceil(waves) - 1);
    return (waves - last + std::max(last, busy_share)) * length + std::ceil(waves) * start;
  };
  double best_length = 0;
  double best_time = time(1, longest);
  for (int halves = 1; halves <= 2 * kMaxWaves; halves += halves == 1 ? 1 : 2) {
    const double splits =
        std::min(std::floor(halves * workers / 2 / tiles), std::ceil(longest / kMinSplitKeys));
    if (splits < 2) continue;
    const double split_time = time(splits, longest / splits + parts) + merge;
    if (split_time >= best_time) continue;
    best_length = longest / splits;
    best_time = split_time;
  }
  if (extent.queries > traits.tile.queries / 2) return best_length;

  const auto step_time = [&](double length) {
    return length == 0 ? time(1, longest) : time(longest / length, length + parts) + merge;
  };
  const auto longest_length =
      static_cast<int32_t>(std::bit_floor(static_cast<uint32_t>(extent.keys - 1)));
  int32_t fitted = 0;
  for (int32_t length = longest_length; length >= traits.min_step_split_keys; length /= 2) {
    if (tiles * longest / length > kMaxSharingWaves * workers) break;
    const bool enough = fitted != 0 && longest / fitted >= kSharedSplits;
    if (step_time(length) < std::max(step_time(fitted), enough ? 0 : kSharingSlowdown * best_time))
      fitted = length;
  }
  return fitted;
}

double FitSplits(const AttentionShape& shape, const AttentionTraits& traits,
                 const AttentionExtent& extent) {
  if (extent.keys <= kMinSplitKeys) return 0;
  const bool alike = extent.total_scores >= 0.9 * extent.sequences * extent.queries * extent.keys;
  return alike ? FitEvenSplits(shape, traits, extent) : FitRaggedSplits(shape, traits, extent);
}

}  // namespace

double CountUnsplitTiles(const AttentionShape& shape, const AttentionExtent& extent,
                         TileShape tile) {
  const int32_t head_tiles = shape.q_heads / tile.heads;
  return head_tiles * extent.QueryTiles(tile.queries);
}

Splitter::Splitter(const AttentionShape& shape, const AttentionTraits& traits,
                   const AttentionExtent& extent) {
  if (traits.fits_splits) {
    const auto length = static_cast<int32_t>(std::ceil(FitSplits(shape, traits, extent)));
    length_ = RoundUp(length, traits.split_keys);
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
