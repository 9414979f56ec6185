#ifndef ATTND_SERVER_ENGINE_CACHE_COPY_LIST_H_
#define ATTND_SERVER_ENGINE_CACHE_COPY_LIST_H_

#include <cstddef>
#include <cstdint>
#include <vector>

#include "kernels/copy.h"
#include "server/device/device.h"
#include "server/engine/batch/plan_builder.h"
#include "server/engine/cache/transaction.h"

namespace attnd::engine {

// Keys and values in a batch's memory, each as [tokens, heads, pitch].
struct KeyRows {
  std::byte* k = nullptr;
  std::byte* v = nullptr;

  KeyRows From(int64_t token, const PageLayout& page) const {
    return {k + token * page.heads * page.key_bytes, v + token * page.heads * page.value_bytes};
  }
};

// The copies of one launch, between a batch's memory and the pool. A dry run comes before a call
// has its pages, so there they are only counted.
class CopyList {
 public:
  explicit CopyList(PlanBuilder& builder) : builder_(&builder) {}

  // Writes the tokens that `use` takes in, and fills a page that replaces a shared one.
  void Append(const CacheUse& use, KeyRows rows);
  void Gather(const Layer& layer, KeyRange positions, KeyRows rows);
  // Both sides have room for `bytes` rounded up to kRowAlignment.
  void Contiguous(std::byte* from, std::byte* to, int64_t bytes);

  // Puts the list among the inputs, once it is whole.
  void Upload();
  // After that. It does nothing if there are no copies.
  void AddLaunch(const Device& device) const;

 private:
  enum class Direction : bool { kToPages, kFromPages };

  void AddRows(const Layer& layer, KeyRange positions, KeyRows rows, Direction direction);
  void CountRows(const Layer& layer, KeyRange positions);

  PlanBuilder* builder_;
  std::vector<Copy> copies_;
  int64_t count_ = 0;
  int64_t moved_bytes_ = 0;
  const Copy* on_device_ = nullptr;
};

}  // namespace attnd::engine

#endif  // ATTND_SERVER_ENGINE_CACHE_COPY_LIST_H_
