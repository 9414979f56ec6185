// One layer of a cache, as a value. A copy shares its pages, so it is both a fork and a snapshot.
#ifndef ATTND_SERVER_STORE_LAYER_H_
#define ATTND_SERVER_STORE_LAYER_H_

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/attention.h"
#include "server/store/host_budget.h"
#include "server/store/page_pool.h"

namespace attnd::store {

// Kernels count positions in 32 bits, and step a little past the last.
inline constexpr int32_t kMaxLayerLength = INT32_MAX - UINT16_MAX;

struct KeyLayer {
  KeyFormat format;
  int32_t length = 0;
  int32_t first_kept = 0;
  // The pages of kept(). Each copy of the layer has its own reference to the last, the only one
  // that can be written, and shares a list of the others. So a copy takes constant time.
  std::shared_ptr<const PageList> earlier;
  PageRef last;

  KeyRange kept() const { return {first_kept, length}; }
  std::span<const PageRef> earlier_pages() const;
  // Of a position that is kept.
  const PageRef& PageOf(int32_t position) const;
};

struct StateLayer {
  StateFormat format;
  // The tokens that it has taken in.
  int32_t length = 0;
  PageRef page;
};

using Layer = std::variant<KeyLayer, StateLayer>;

// What a cache is opened with. Its forks and saved contexts have the same.
struct CacheOptions {
  // From layer to tokens.
  std::map<int32_t, int32_t> keep;
  // Whether its layers store them in 8 bits.
  bool coded_keys = false;
  bool coded_values = false;
};

// A layer without its pages.
struct LayerInfo {
  PageFormat format;
  int32_t length = 0;
  int32_t first_kept = 0;
};
LayerInfo InfoOf(const Layer& layer);

// `pages` are those of `kept`, in order.
absl::StatusOr<KeyLayer> MakeKeyLayer(const KeyFormat& format, KeyRange kept,
                                      std::vector<PageRef> pages, HostBudget& budget);

// `layer` with room up to `length`. Unless it `owns_last_page`, a last page that is to be written
// is replaced by a new one, into which the caller must copy it.
absl::StatusOr<KeyLayer> Extend(KeyLayer layer, int32_t length, bool owns_last_page, PagePool& pool,
                                HostBudget& budget, const std::shared_ptr<Quota>& quota = nullptr);

// `layer` with only the positions `kept`, which are among its own or none.
absl::StatusOr<KeyLayer> Narrow(KeyLayer layer, KeyRange kept, HostBudget& budget);

}  // namespace attnd::store

#endif  // ATTND_SERVER_STORE_LAYER_H_
