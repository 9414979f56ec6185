#include "kernels/attention_schedule.h"

#include <algorithm>
#include <functional>
#include <tuple>
#include <utility>

#include "kernels/launch_cutter.h"
#include "kernels/mask_grid.h"
#include "kernels/shared_keys.h"

namespace attnd {
namespace {

// Keys and values that the tiles under way may read between them. An H100's 50 MB of L2 is two
// halves that each keep their own copy of what all blocks read, and q and out pass through too.
constexpr int64_t kGroupBytes = int64_t{16} << 20;
// The last group's longest tiles start late, and would end long after all others if few followed
// them. So it joins the group before unless it has a wave of tiles for every so many keys.
constexpr double kKeysPerLastWave = 700;
constexpr double kMaxLastWaves = 3;
// Tiles of one head whose keys are within this factor are not sorted. That would gain little, and
// part them from the others that read the same keys.
constexpr int64_t kAlikeFactor = 2;
// Up to here, the launch that classifies a mask costs more than the tiles that it could save.
constexpr int32_t kMaxUnclassifiedKeys = 256;

int32_t QueriesOfTile(const AttentionSequence& sequence, const TileShape& tile,
                      int32_t first_query) {
  return std::min(tile.queries, sequence.q_len - first_query);
}

KeyRange WindowOfTile(const AttentionSequence& sequence, const TileShape& tile,
                      int32_t first_query) {
  return sequence.Window(first_query, first_query + QueriesOfTile(sequence, tile, first_query) - 1);
}

int64_t CountTilesOfSplit(const AttentionShape& shape, const TileShape& tile,
                          const AttentionSequence& sequence) {
  return CeilDiv<int64_t>(sequence.q_len, tile.queries) * (shape.q_heads / tile.heads);
}

int64_t SplitRows(const AttentionShape& shape, const AttentionSequence& sequence) {
  const bool merged = sequence.split_keys != 0 && !sequence.stands_in();
  return merged ? int64_t{sequence.q_len} * shape.q_heads : 0;
}

MaskGrid GridOf(const AttentionTraits& traits, const AttentionSequence& sequence) {
  const bool classified = traits.classified_keys != 0 && sequence.mask.column_stride != 0 &&
                          sequence.q_len > 0 && sequence.kv_len > kMaxUnclassifiedKeys;
  return classified ? MaskGrid::Of(sequence, traits.tile, traits.classified_keys) : MaskGrid{};
}

bool MayHaveFaintTiles(const AttentionSequence& sequence) {
  return sequence.mask.IsAdditive() && sequence.max_bias == 0 && sequence.alibi_slopes == nullptr;
}

// The shares in which a sequence's input_bounds are found, or 0 if they could not pay.
int32_t BoundShares(const AttentionShape& shape, const AttentionTraits& traits,
                    const AttentionSequence& sequence) {
  constexpr int64_t kMaxShares = 256;
  constexpr int64_t kRowsPerShare = 512;
  if (!MayHaveFaintTiles(sequence) || GridOf(traits, sequence).size() == 0 ||
      BoundingCost(shape, sequence) > 0.5) {
    return 0;
  }
  const int64_t rows =
      int64_t{sequence.q_len} * shape.q_heads + int64_t{sequence.kv_len} * shape.kv_heads;
  return static_cast<int32_t>(std::min(CeilDiv(rows, kRowsPerShare), kMaxShares));
}

// Such a mask is larger than the keys and values, so it is what should stay in the cache.
bool ShareBias(const AttentionSequence& a, const AttentionSequence& b) {
  return a.mask.IsAdditive() && a.mask.data == b.mask.data && a.mask.batches == 1 &&
         a.mask.heads > 1 && a.mask.row_stride != 0;
}

template <typename Item>
void SortLongestFirst(std::vector<Item>& items) {
  // A decode step's are, and it has no time for a sort.
  if (std::ranges::is_sorted(items, std::greater(), &Item::keys)) return;
  std::ranges::stable_sort(items, std::greater(), &Item::keys);
}

class Scheduler {
 public:
  Scheduler(const AttentionShape& shape, const AttentionTraits& traits,
            std::span<const AttentionSequence> sequences)
      : shape_(shape), traits_(traits), sequences_(sequences), cutter_(traits.concurrent_tiles) {}

