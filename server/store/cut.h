// Truncating and selecting, which are one kind of change: a cut keeps a layer's first tokens, and
// then some of the rest.
#ifndef ATTND_SERVER_STORE_CUT_H_
#define ATTND_SERVER_STORE_CUT_H_

#include <cstdint>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "server/store/cache.h"

namespace attnd::store {

// As attnd.v1.SelectCacheRequest, and valid.
struct CutRequest {
  // If there are none, all.
  std::vector<int32_t> layers;
  // [1], [caches] or [caches, layers]
  std::vector<int32_t> starts;
  // For each cache, or empty.
  std::vector<std::vector<int32_t>> positions;
};

// What a cut does to one layer that it changes.
struct LayerCut {
  CacheUse* use = nullptr;
  int32_t number = 0;
  // In the cache, which is busy.
  const KeyLayer* before = nullptr;
  // The tokens before it stay where they are. Those at `moved` follow them.
  int32_t start = 0;
  std::span<const int32_t> moved;
  // Set by Reserve. Its pages from that of `start` on are new, if any token moves.
  KeyLayer after;

  absl::Status Reserve(HostBudget& budget);
  // Of the tokens that new pages get: in order, so many consecutive ones from a page of `before` to
  // one of `after`.
  void ForEachMove(absl::FunctionRef<void(int32_t from, int32_t to, int32_t count)> visit) const;
};

// They point into `request` and `uses`. More than `max_moves` are refused.
absl::StatusOr<std::vector<LayerCut>> ListCuts(const CutRequest& request, std::span<CacheUse> uses,
                                               int64_t max_moves);

}  // namespace attnd::store

#endif  // ATTND_SERVER_STORE_CUT_H_
