// Calls that name caches, and the change numbers that make them safe to repeat.
#ifndef ATTND_CLIENT_CPP_CACHE_CALL_H_
#define ATTND_CLIENT_CPP_CACHE_CALL_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "client/cpp/operations.h"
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

// Where a call goes. A null pointer stands for a Cache that is missing or was moved from.
struct Target {
  Transport* transport;
  std::vector<std::shared_ptr<CacheState>> caches;
  std::optional<int32_t> layer;
};

inline Target TargetOf(const std::shared_ptr<CacheState>& cache, std::optional<int32_t> layer) {
  return {cache == nullptr ? nullptr : cache->transport.get(), {cache}, layer};
}

absl::Status MovedFromError();

// Fills in the `caches` of `call`'s request and sends it. `done` gets the same operation's result.
CallHandle StartCacheCall(Target target, v1::Call call, Waiter waiter, Callback<v1::Result> done,
                          const CallOptions& options);

template <typename Request, typename Reply>
CallHandle StartStep(const Operation<Request, Reply>& operation, Target target, Request request,
                     Callback<Reply> done, const CallOptions& options,
                     Waiter waiter = Waiter::kGrpc) {
  v1::Call call;
  *(call.*operation.request_in)() = std::move(request);
  return StartCacheCall(
      std::move(target), std::move(call), waiter,
      [operation, done = std::move(done)](absl::StatusOr<v1::Result> result) mutable {
        if (!result.ok()) return done(result.status());
        done(std::move(*(*result.*operation.reply_in)()));
      },
      options);
}

template <typename Request, typename Reply>
absl::StatusOr<Reply> Step(const Operation<Request, Reply>& operation, Target target,
                           Request request, const CallOptions& options) {
  return Await<Reply>([&](Callback<Reply> done) {
    StartStep(operation, std::move(target), std::move(request), std::move(done), options,
              Waiter::kCaller);
  });
}

}  // namespace attnd::client_internal

#endif  // ATTND_CLIENT_CPP_CACHE_CALL_H_