  AttentionSchedule Build() && {
    int64_t tiles = 0;
    for (const auto& sequence : sequences_) tiles += CountTiles(shape_, traits_, sequence);
    schedule_.tiles.reserve(tiles);
    AddClassification();
    AddBounds();
    const std::vector<Piece> pieces = ListPieces();
    for (const Piece& piece : pieces) {
      tiles_left_ += CountTilesOfSplit(shape_, traits_.tile, sequences_[piece.sequence]);
    }
    for (auto next = pieces.begin(); next != pieces.end();) {
      const AttentionSequence& first = sequences_[next->sequence];
      const auto end = std::find_if_not(next + 1, pieces.end(), [&](const Piece& piece) {
        return ShareBias(first, sequences_[piece.sequence]);
      });
      AddPieces({next, end});
      next = end;
    }
    EndGroup();
    for (const int32_t size : cutter_.sizes()) {
      schedule_.launches.push_back({AttentionPhase::kAttend, size});
    }
    AddMerges();
    return std::move(schedule_);
  }

 private:
  struct WeighedTile {
    AttentionTile tile;
    int32_t keys;
    double seconds;
  };

  // The keys of a split, or of a sequence that is not split.
  struct Piece {
    int32_t sequence;
    int32_t split;
    int32_t keys;
  };

  // Longest first, so that the short ones even out the workers' ends.
  std::vector<Piece> ListPieces() const {
    std::vector<Piece> pieces;
    for (int32_t index = 0; index < std::ssize(sequences_); ++index) {
      const AttentionSequence& sequence = sequences_[index];
      if (sequence.q_len == 0) continue;
      const int32_t leading = LeadingOwnSplits(sequence);
      for (int32_t split = 0; split < sequence.splits(); ++split) {
        if (split >= leading && split < sequence.first_own_split) continue;
        pieces.push_back({index, split, sequence.InSplit({0, sequence.kv_len}, split).size()});
      }
    }
    SortLongestFirst(pieces);
    return pieces;
  }

  // One piece's heads are innermost, as they are in memory. Several that share a bias go through
  // each head together.
  void AddPieces(std::span<const Piece> pieces) {
    const int32_t heads = pieces.size() == 1 ? shape_.q_heads : group_size_;
    for (int32_t head = 0; head < shape_.q_heads; head += heads) {
      for (const Piece& piece : pieces) AddHeads(piece, head, head + heads);
    }
  }

  void AddHeads(const Piece& piece, int32_t first_head, int32_t end_head) {
    const int64_t head_bytes = int64_t{shape_.page().token_bytes()} * piece.keys;
    const auto min_last_tiles = static_cast<int64_t>(
        traits_.concurrent_tiles * std::min(piece.keys / kKeysPerLastWave, kMaxLastWaves));
    ListFirstHead({.sequence = piece.sequence, .split = piece.split});
    for (int32_t head = first_head; head < end_head; head += group_size_) {
      if (tiles_left_ >= min_last_tiles && group_bytes_ + head_bytes > kGroupBytes) EndGroup();
      tiles_left_ -= std::ssize(first_head_);
      group_bytes_ += head_bytes;
      for (const WeighedTile& tile : first_head_) group_.emplace_back(tile).tile.first_head += head;
    }
  }

