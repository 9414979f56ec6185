// Calls that name caches, and the change numbers that make them safe to repeat.
#ifndef ATTND_CLIENT_CPP_CACHE_CALL_H_
#define ATTND_CLIENT_CPP_CACHE_CALL_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "client/cpp/blocking_call.h"
#include "client/cpp/cache_state.h"
#include "client/cpp/operations.h"

namespace attnd::client_internal {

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
