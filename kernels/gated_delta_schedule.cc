#include "kernels/gated_delta_schedule.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>

#include "kernels/launch_cutter.h"

namespace attnd {
namespace {

constexpr std::array kPhases = {GatedDeltaPhase::kSummarise, GatedDeltaPhase::kJoin,
                                GatedDeltaPhase::kOutput};

// The tiles of all heads at one place.
struct Piece {
  GatedDeltaTile tile;
  int32_t tokens;
};

void AddPieces(GatedDeltaPhase phase, int32_t index, const GatedDeltaSequence& sequence,
               std::vector<Piece>& pieces) {
  const int32_t last = sequence.segments() - 1;
  const auto add = [&](int32_t segment, int32_t tokens, bool transition) {
    pieces.push_back({{.sequence = index, .segment = segment, .transition = transition}, tokens});
  };
  if (phase == GatedDeltaPhase::kJoin) {
    if (last > 1) add(0, 0, false);
    return;
  }
  for (int32_t segment = 0; segment < last; ++segment) add(segment, sequence.segment_length, false);
  // An M takes less time than an N, so they come last.
  for (int32_t segment = 1; phase == GatedDeltaPhase::kSummarise && segment < last; ++segment) {
    add(segment, sequence.segment_length, true);
  }
  if (phase == GatedDeltaPhase::kOutput) {
    add(last, sequence.length - last * sequence.segment_length, false);
  }
}

// For one head: an N for each segment but the last, and an M for each of those but the first.
int64_t SummaryTiles(const GatedDeltaSequence& sequence) {
  return std::max<int64_t>(0, 2 * int64_t{sequence.segments()} - 3);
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
  for (const GatedDeltaPhase phase : kPhases) {
    std::vector<Piece> pieces;
    for (int32_t index = 0; index < std::ssize(sequences); ++index) {
      AddPieces(phase, index, sequences[index], pieces);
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
  double summaries = 0;
  double outputs = 0;
  int32_t longest = 0;
  for (const int32_t length : lengths) {
    const GatedDeltaSequence sequence = {.length = length, .segment_length = traits.segment_length};
    summaries += static_cast<double>(SummaryTiles(sequence));
    outputs += traits.seconds_per_tile * sequence.segments() + traits.seconds_per_token * length;
    longest = std::max(longest, sequence.segments() > 1 ? traits.segment_length : length);
  }
  const double tile = TileSeconds(traits, longest);
  return PhaseSeconds(summaries * shape.state_heads() * tile, tile, traits.concurrent_tiles) +
         PhaseSeconds(outputs * shape.out_heads(), tile, traits.concurrent_tiles);
}

}  // namespace attnd
