#ifndef ATTND_KERNELS_ATTENTION_KERNEL_H_
#define ATTND_KERNELS_ATTENTION_KERNEL_H_

#include <cstdint>
#include <string_view>

#include "absl/status/status.h"
#include "kernels/attention.h"
#include "kernels/expansion.h"
#include "kernels/stream_handle.h"

namespace attnd {

// Up to here, a split seldom saves as much as the merge costs.
inline constexpr int32_t kMaxUnsplitKeys = 256;

// What TimeModel knows of a kernel at one shape. Unlike the estimate that bounds a launch, it aims
// at the true time.
struct AttentionPace {
  static constexpr int32_t kGroupRows = 64;

  int32_t multiprocessors = 1;
  double launch_seconds = 0;
  // For a tile that has the device to itself.
  double lone_seconds_per_key = 0;
  // The whole device's time for a tile's key, if tiles share the arithmetic of a multiprocessor.
  double busy_seconds_per_key = 0;
  // Starting and storing a tile take as long as so many keys.
  float start_keys = 0;
  // Shorter splits are not tried.
  int32_t min_split_keys = 0;
  // A tile is done sooner if it leaves some of these empty.
  int32_t row_groups = 1;
  // Whether the tiles of a small last wave are cut into strips of one row group.
  bool cuts_last_wave = false;
};

// What a planner needs to know of a kernel at one shape.
struct AttentionTraits {
  TileShape tile;
  // Tiles under way at once when the device is full.
  int32_t concurrent_tiles = 1;
  // The terms of a cautious estimate of one tile's time. A kernel that computes whole tiles,
  // however few of their rows are used, has only the first two.
  double seconds_per_tile = 0;
  double seconds_per_key = 0;
  double seconds_per_row = 0;
  double seconds_per_score = 0;
  // Where the keys of a sequence with few queries are cut, so that it can fill the device. 0 if the
  // kernel cannot split. If it `fits_splits`, they are cut at the multiple of this that suits their
  // request. That never follows the load, which would change the order of the sums.
  int32_t split_keys = 0;
  bool fits_splits = false;
  int32_t max_unsplit_keys = kMaxUnsplitKeys;
  AttentionPace pace;
  // For steps, whose queries leave room in a tile: the share of concurrent_tiles that already keep
  // the device busy, which is under 1 where fewer tiles each run faster; and the shortest split.
  double busy_share = 1;
  int32_t min_step_split_keys = 128;
  // The keys in each tile that AttentionPhase::kClassify classifies, or 0 if there is no such
  // phase.
  int32_t classified_keys = 0;
  // Whether it reads AttentionBatch::first_pages.
  bool prefetches_pages = false;
  // Whether it takes only sequences that are IsPlain.
  bool needs_plain = false;
  // The workspace into which codes are decoded, unless one head of one sequence needs more.
  int64_t max_expanded_bytes = int64_t{256} << 20;

  // `keys` are those in the tile's window.
  double TileSeconds(double rows, double keys) const {
    return seconds_per_tile + seconds_per_key * keys +
           rows * (seconds_per_row + seconds_per_score * keys);
  }
};

// One implementation of attention. A row's bits depend on its own sequence and the shape alone,
// never on what else the batch holds. Thread-safe.
class AttentionKernel {
 public:
  virtual ~AttentionKernel() = default;

  virtual std::string_view name() const = 0;
  // The name of another kernel, if requests for the two should share a batch.
  virtual std::string_view family() const { return name(); }
  // Whether it has code for these dtypes, sizes and format. The calls below need that.
  virtual bool Takes(const AttentionShape& /*shape*/) const { return true; }
  virtual AttentionTraits Traits(const AttentionShape& shape) const = 0;

  // Computes every row of batch.tiles, which have the shape that Traits gives, and no other. A
  // schedule's launches go in order on one stream.
  virtual absl::Status Run(const AttentionBatch& batch, StreamHandle stream) const = 0;
  // For a kernel that takes a shape with codes only once it is Expanded.
  virtual absl::Status Expand(const Expansion& /*expansion*/, StreamHandle /*stream*/) const {
    return absl::UnimplementedError("this kernel cannot decode codes");
  }
};

}  // namespace attnd

#endif  // ATTND_KERNELS_ATTENTION_KERNEL_H_
