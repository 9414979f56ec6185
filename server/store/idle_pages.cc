#include "server/store/idle_pages.h"

#include <cstddef>
#include <iterator>

namespace attnd::store {
namespace {

size_t IndexInSource(const Page& page) { return page.source.offset / BytesOf(page.format); }

}  // namespace

IdlePages::~IdlePages() {
  for (const auto& [name, pages] : sources_) {
    for (Page* page : pages.by_index) {
      if (page == nullptr) continue;
      page->lease = {};
      page->DropKeeper();
    }
  }
}

Page* IdlePages::Find(const PageSource::Name& source, int64_t index) const {
  const auto found = sources_.find(source);
  if (found == sources_.end() || index >= std::ssize(found->second.by_index)) return nullptr;
  return found->second.by_index[index];
}

bool IdlePages::Add(Page& page) {
  auto& [by_index, count] = sources_[page.source_name];
  const size_t index = IndexInSource(page);
  if (index >= by_index.size()) by_index.resize(index + 1);
  if (by_index[index] != nullptr) return false;
  by_index[index] = &page;
  ++count;
  return true;
}

void IdlePages::Remove(const Page& page) {
  const auto found = sources_.find(page.source_name);
  found->second.by_index[IndexInSource(page)] = nullptr;
  if (--found->second.count == 0) sources_.erase(found);
}

}  // namespace attnd::store
