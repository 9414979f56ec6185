#ifndef ATTND_SERVER_CONTEXTS_KEY_LOCKS_H_
#define ATTND_SERVER_CONTEXTS_KEY_LOCKS_H_

#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <set>

#include "absl/functional/function_ref.h"
#include "server/contexts/keys.h"

namespace attnd::contexts {

// A mutex for each key, among this server's threads. Thread-safe.
class KeyLocks {
 public:
  // Unlocks when it is dropped.
  using Lock = std::shared_ptr<const void>;

  // Null if it `gives_up`, which is asked now and then while it waits.
  Lock Take(const Key& key, absl::FunctionRef<bool()> gives_up = [] { return false; }) {
    for (std::unique_lock lock(mutex_); !taken_.insert(key).second;) {
      if (gives_up()) return nullptr;
      freed_.wait_for(lock, std::chrono::milliseconds(50));
    }
    return {this, [this, key](const void*) {
              const std::scoped_lock lock(mutex_);
              taken_.erase(key);
              freed_.notify_all();
            }};
  }

 private:
  std::mutex mutex_;
  std::condition_variable freed_;
  std::set<Key> taken_;
};

}  // namespace attnd::contexts

#endif  // ATTND_SERVER_CONTEXTS_KEY_LOCKS_H_
