// One layer of a cache, as a value. A copy shares its pages, so it is both a fork and a snapshot.
#ifndef ATTND_SERVER_ENGINE_CACHE_LAYER_H_
#define ATTND_SERVER_ENGINE_CACHE_LAYER_H_

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/pages.h"
#include "server/engine/cache/host_budget.h"
#include "server/engine/cache/page_pool.h"

namespace attnd::engine {

// Kernels count positions in 32 bits, and step a little past the last.
inline constexpr int32_t kMaxLayerLength = INT32_MAX - UINT16_MAX;

struct LayerShape {
  // A gated delta state, and not keys and values.
  bool recurrent = false;
  DType dtype = DType::kFloat32;
  int32_t heads = 1;
  int32_t key_size = 1;
  int32_t value_size = 1;

  bool operator==(const LayerShape&) const = default;

  PageLayout page() const { return PageLayout::Of({dtype, heads, heads, key_size, value_size}); }
  int64_t state_bytes() const { return ByteCount(dtype, int64_t{heads} * key_size * value_size); }
  // Such as "float16 keys and values with 8 heads of sizes 128 and 128".
  std::string Describe() const;
};

// It never changes, and is replaced only when a page comes or goes.
struct PageList {
  std::vector<Block> blocks;
  // The same, as kernels read them.
  std::vector<int32_t> table;
  HostBudget::Lease lease;
};

struct Layer {
  LayerShape shape;
  int32_t length = 0;
  int32_t first_kept = 0;
  // Those of positions [first_kept, length). Null if there are none.
  std::shared_ptr<const PageList> pages;
  Block state;

  KeyRange kept() const { return {first_kept, length}; }
  std::span<const int32_t> table() const;
  // Of a position that is kept.
  const Block& PageOf(int32_t position) const;

  // Whether nothing else can see its last page, which may then be appended to in place.
  bool OwnsLastPage() const;
};

// The pages that hold some of `positions`.
int32_t CountPages(KeyRange positions);

// `layer` with room up to `length`. Unless it `owns_last_page`, a last page that is to be written
// is replaced by a new one, into which the caller must copy it.
absl::StatusOr<Layer> Extend(Layer layer, int32_t length, bool owns_last_page, PagePool& pool,
                             HostBudget& budget);

// `layer` with only the positions `kept`, which are among its own or none.
absl::StatusOr<Layer> Narrow(Layer layer, KeyRange kept, HostBudget& budget);

}  // namespace attnd::engine

#endif  // ATTND_SERVER_ENGINE_CACHE_LAYER_H_
