#ifndef ATTND_CLIENT_CPP_CACHE_STATE_H_
#define ATTND_CLIENT_CPP_CACHE_STATE_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>

#include "client/cpp/transport.h"

namespace attnd::client_internal {

struct CachePlace {
  std::string address;
  // The bytes that name that server's run.
  std::string server;
};

// What a Cache and its calls in flight share. The last of them closes the cache.
class CacheState {
 public:
  // `info` came from the server at `asked`, which opened the cache.
  CacheState(std::shared_ptr<Transport> owner, const std::string& asked, const v1::CacheInfo& info);
  // Of a fork.
  CacheState(const CacheState& parent, const v1::CacheInfo& info);
  ~CacheState();

  CachePlace place() const;
  void MoveTo(const CachePlace& place);

  const std::shared_ptr<Transport> transport;
  // Holds the id.
  v1::CacheRequest name;
  std::atomic<bool> closed = false;
  std::atomic<bool> draining;

  // Held by the one call that is changing the cache. Only that one writes the next two.
  std::atomic<bool> claimed = false;
  // The number of the last change that is known to have been made.
  std::atomic<uint64_t> change;
  // Whether a call was sent with the next number, and its outcome is unknown.
  std::atomic<bool> in_doubt = false;

 private:
  mutable std::mutex mutex_;
  CachePlace place_;
};

}  // namespace attnd::client_internal

#endif  // ATTND_CLIENT_CPP_CACHE_STATE_H_
