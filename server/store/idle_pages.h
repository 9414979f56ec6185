#ifndef ATTND_SERVER_STORE_IDLE_PAGES_H_
#define ATTND_SERVER_STORE_IDLE_PAGES_H_

#include <cstdint>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "server/store/page.h"

namespace attnd::store {

// Finds the pages that nothing refers to, by where they lay in their source. Not thread-safe.
class IdlePages {
 public:
  IdlePages() = default;
  IdlePages(const IdlePages&) = delete;
  IdlePages& operator=(const IdlePages&) = delete;
  // Frees the records of those that are left.
  ~IdlePages();

  // Null if there is none.
  Page* Find(const PageSource::Name& source, int64_t index) const;
  // False if another has its place.
  bool Add(Page& page);
  void Remove(const Page& page);

 private:
  // A source's pages are all of one size.
  struct OfSource {
    std::vector<Page*> by_index;
    int64_t count = 0;
  };

  absl::flat_hash_map<PageSource::Name, OfSource> sources_;
};

}  // namespace attnd::store

#endif  // ATTND_SERVER_STORE_IDLE_PAGES_H_
