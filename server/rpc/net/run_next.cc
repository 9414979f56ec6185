#include "server/rpc/net/run_next.h"

#include <string_view>

#include "absl/base/no_destructor.h"

namespace attnd::rpc {
namespace {

using grpc_event_engine::experimental::EventEngine;

// Null outside RunWithNext.
thread_local absl::AnyInvocable<void()>* next_task = nullptr;

class DefaultEngine final : public RunNextEngine {
 public:
  explicit DefaultEngine(std::shared_ptr<EventEngine> real) : RunNextEngine(std::move(real)) {}

  void* QueryExtension(std::string_view id) override { return real()->QueryExtension(id); }
};

const std::shared_ptr<EventEngine>& GrpcsEngine() {
  static const absl::NoDestructor engine([] {
    auto real = grpc_event_engine::experimental::GetDefaultEventEngine();
    SetDefaultEventEngine(std::make_shared<DefaultEngine>(real));
    return real;
  }());
  return *engine;
}

void RunInPool(absl::AnyInvocable<void()> task) {
  GrpcsEngine()->Run([task = std::move(task)]() mutable { RunWithNext(kTasksOfARequest, task); });
}

}  // namespace

void RunWithNext(int tasks, absl::FunctionRef<void()> body) {
  if (next_task != nullptr) return body();
  absl::AnyInvocable<void()> next;
  next_task = &next;
  body();
  for (; next && tasks > 0; --tasks) std::exchange(next, nullptr)();
  next_task = nullptr;
  if (next) RunInPool(std::move(next));
}

RunNextEngine::RunNextEngine() : real_(GrpcsEngine()) {}

void RunNextEngine::Run(absl::AnyInvocable<void()> task) {
  if (next_task == nullptr) return real_->Run(std::move(task));
  if (auto earlier = std::exchange(*next_task, std::move(task))) RunInPool(std::move(earlier));
}

}  // namespace attnd::rpc
