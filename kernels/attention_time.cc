// The constants, and the paces of the Hopper and decode kernels, fit 81,000 times of 4,950 requests
// on an H100, with a median error of 5%. Those of DriftSlowdown fit 1,250 steps.
#include "kernels/attention_time.h"

#include <algorithm>
#include <cmath>
#include <cstddef>

namespace attnd {
namespace {

constexpr double kBytesPerSecond = 2.7e12;
// Once most workers are done, the rest no longer keep memory busy. So of the time that they still
// take, this share is not hidden by reading: after a single wave, and after several.
constexpr double kExposedEnd = 0.33;
constexpr double kExposedLastWave = 0.9;
// How much the multiprocessors that have one more tile than the others hold up a single wave.
constexpr double kUnevenWeight = 0.6;
// For DriftSlowdown, where heads fill whole sectors and where they do not.
constexpr int32_t kLineBytes = 128;
constexpr int32_t kSectorBytes = 32;
constexpr double kSlowdownPerKey = 5e-5;
constexpr double kSplitSectorSlowdownPerKey = 1.5e-4;
constexpr double kMaxDriftKeys = 8192;
// A head's last tile is faster if it has few rows. In later waves its tiles then start apart, and
// over more keys than this they no longer find each other's in L2.
constexpr double kMaxInStepKeys = 4096;
constexpr double kMaxOutOfStepSlowdown = 2;
// The share of a tile's time that does not fall with the row groups that it uses.
constexpr double kRowlessShare = 0.5;
// For the merge's launch, for each of its rows, and for writing and reading a byte of parts.
constexpr double kMergeSeconds = 1.75e-6;
constexpr double kMergeRowSeconds = 3.4e-10;
constexpr double kPartByteSeconds = 4.5e-13;

constexpr size_t kMaxBandsEach = 8;

double TimeOfRowGroups(int32_t used, int32_t groups) {
  return kRowlessShare + (1 - kRowlessShare) * used / groups;
}

// How long workers take over tiles that they start longest first. Lengths are kept in a histogram,
// as a plan has no time to sort them.
class Waves {
 public:
  explicit Waves(float bound) : bins_per_key_((kBins - 1) / bound) {}

  void Add(float tiles, float keys) {
    Bin& bin = bins_[std::clamp(static_cast<int32_t>(keys * bins_per_key_), 0, kBins - 1)];
    bin.tiles += tiles;
    bin.keys = std::max(bin.keys, tiles > 0 ? keys : 0);
    tiles_ += tiles;
    keys_ += tiles * keys;
  }

  double tiles() const { return tiles_; }
  double keys() const { return keys_; }

  // In keys. Each wave's first tile follows the last one of every earlier wave. Those of the last
  // wave take `last_time` of their own.
  double Longest(double workers, double last_time) const {
    const double last_wave = std::ceil(tiles_ / workers) - 1;
    double longest = last_wave > 0 ? keys_ / workers : 0;
    double before = 0;
    double earlier_waves = 0;
    for (int32_t i = kBins - 1; i >= 0; --i) {
      const auto [tiles, keys] = bins_[i];
      if (tiles == 0) continue;
      const double wave = std::ceil((before + tiles) / workers) - 1;
      const double waves_before = std::floor(before / workers);
      if (wave * workers >= before) {
        const double start = earlier_waves + (wave - waves_before) * keys;
        longest = std::max(longest, start + keys * (wave == last_wave ? last_time : 1));
        if (wave > waves_before) longest = std::max(longest, start);
      }
      before += tiles;
      earlier_waves += (std::floor(before / workers) - waves_before) * keys;
    }
    return longest;
  }

 private:
  static constexpr int32_t kBins = 16;
  struct Bin {
    float tiles;
    // The most that one has.
    float keys;
  };

