// gRPC hands each callback of a call to its thread pool, which wakes a thread for it: five times in
// a unary call. A wake-up costs more than most of these callbacks do, above all in a virtual
// machine. So the thread that causes a callback runs it next, as Go's and Tokio's schedulers do.
#ifndef ATTND_NET_RUN_NEXT_H_
#define ATTND_NET_RUN_NEXT_H_

#include <memory>
#include <utility>

#include "absl/functional/any_invocable.h"
#include "absl/functional/function_ref.h"
#include "absl/time/time.h"
#include "grpc/event_engine/event_engine.h"

namespace attnd::net {

using Task = absl::AnyInvocable<void() &&>;

// Runs `body`, then the tasks that it gave a RunNextEngine, then theirs, up to `tasks` of them.
// Others go to the pool as usual. The caller may hold no lock, and none of them may wait for a task
// of its own.
void RunWithNext(int tasks, absl::FunctionRef<void()> body);
// All that several requests cause, and few enough that a peer cannot keep the thread.
inline constexpr int kTasksOfARead = 64;

// Runs `body` as if outside RunWithNext, so that it may block, as a user's callback may. Tasks that
// were to run next go to the pool.
void RunBlocking(absl::FunctionRef<void()> body);

// Each runs `task` on a thread of gRPC's.
void RunSoon(Task task);
void RunAfter(absl::Duration delay, absl::AnyInvocable<void()> task);

// gRPC's own engine in all else.
class RunNextEngine : public grpc_event_engine::experimental::EventEngine {
 public:
  using EndpointConfig = grpc_event_engine::experimental::EndpointConfig;
  using MemoryAllocator = grpc_event_engine::experimental::MemoryAllocator;
  using MemoryAllocatorFactory = grpc_event_engine::experimental::MemoryAllocatorFactory;

  // The first also makes one the default engine, which is where a server's callbacks go.
  RunNextEngine();

  void Run(absl::AnyInvocable<void()> task) override;
  void Run(Closure* task) override {
    Run([task] { task->Run(); });
  }

  absl::StatusOr<std::unique_ptr<Listener>> CreateListener(
      Listener::AcceptCallback on_accept, absl::AnyInvocable<void(absl::Status)> on_shutdown,
      const EndpointConfig& config, std::unique_ptr<MemoryAllocatorFactory> allocators) override {
    return real_->CreateListener(std::move(on_accept), std::move(on_shutdown), config,
                                 std::move(allocators));
  }
  ConnectionHandle Connect(OnConnectCallback on_connect, const ResolvedAddress& address,
                           const EndpointConfig& config, MemoryAllocator allocator,
                           Duration timeout) override {
    return real_->Connect(std::move(on_connect), address, config, std::move(allocator), timeout);
  }
  bool CancelConnect(ConnectionHandle handle) override { return real_->CancelConnect(handle); }
  bool IsWorkerThread() override { return real_->IsWorkerThread(); }
  absl::StatusOr<std::unique_ptr<DNSResolver>> GetDNSResolver(
      const DNSResolver::ResolverOptions& options) override {
    return real_->GetDNSResolver(options);
  }
  TaskHandle RunAfter(Duration when, Closure* task) override { return real_->RunAfter(when, task); }
  TaskHandle RunAfter(Duration when, absl::AnyInvocable<void()> task) override {
    return real_->RunAfter(when, std::move(task));
  }
  bool Cancel(TaskHandle handle) override { return real_->Cancel(handle); }

 protected:
  explicit RunNextEngine(std::shared_ptr<EventEngine> real) : real_(std::move(real)) {}

  const std::shared_ptr<EventEngine>& real() const { return real_; }

 private:
  const std::shared_ptr<EventEngine> real_;
};

}  // namespace attnd::net

#endif  // ATTND_NET_RUN_NEXT_H_