  // The tiles that read key/value head 0 of the sequence and split of `tile`.
  void ListFirstHead(AttentionTile tile) {
    const AttentionSequence& sequence = sequences_[tile.sequence];
    first_head_.clear();
    for (int32_t index = (sequence.q_len - 1) / traits_.tile.queries; index >= 0; --index) {
      tile.first_query = index * traits_.tile.queries;
      const KeyRange window = WindowOfTile(sequence, traits_.tile, tile.first_query);
      int32_t keys = sequence.InSplit(window, tile.split).size();
      // Where only a mask tells tiles apart, later queries mostly see more. A mask for each head
      // is mostly a bias that hides nothing, and is better read a head at a time.
      if (sequence.mask.row_stride != 0 && sequence.mask.heads == 1 && sequence.split_keys == 0) {
        keys = std::min(keys, sequence.NearestKey(tile.first_query) + traits_.tile.queries);
      }
      const double seconds = EstimateTileSeconds(traits_, sequence, tile);
      for (int32_t head = 0; head < group_size_; head += traits_.tile.heads) {
        tile.first_head = head;
        first_head_.push_back({tile, keys, seconds});
      }
    }
    const auto [least, most] = std::ranges::minmax(first_head_, {}, &WeighedTile::keys);
    if (kAlikeFactor * least.keys < most.keys) return;
    for (WeighedTile& weighed : first_head_) weighed.keys = most.keys;
  }

  void EndGroup() {
    SortLongestFirst(group_);
    for (const WeighedTile& weighed : group_) {
      schedule_.tiles.push_back(weighed.tile);
      cutter_.AddTile(weighed.seconds);
    }
    if (!group_.empty() && group_.back().keys < group_.front().keys / 2) cutter_.SuggestCut();
    group_.clear();
    group_bytes_ = 0;
  }

  void AddClassification() {
    for (int32_t index = 0; index < std::ssize(sequences_); ++index) {
      const AttentionSequence& sequence = sequences_[index];
      MaskGrid grid = GridOf(traits_, sequence);
      // A sequence's first tile also clears its input_bounds.
      if (sequence.shares_mask_classes)
        grid = {.head_tiles = BoundShares(shape_, traits_, sequence) == 0 ? 0 : 1,
                .query_tiles = 1,
                .words = 1};
      for (int32_t head = 0; head < grid.head_tiles; ++head) {
        for (int32_t query = 0; query < grid.query_tiles; ++query) {
          for (int32_t word = 0; word < grid.words; ++word) {
            schedule_.tiles.push_back(
                {index, query * traits_.tile.queries, head * traits_.tile.heads, word});
          }
        }
      }
    }
    EndLaunch(AttentionPhase::kClassify, 0);
  }

  void AddBounds() {
    const size_t first = schedule_.tiles.size();
    for (int32_t index = 0; index < std::ssize(sequences_); ++index) {
      const int32_t shares = BoundShares(shape_, traits_, sequences_[index]);
      for (int32_t share = 0; share < shares; ++share)
        schedule_.tiles.push_back({index, shares, 0, share});
    }
    EndLaunch(AttentionPhase::kBound, first);
  }

  void EndLaunch(AttentionPhase phase, size_t first_tile) {
    const auto tiles = static_cast<int32_t>(schedule_.tiles.size() - first_tile);
    if (tiles > 0) schedule_.launches.push_back({phase, tiles});
  }

  void AddMerges() {
    const size_t first = schedule_.tiles.size();
    for (int32_t index = 0; index < std::ssize(sequences_); ++index) {
      if (SplitRows(shape_, sequences_[index]) == 0) continue;
      for (int32_t query = 0; query < sequences_[index].q_len; ++query) {
        for (int32_t head = 0; head < shape_.q_heads; ++head) {
          schedule_.tiles.push_back({index, query, head});
        }
      }
    }
    EndLaunch(AttentionPhase::kMerge, first);
  }

