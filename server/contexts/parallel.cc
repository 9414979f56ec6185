#include "server/contexts/parallel.h"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <thread>
#include <vector>

namespace attnd::contexts {

absl::Status InParallel(size_t count, size_t threads, IndexedWork work) {
  std::atomic<size_t> next = 0;
  std::mutex mutex;
  absl::Status first_error;
  const auto run = [&] {
    for (size_t index = next++; index < count; index = next++) {
      const absl::Status status = work(index);
      if (status.ok()) continue;
      next = count;
      const std::scoped_lock lock(mutex);
      first_error.Update(status);
    }
  };
  std::vector<std::jthread> others;
  while (others.size() + 1 < std::min(count, threads)) others.emplace_back(run);
  run();
  others.clear();
  return first_error;
}

absl::Status InParallel(const ObjectStore& store, size_t count, IndexedWork work) {
  // Starting a thread costs as much as some tens of a folder's calls.
  constexpr size_t kLocalCallsForAThread = 128;
  return InParallel(
      count, store.IsRemote() ? 32 : std::min<size_t>(8, 1 + count / kLocalCallsForAThread), work);
}

}  // namespace attnd::contexts
