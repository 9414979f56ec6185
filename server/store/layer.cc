#include "server/store/layer.h"

#include <iterator>
#include <utility>

#include "absl/status/status_macros.h"

namespace attnd::store {
namespace {

absl::StatusOr<std::shared_ptr<const PageList>> NewList(std::vector<PageRef> pages,
                                                        HostBudget& budget) {
  if (pages.empty()) return nullptr;
  const size_t bytes = sizeof(PageList) + pages.size() * (sizeof(PageRef) + sizeof(int32_t));
  auto list = std::make_shared<PageList>();
  ABSL_ASSIGN_OR_RETURN(list->lease, budget.Take(static_cast<int64_t>(bytes)));
  list->pages = std::move(pages);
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

absl::StatusOr<KeyLayer> MakeKeyLayer(const KeyFormat& format, KeyRange kept,
                                      std::vector<PageRef> pages, HostBudget& budget) {
  KeyLayer layer = {format, kept.end, kept.begin};
  if (pages.empty()) return layer;
  layer.last = std::move(pages.back());
  pages.pop_back();
  ABSL_ASSIGN_OR_RETURN(layer.earlier, NewList(std::move(pages), budget));
  return layer;
}

absl::StatusOr<KeyLayer> Extend(KeyLayer layer, int32_t length, bool owns_last_page, PagePool& pool,
                                HostBudget& budget, const std::shared_ptr<Quota>& quota) {
  if (length == layer.length) return layer;
  const bool replaces_last = layer.last && layer.length % kPageTokens != 0 && !owns_last_page;
  const int32_t staying = layer.kept().pages() - (replaces_last ? 1 : 0);
  layer.length = length;
  const int32_t added = layer.kept().pages() - staying;
  if (added == 0) return layer;
  ABSL_ASSIGN_OR_RETURN(std::vector<PageRef> pages, pool.Allocate(added, layer.format, quota));
  if (layer.last && !replaces_last) pages.insert(pages.begin(), layer.last);
  layer.last = std::move(pages.back());
  pages.pop_back();
  if (!pages.empty()) {
    pages.insert(pages.begin(), layer.earlier_pages().begin(), layer.earlier_pages().end());
    ABSL_ASSIGN_OR_RETURN(layer.earlier, NewList(std::move(pages), budget));
  }
  return layer;
}

absl::StatusOr<KeyLayer> Narrow(KeyLayer layer, KeyRange kept, HostBudget& budget) {
  const int32_t count = kept.pages();
  if (count == 0) return KeyLayer{layer.format, kept.end, kept.begin};
  if (count != layer.kept().pages()) {
    const int32_t first = kept.begin / kPageTokens - layer.first_kept / kPageTokens;
    layer.last = layer.PageOf(kept.end - 1);
    const std::span<const PageRef> pages = layer.earlier_pages().subspan(first, count - 1);
    ABSL_ASSIGN_OR_RETURN(layer.earlier, NewList({pages.begin(), pages.end()}, budget));
  }
  layer.first_kept = kept.begin;
  layer.length = kept.end;
  return layer;
}

}  // namespace attnd::store
