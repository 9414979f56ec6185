#include "net/run_next.h"

#include <string_view>
#include <utility>

#include "absl/base/no_destructor.h"
#include "absl/container/inlined_vector.h"

namespace attnd::net {
namespace {

using grpc_event_engine::experimental::EventEngine;

using Tasks = absl::InlinedVector<absl::AnyInvocable<void()>, 16>;

// Null outside RunWithNext.
thread_local Tasks* next_tasks = nullptr;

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

}  // namespace

void RunSoon(Task task) {
  GrpcsEngine()->Run([task = std::move(task)]() mutable {
    RunWithNext(kTasksOfARead, [&] { std::exchange(task, nullptr)(); });
  });
}

void RunAfter(absl::Duration delay, absl::AnyInvocable<void()> task) {
  GrpcsEngine()->RunAfter(absl::ToChronoNanoseconds(delay), std::move(task));
}

void RunWithNext(int tasks, absl::FunctionRef<void()> body) {
  if (next_tasks != nullptr) return body();
  Tasks next;
  next_tasks = &next;
  body();
  for (size_t i = 0; i < next.size(); ++i) {
    absl::AnyInvocable<void()> task = std::exchange(next[i], nullptr);
    if (task) std::cmp_less(i, tasks) ? task() : RunSoon(std::move(task));
  }
  next_tasks = nullptr;
}

void RunBlocking(absl::FunctionRef<void()> body) {
  if (next_tasks == nullptr) return body();
  Tasks* const next = std::exchange(next_tasks, nullptr);
  for (absl::AnyInvocable<void()>& task : *next) {
    if (task) RunSoon(std::exchange(task, nullptr));
  }
  body();
  next_tasks = next;
}

RunNextEngine::RunNextEngine() : real_(GrpcsEngine()) {}

void RunNextEngine::Run(absl::AnyInvocable<void()> task) {
  if (next_tasks == nullptr) return real_->Run(std::move(task));
  next_tasks->push_back(std::move(task));
}

}  // namespace attnd::net
