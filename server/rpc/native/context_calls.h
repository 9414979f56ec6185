#ifndef ATTND_SERVER_RPC_NATIVE_CONTEXT_CALLS_H_
#define ATTND_SERVER_RPC_NATIVE_CONTEXT_CALLS_H_

#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "server/contexts/contexts.h"
#include "server/engine/task_queue.h"
#include "server/rpc/guard/guarded_service.h"

namespace attnd::rpc {

// The RPCs of context.proto. They wait for the disk, so they run on threads of their own.
class ContextCalls {
 public:
  // All calls get `refusal`, unless that is OK. `advertised` is the address that caches are given.
  ContextCalls(contexts::Contexts& contexts, const Tokens& tokens, absl::Status refusal,
               std::string advertised, bool hands_over)
      : contexts_(&contexts),
        tokens_(&tokens),
        refusal_(std::move(refusal)),
        advertised_(std::move(advertised)),
        hands_over_(hands_over) {}

  void AddTo(GuardedService& service);
  // Until every call that has been admitted is answered, however long it takes.
  void WaitUntilIdle();

 private:
  // Each runs `handle` on those threads. It takes the call, its user, the request and the reply,
  // and returns the status.
  void Queue(UnaryCall& call, const auto& request, auto& reply, engine::TaskQueue& threads,
             auto handle);
  template <typename Request, typename Reply>
  void Add(GuardedService& service, std::string_view method, engine::TaskQueue& threads,
           auto handle);
  void AddResume(GuardedService& service);
  void CountPending(int change);

  contexts::Contexts* contexts_;
  const Tokens* tokens_;
  const absl::Status refusal_;
  const std::string advertised_;
  // Whether the server hands its caches over when it stops.
  const bool hands_over_;

  std::mutex mutex_;
  std::condition_variable idle_;
  int64_t pending_ = 0;
  // Apart, so that opening never waits behind a sync. Most of their time may go on a bucket's round
  // trips.
  engine::TaskQueue readers_{16};
  engine::TaskQueue writers_{4};
};

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_NATIVE_CONTEXT_CALLS_H_
