#include "server/engine/cache/layer.h"

#include <iterator>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

namespace attnd::engine {
namespace {

// A list that starts with `count` of a layer's pages from its `first`, and has room for `more`.
absl::StatusOr<std::shared_ptr<PageList>> NewList(const Layer& layer, int32_t first, int32_t count,
                                                  int32_t more, HostBudget& budget) {
  constexpr int64_t kBytesPerPage = sizeof(Block) + sizeof(int32_t);
  auto list = std::make_shared<PageList>();
  ABSL_ASSIGN_OR_RETURN(list->lease,
                        budget.Take(int64_t{sizeof(PageList)} + kBytesPerPage * (count + more)));
  list->blocks.reserve(count + more);
  list->table.reserve(count + more);
  for (int32_t page = first; page < first + count; ++page) {
    list->blocks.push_back(layer.pages->blocks[page]);
    list->table.push_back(layer.pages->table[page]);
  }
  return list;
}

}  // namespace

std::string LayerShape::Describe() const {
  return absl::StrCat(
      recurrent ? "a gated delta state" : absl::StrCat(DTypeName(dtype), " keys and values"),
      " with ", heads, " heads of sizes ", key_size, " and ", value_size);
}

std::span<const int32_t> Layer::table() const {
  return pages == nullptr ? std::span<const int32_t>() : pages->table;
}

const Block& Layer::PageOf(int32_t position) const {
  return pages->blocks[position / kPageTokens - first_kept / kPageTokens];
}

bool Layer::OwnsLastPage() const {
  return pages.use_count() == 1 && pages->blocks.back().use_count() == 1;
}

int32_t CountPages(KeyRange positions) {
  if (positions.size() == 0) return 0;
  return CeilDiv(positions.end, kPageTokens) - positions.begin / kPageTokens;
}

absl::StatusOr<Layer> Extend(Layer layer, int32_t length, bool owns_last_page, PagePool& pool,
                             HostBudget& budget) {
  if (length == layer.length) return layer;
  int32_t staying = CountPages(layer.kept());
  if (staying > 0 && layer.length % kPageTokens != 0 && !owns_last_page) --staying;
  layer.length = length;
  const int32_t added = CountPages(layer.kept()) - staying;
  if (added == 0) return layer;
  ABSL_ASSIGN_OR_RETURN(std::vector<Block> blocks,
                        pool.Allocate(added, layer.shape.page().bytes()));
  ABSL_ASSIGN_OR_RETURN(auto list, NewList(layer, 0, staying, added, budget));
  for (Block& block : blocks) {
    list->table.push_back(pool.UnitOf(block));
    list->blocks.push_back(std::move(block));
  }
  layer.pages = std::move(list);
  return layer;
}

absl::StatusOr<Layer> Narrow(Layer layer, KeyRange kept, HostBudget& budget) {
  const int32_t count = CountPages(kept);
  if (count == 0) {
    layer.pages = nullptr;
  } else if (count != CountPages(layer.kept())) {
    const int32_t first = kept.begin / kPageTokens - layer.first_kept / kPageTokens;
    ABSL_ASSIGN_OR_RETURN(layer.pages, NewList(layer, first, count, 0, budget));
  }
  layer.first_kept = kept.begin;
  layer.length = kept.end;
  return layer;
}

}  // namespace attnd::engine
