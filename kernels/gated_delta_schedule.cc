#include "kernels/gated_delta_schedule.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>

#include "kernels/launch_cutter.h"

namespace attnd {
namespace {

// One phase of each sequence's segments from `first` up to `end(segments)`.
struct Stage {
  GatedDeltaPhase phase;
  int32_t first;
  int32_t (*end)(int32_t segments);
};

constexpr std::array<Stage, 4> kStages = {
    {{GatedDeltaPhase::kOutput, 0, [](int32_t /*segments*/) { return 1; }},
     {GatedDeltaPhase::kSummarise, 1, [](int32_t segments) { return segments - 1; }},
     {GatedDeltaPhase::kJoin, 0, [](int32_t segments) { return segments > 2 ? 1 : 0; }},
     {GatedDeltaPhase::kOutput, 1, [](int32_t segments) { return segments; }}}};

// The tiles of all heads at one place.
struct Piece {
  GatedDeltaTile tile;
  int32_t tokens;
};

// For one head: one for each segment but the first and the last.
int64_t SummaryTiles(const GatedDeltaSequence& sequence) {
  return std::max<int64_t>(0, sequence.segments() - 2);
}

double TileSeconds(const GatedDeltaTraits& traits, int32_t tokens) {
  return traits.seconds_per_tile + traits.seconds_per_token * tokens;
}

// As if the work ran in whole waves of its longest tile.
double PhaseSeconds(double tile_seconds, double longest, int32_t concurrent_tiles) {
  return tile_seconds == 0 ? 0 : longest * std::ceil(tile_seconds / longest / concurrent_tiles);
}

}  // namespace

GatedDeltaSchedule ScheduleGatedDelta(const GatedDeltaShape& shape, const GatedDeltaTraits& traits,
                                      std::span<const GatedDeltaSequence> sequences) {
  GatedDeltaSchedule schedule;
  for (const auto& [phase, first, end] : kStages) {
    std::vector<Piece> pieces;
    for (int32_t index = 0; index < std::ssize(sequences); ++index) {
      const GatedDeltaSequence& sequence = sequences[index];
      for (int32_t segment = first, stop = end(sequence.segments()); segment < stop; ++segment) {
        const int32_t tokens = sequence.SegmentStart(segment + 1) - sequence.SegmentStart(segment);
        pieces.push_back({{.sequence = index, .segment = segment},
                          phase == GatedDeltaPhase::kJoin ? 0 : tokens});
      }
    }
    std::ranges::stable_sort(pieces, std::greater(), &Piece::tokens);
    LaunchCutter cutter(traits.concurrent_tiles);
    for (Piece piece : pieces) {
      for (; piece.tile.head < shape.out_heads(); ++piece.tile.head) {
        if (phase != GatedDeltaPhase::kOutput && !shape.OwnsState(piece.tile.head)) continue;
        schedule.tiles.push_back(piece.tile);
        cutter.AddTile(TileSeconds(traits, piece.tokens));
      }
    }
    for (const int32_t size : cutter.sizes()) schedule.launches.push_back({phase, size});
  }
  return schedule;
}

int64_t CountTiles(const GatedDeltaShape& shape, const GatedDeltaSequence& sequence) {
  const int64_t joins = sequence.segments() > 2 ? 1 : 0;
  return (SummaryTiles(sequence) + joins) * shape.state_heads() +
         int64_t{sequence.segments()} * shape.out_heads();
}

int64_t ScratchBytes(const GatedDeltaShape& shape, const GatedDeltaSequence& sequence) {
  const int64_t summaries = int64_t{sequence.segments() - 1} * shape.state_heads();
  return summaries * shape.summary_size() * int64_t{sizeof(float)};
}

double EstimateSeconds(const GatedDeltaShape& shape, const GatedDeltaTraits& traits,
                       std::span<const int32_t> lengths) {
  double first_seconds = 0;
  int32_t longest_first = 0;
  double summaries = 0;
  double later_segments = 0;
  for (const int32_t length : lengths) {
    const GatedDeltaSequence sequence = {.length = length, .segment_length = traits.segment_length};
    first_seconds += TileSeconds(traits, sequence.SegmentStart(1));
    longest_first = std::max(longest_first, sequence.SegmentStart(1));
    summaries += static_cast<double>(SummaryTiles(sequence));
    later_segments += sequence.segments() - 1;
  }
  const auto waves = [](double tiles, int64_t workers) {
    return std::ceil(tiles / static_cast<double>(std::max<int64_t>(workers, 1)));
  };
  const int32_t workers = traits.concurrent_tiles;
  const double first =
      PhaseSeconds(first_seconds * shape.out_heads(), TileSeconds(traits, longest_first), workers);
  const double segment = TileSeconds(traits, traits.segment_length);
  const int64_t busy = traits.launches_overlap ? std::ssize(lengths) * shape.out_heads() : 0;
  const double summary =
      waves(summaries * shape.state_heads() * traits.summary_width, workers - busy) *
      traits.summary_share * segment;
  return (traits.launches_overlap ? std::max(first, summary) : first + summary) +
         waves(later_segments * shape.out_heads(), workers) * segment;
}

}  // namespace attnd