  AttentionShape shape_;
  AttentionTraits traits_;
  std::span<const AttentionSequence> sequences_;
  AttentionSchedule schedule_;
  LaunchCutter cutter_;
  int32_t group_size_ = shape_.group_size();
  std::vector<WeighedTile> first_head_;
  std::vector<WeighedTile> group_;
  int64_t group_bytes_ = 0;
  // Those that are in no group yet.
  int64_t tiles_left_ = 0;
};

}  // namespace

int64_t PartBytes(const AttentionShape& shape, const AttentionSequence& sequence) {
  return ByteCount(DType::kFloat32,
                   SplitRows(shape, sequence) * sequence.splits() * shape.part_size());
}

int64_t MaskClassBytes(const AttentionTraits& traits, const AttentionSequence& sequence) {
  return GridOf(traits, sequence).size() * int64_t{sizeof(MaskClasses)};
}

bool CanShareMaskClasses(const AttentionTraits& traits, const AttentionSequence& a,
                         const AttentionSequence& b) {
  const auto what_counts = [](const AttentionSequence& sequence) {
    return std::tuple(sequence.mask, sequence.mask.RowStart(sequence.mask_batch, 0, 0),
                      sequence.q_len, sequence.kv_len, sequence.q_offset, sequence.window_left,
                      sequence.window_right, sequence.first_kept, MayHaveFaintTiles(sequence));
  };
  return GridOf(traits, b).size() != 0 && what_counts(a) == what_counts(b);
}

int64_t InputBoundBytes(const AttentionShape& shape, const AttentionTraits& traits,
                        const AttentionSequence& sequence) {
  return BoundShares(shape, traits, sequence) == 0 ? 0 : sizeof(InputBounds);
}

AttentionSchedule ScheduleAttention(const AttentionShape& shape, const AttentionTraits& traits,
                                    std::span<const AttentionSequence> sequences) {
  return Scheduler(shape, traits, sequences).Build();
}

int64_t CountTiles(const AttentionShape& shape, const AttentionTraits& traits,
                   const AttentionSequence& sequence) {
  return CountTilesOfSplit(shape, traits.tile, sequence) *
             (LeadingOwnSplits(sequence) + sequence.splits() - sequence.first_own_split) +
         SplitRows(shape, sequence) + GridOf(traits, sequence).size() +
         BoundShares(shape, traits, sequence);
}

double EstimateTileSeconds(const AttentionTraits& traits, const AttentionSequence& sequence,
                           const AttentionTile& tile) {
  const int32_t rows = QueriesOfTile(sequence, traits.tile, tile.first_query) * traits.tile.heads;
  const KeyRange window = WindowOfTile(sequence, traits.tile, tile.first_query);
  return traits.TileSeconds(rows, sequence.InSplit(window, tile.split).size());
}

double EstimateSeconds(const AttentionShape& shape, const AttentionTraits& traits,
                       const AttentionSequence& sequence) {
  // A window's width is piecewise linear in the query, so a few evenly spread tiles give its mean.
  constexpr int64_t kMaxSamples = 16;
  const auto query_tiles = CeilDiv<int64_t>(sequence.q_len, traits.tile.queries);
  if (query_tiles == 0) return 0;
  const int64_t samples = std::min(query_tiles, kMaxSamples);
  double mean_keys = 0;
  for (int64_t sample = 0; sample < samples; ++sample) {
    const int64_t query_tile = (2 * sample + 1) * query_tiles / (2 * samples);
    const auto first_query = static_cast<int32_t>(query_tile * traits.tile.queries);
    mean_keys +=
        WindowOfTile(sequence, traits.tile, first_query).size() / static_cast<double>(samples);
  }
  const double mean_rows = sequence.q_len / static_cast<double>(query_tiles) * traits.tile.heads;
  const int64_t tiles = query_tiles * (shape.q_heads / traits.tile.heads) * sequence.splits();
  return static_cast<double>(tiles) * traits.TileSeconds(mean_rows, mean_keys / sequence.splits()) /
         traits.concurrent_tiles;
}

}  // namespace attnd
