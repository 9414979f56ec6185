#include "kernels/attention_schedule.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "kernels/launch_cutter.h"

namespace attnd {
namespace {

// Keys and values that the tiles under way may read between them. An H100's 50 MB of L2 is two
// halves that each keep their own copy of what all blocks read, and q and out pass through too.
constexpr int64_t kGroupBytes = int64_t{16} << 20;

struct WeighedTile {
  AttentionTile tile;
  int32_t keys;
};

int32_t QueriesOfTile(const AttentionSequence& sequence, const TileShape& tile,
                      int32_t first_query) {
  return std::min(tile.queries, sequence.q_len - first_query);
}

int32_t KeysOfTile(const AttentionSequence& sequence, const TileShape& tile, int32_t first_query) {
  return sequence.Window(first_query, first_query + QueriesOfTile(sequence, tile, first_query) - 1)
      .size();
}

}  // namespace

AttentionSchedule ScheduleAttention(const AttentionShape& shape, const AttentionTraits& traits,
                                    std::span<const AttentionSequence> sequences) {
  std::vector<int32_t> order(sequences.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int32_t i) { return sequences[i].kv_len; });

  const TileShape tile = traits.tile;
  const int64_t key_bytes = ByteCount(shape.dtype, shape.key_pitch() + shape.value_pitch());
  AttentionSchedule schedule;
  LaunchCutter cutter(traits.concurrent_tiles);
  std::vector<WeighedTile> group;
  const auto end_group = [&] {
    std::ranges::stable_sort(group, std::greater(), &WeighedTile::keys);
    for (const WeighedTile& entry : group) {
      schedule.tiles.push_back(entry.tile);
      cutter.AddTile(EstimateTileSeconds(traits, sequences[entry.tile.sequence], entry.tile));
    }
    group.clear();
  };
  int64_t group_bytes = 0;
  for (const int32_t index : order) {
    const AttentionSequence& sequence = sequences[index];
    if (sequence.q_len == 0) continue;
    const int64_t head_bytes = key_bytes * sequence.kv_len;
    for (int32_t kv_head = 0; kv_head < shape.kv_heads; ++kv_head) {
      if (group_bytes + head_bytes > kGroupBytes) {
        end_group();
        group_bytes = 0;
      }
      group_bytes += head_bytes;
      const int32_t first_head = kv_head * shape.group_size();
      for (int64_t query = 0; query < sequence.q_len; query += tile.queries) {
        const auto first_query = static_cast<int32_t>(query);
        const int32_t keys = KeysOfTile(sequence, tile, first_query);
        for (int32_t head = 0; head < shape.group_size(); head += tile.heads) {
          group.push_back({{index, first_query, first_head + head}, keys});
        }
      }
    }
  }
  end_group();
  schedule.launch_sizes = cutter.sizes();
  return schedule;
}

int64_t CountTiles(const AttentionShape& shape, const TileShape& tile, int32_t q_len) {
  return CeilDiv<int64_t>(q_len, tile.queries) * (shape.q_heads / tile.heads);
}

double EstimateTileSeconds(const AttentionTraits& traits, const AttentionSequence& sequence,
                           const AttentionTile& tile) {
  const int32_t rows = QueriesOfTile(sequence, traits.tile, tile.first_query) * traits.tile.heads;
  return traits.TileSeconds(rows, KeysOfTile(sequence, traits.tile, tile.first_query));
}

double EstimateSeconds(const AttentionShape& shape, const AttentionTraits& traits,
                       const AttentionSequence& sequence) {
  // A window's width is piecewise linear in the query, so a few evenly spread tiles give its mean.
  constexpr int64_t kMostSamples = 16;
  const auto query_tiles = CeilDiv<int64_t>(sequence.q_len, traits.tile.queries);
  if (query_tiles == 0) return 0;
  const int64_t samples = std::min(query_tiles, kMostSamples);
  double mean_keys = 0;
  for (int64_t sample = 0; sample < samples; ++sample) {
    const int64_t query_tile = (2 * sample + 1) * query_tiles / (2 * samples);
    const auto first_query = static_cast<int32_t>(query_tile * traits.tile.queries);
    mean_keys += KeysOfTile(sequence, traits.tile, first_query) / static_cast<double>(samples);
  }
  const double mean_rows = sequence.q_len / static_cast<double>(query_tiles) * traits.tile.heads;
  return static_cast<double>(CountTiles(shape, traits.tile, sequence.q_len)) *
         traits.TileSeconds(mean_rows, mean_keys) / traits.concurrent_tiles;
}

}  // namespace attnd
