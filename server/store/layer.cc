#include "server/store/layer.h"

#include <iterator>
#include <utility>

#include "absl/status/status_macros.h"

namespace attnd::store {
namespace {

absl::StatusOr<std::shared_ptr<const PageList>> NewList(std::span<const PageRef> first,
                                                        std::span<const PageRef> then,
                                                        HostBudget& budget) {
  const size_t count = first.size() + then.size();
  if (count == 0) return nullptr;
  auto list = std::make_shared<PageList>();
  const auto bytes = static_cast<int64_t>(sizeof(PageList) + count * (sizeof(PageRef) + sizeof(int32_t)));
  ABSL_ASSIGN_OR_RETURN(list->lease, budget.Take(bytes));
  list->pages.reserve(count);
  list->pages.assign(first.begin(), first.end());
  list->pages.insert(list->pages.end(), then.begin(), then.end());
  return list;
}

}  // namespace

std::span<const PageRef> KeyLayer::earlier_pages() const {
  return earlier == nullptr ? std::span<const PageRef>() : earlier->pages;
}

const PageRef& KeyLayer::PageOf(int32_t position) const {
  const size_t index = position / kPageTokens - first_kept / kPageTokens;
  return index < earlier_pages().size() ? earlier_pages()[index] : last;
}

LayerInfo InfoOf(const Layer& layer) {
  if (const auto* keys = std::get_if<KeyLayer>(&layer)) {
    return {keys->format, keys->length, keys->first_kept};
  }
  return {std::get<StateLayer>(layer).format, std::get<StateLayer>(layer).length};
}

absl::StatusOr<KeyLayer> Extend(KeyLayer layer, int32_t length, bool owns_last_page, PagePool& pool,
                                HostBudget& budget) {
  if (length == layer.length) return layer;
  const bool replaces_last = layer.last && layer.length % kPageTokens != 0 && !owns_last_page;
  const int32_t staying = layer.kept().pages() - (replaces_last ? 1 : 0);
  layer.length = length;
  const int32_t added = layer.kept().pages() - staying;
  if (added == 0) return layer;
  ABSL_ASSIGN_OR_RETURN(std::vector<PageRef> pages, pool.Allocate(added, layer.format));
  if (layer.last && !replaces_last) pages.insert(pages.begin(), layer.last);
  layer.last = std::move(pages.back());
  pages.pop_back();
  if (!pages.empty()) {
    ABSL_ASSIGN_OR_RETURN(layer.earlier, NewList(layer.earlier_pages(), pages, budget));
  }
  return layer;
}

absl::StatusOr<KeyLayer> Narrow(KeyLayer layer, KeyRange kept, HostBudget& budget) {
  const int32_t count = kept.pages();
  if (count == 0) return KeyLayer{layer.format, kept.end, kept.begin};
  if (count != layer.kept().pages()) {
    const int32_t first = kept.begin / kPageTokens - layer.first_kept / kPageTokens;
    layer.last = layer.PageOf(kept.end - 1);
    ABSL_ASSIGN_OR_RETURN(layer.earlier,
                          NewList(layer.earlier_pages().subspan(first, count - 1), {}, budget));
  }
  layer.first_kept = kept.begin;
  layer.length = kept.end;
  return layer;
}

}  // namespace attnd::store