  std::array<Bin, kBins> bins_ = {};
  float bins_per_key_;
  double tiles_ = 0;
  double keys_ = 0;
};

}  // namespace

bool FillsSectors(const AttentionShape& shape) {
  return HeadBytes(shape.dtype, shape.key_size) % kSectorBytes == 0;
}

double DriftSlowdown(const AttentionShape& shape, const AttentionTraits& traits, double tiles,
                     double keys) {
  if (tiles <= traits.pace.multiprocessors) return 1;
  keys = std::min(keys, kMaxDriftKeys);
  if (!FillsSectors(shape)) return 1 + kSplitSectorSlowdownPerKey * keys;
  const bool shares_lines =
      shape.kv_heads > 1 && HeadBytes(shape.dtype, shape.key_size) % kLineBytes != 0;
  return shares_lines ? 1 + kSlowdownPerKey * keys : 1;
}

double TimeOfUsedRows(const AttentionExtent& extent, TileShape tile, int32_t groups) {
  const int64_t rows = int64_t{std::min(extent.queries, tile.queries)} * tile.heads;
  const auto used = static_cast<int32_t>(CeilDiv<int64_t>(rows, AttentionPace::kGroupRows));
  return TimeOfRowGroups(std::min(used, groups), groups);
}

TimeModel::TimeModel(const AttentionShape& shape, const AttentionTraits& traits,
                     const AttentionExtent& extent)
    : shape_(shape), traits_(traits) {
  double sequences = extent.sequences;
  double queries = extent.total_queries;
  double keys = extent.total_keys;
  const std::span listed = extent.listed();
  const auto bands_each =
      static_cast<int32_t>(std::min(bands_.size() / (listed.size() + 1), kMaxBandsEach));
  for (auto next = listed.begin(); next != listed.end();) {
    const auto first = next;
    const AttentionExtent::Lengths& lengths = *first;
    while (next != listed.end() && *next == lengths) ++next;
    const auto count = static_cast<double>(next - first);
    AddBands(count, lengths, bands_each);
    sequences -= count;
    queries -= count * lengths.queries;
    keys -= count * lengths.middle_keys;
  }
  if (sequences > 0) {
    const auto mean_keys = static_cast<int32_t>(keys / sequences);
    AddBands(sequences, {mean_keys, mean_keys, static_cast<int32_t>(queries / sequences)}, 1);
  }

  tile_time_ = TimeOfUsedRows(extent, traits.tile, traits.pace.row_groups);
  const int32_t last_queries = extent.queries % traits.tile.queries;
  const bool light = extent.queries > traits.tile.queries && last_queries != 0 &&
                     last_queries <= traits.tile.queries * 2 / 3;
  in_step_keys_ = light ? kMaxInStepKeys : INFINITY;
  strip_time_ = TimeOfRowGroups(1, traits.pace.row_groups);
}

// Later queries mostly see more keys, so their tiles are in other bands.
void TimeModel::AddBands(double sequences, const AttentionExtent::Lengths& lengths, int32_t most) {
  const TileShape& tile = traits_.tile;
  const int32_t head_tiles = shape_.q_heads / tile.heads;
  const double query_tiles = std::ceil(1.0 * lengths.queries / tile.queries);
  const double spread = 2.0 * (lengths.keys - lengths.middle_keys);
  const double keys_per_query = spread / lengths.queries;
  const double wanted = 1 + std::ceil(2 * most * spread / (lengths.keys + 1.0));
  const auto bands = static_cast<int32_t>(std::min({query_tiles, wanted, 1.0 * most}));
  for (int32_t band = 0; band < bands; ++band) {
    const double first = std::floor(band * query_tiles / bands);
    const double end = std::floor((band + 1) * query_tiles / bands);
    const double end_query = std::min<double>(end * tile.queries, lengths.queries);
    // One of the band's later tiles stands for all.
    const double later_queries = lengths.queries - end_query + (end - first - 1) * tile.queries / 4;
    const double keys = std::max(lengths.keys - keys_per_query * later_queries, 1.0);
    const double tiles = sequences * head_tiles * (end - first);
    const double rows = sequences * shape_.q_heads * (end_query - first * tile.queries);
    bands_[band_count_++] = {static_cast<float>(tiles), static_cast<float>(rows),
                             static_cast<float>(keys), static_cast<float>(lengths.keys)};
    even_share_ += tiles * keys / traits_.concurrent_tiles;
  }
  key_bytes_ += sequences * lengths.keys * shape_.kv_heads * shape_.page().token_bytes();
}

int64_t TimeModel::Tighten(double length) const {
  float tight = 1;
  for (const Band& band : bands()) {
    const float splits = std::ceil(band.sequence_keys / static_cast<float>(length));
    tight = std::max(tight, band.sequence_keys / std::max(splits, 1.0F));
  }
  return RoundUp<int64_t>(std::llround(std::ceil(tight)), traits_.split_keys);
}

TimeModel::Time TimeModel::Predict(int32_t length) const {
  const AttentionPace& pace = traits_.pace;
  const auto step = static_cast<float>(traits_.split_keys);
  const auto cost = [&](float keys) { return std::ceil(keys / step) * step + pace.start_keys; };
  const float most = band_count_ == 0 ? 1 : std::max(bands_[0].sequence_keys, 1.0F);
  const float split = length == 0 ? most : static_cast<float>(length);
  Waves waves(cost(split));
  float whole_tiles = 0;
  double parts = 0;
  double merged_rows = 0;
  for (const Band& band : bands()) {
    const float splits = std::max(std::ceil(band.sequence_keys / split), 1.0F);
    const float whole = std::ceil(band.keys / split) - 1;
    whole_tiles += band.tiles * whole;
    waves.Add(band.tiles, cost(band.keys - whole * split));
    // Splits that a tile does not see still take a step.
    if (splits > whole + 1) waves.Add(band.tiles * (splits - whole - 1), cost(1));
    if (splits == 1) continue;
    parts += band.rows * splits;
    merged_rows += band.rows;
  }
  waves.Add(whole_tiles, cost(split));

  const double merge = kMergeSeconds + kMergeRowSeconds * merged_rows +
                       kPartByteSeconds * parts * shape_.part_size() * sizeof(float);
  const double workers = traits_.concurrent_tiles;
  const bool in_strips =
      pace.cuts_last_wave && std::fmod(waves.tiles() - 1, workers) + 1 <= workers / pace.row_groups;
  const double longest = waves.Longest(workers, in_strips ? strip_time_ / tile_time_ : 1);
  double slowdown = DriftSlowdown(shape_, traits_, waves.tiles(), split);
  if (waves.tiles() > workers)
    slowdown *= std::clamp(split / in_step_keys_, 1.0, kMaxOutOfStepSlowdown);
  const double memory = key_bytes_ / kBytesPerSecond;
  const double fixed = pace.launch_seconds + (parts > 0 ? merge : 0);
  const double tiles = waves.tiles();
  return {fixed + AttendSeconds(tiles, waves.keys(), longest, slowdown * memory),
          fixed + AttendSeconds(std::max(tiles, workers), waves.keys(), waves.keys() / workers,
                                memory)};
}

double TimeModel::AttendSeconds(double tiles, double keys, double longest, double memory) const {
  if (tiles == 0) return 0;
  const double workers = traits_.concurrent_tiles;
  const bool one_wave = tiles <= workers;
  const double end = std::max(longest - keys / std::min(tiles, workers), 0.0);
  const double exposed = end * (one_wave ? kExposedEnd : kExposedLastWave);
  const double key_seconds = traits_.pace.lone_seconds_per_key * tile_time_;
  const double walk = key_seconds * (longest - exposed);

  const double load = tiles / traits_.pace.multiprocessors;
  const double uneven =
      one_wave && workers > traits_.pace.multiprocessors ? std::ceil(load) / load - 1 : 0;
  const double arithmetic = traits_.pace.busy_seconds_per_key * keys * (1 + kUnevenWeight * uneven);
  // The largest of the three sets the time, and another that comes close adds to it.
  const auto cube = [](double x) { return x * x * x; };
  return std::cbrt(cube(walk) + cube(arithmetic) + cube(memory)) + key_seconds * exposed;
}

}  // namespace attnd
