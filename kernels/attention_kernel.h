#ifndef ATTND_KERNELS_ATTENTION_KERNEL_H_
#define ATTND_KERNELS_ATTENTION_KERNEL_H_

#include <cstdint>
#include <string_view>

#include "absl/status/status.h"
#include "kernels/attention.h"
#include "kernels/stream_handle.h"

namespace attnd {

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
  virtual AttentionTraits Traits(const AttentionShape& shape) const = 0;

  // Writes out and lse for every row of batch.tiles, which have the shape that Traits gives, and
  // for no other.
  virtual absl::Status Run(const AttentionBatch& batch, StreamHandle stream) const = 0;
};

}  // namespace attnd

#endif  // ATTND_KERNELS_ATTENTION_KERNEL_H_
