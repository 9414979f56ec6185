#ifndef ATTND_SERVER_OPS_COMMON_COPY_LIST_H_
#define ATTND_SERVER_OPS_COMMON_COPY_LIST_H_

#include <cstddef>
#include <cstdint>
#include <vector>

#include "kernels/copy.h"
#include "server/device/device.h"
#include "server/engine/plan_builder.h"
#include "server/store/transaction.h"

namespace attnd::ops {

// Keys and values in a batch's memory, each as [tokens, heads, pitch].
struct KeyRows {
  std::byte* k = nullptr;
  std::byte* v = nullptr;

  KeyRows From(int64_t token, const PageLayout& page) const {
    return {k + token * page.heads * page.key_bytes, v + token * page.heads * page.value_bytes};
  }
};

// A batch's way to the pool: where its pages lie, which pins them until it ends, and one launch of
// copies between them and its memory. A dry run comes before a call has its pages, and only counts.
class CopyList {
 public:
  explicit CopyList(engine::PlanBuilder& builder) : builder_(&builder) {}

  // Null for no page, and in a dry run.
  std::byte* Address(const store::PageRef& page);
  // Puts the layer's page table among the inputs.
  const int32_t* UploadTable(const store::KeyLayer& layer);

  // Writes the tokens that `use` takes in, and fills a page that replaces a shared one.
  void Append(const store::CacheUse& use, KeyRows rows);
  void Gather(const store::KeyLayer& layer, KeyRange positions, KeyRows rows);
  // Both sides have room for `bytes` rounded up to kRowAlignment.
  void Contiguous(std::byte* from, std::byte* to, int64_t bytes);

  // Puts the list among the inputs, once it is whole.
  void Upload();
  // After that. It does nothing if there are no copies.
  void AddLaunch(const Device& device) const;

 private:
  enum class Direction : bool { kToPages, kFromPages };

  store::Pins& pins();
  void AddRows(const store::KeyLayer& layer, KeyRange positions, KeyRows rows, Direction direction);
  void CountRows(const store::KeyLayer& layer, KeyRange positions);

  engine::PlanBuilder* builder_;
  store::Pins* pins_ = nullptr;
  std::vector<Copy> copies_;
  int64_t count_ = 0;
  int64_t moved_bytes_ = 0;
  const Copy* on_device_ = nullptr;
};

}  // namespace attnd::ops

#endif  // ATTND_SERVER_OPS_COMMON_COPY_LIST_H_
