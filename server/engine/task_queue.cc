#include "server/engine/task_queue.h"

#include <utility>

#include "server/base/spin_then_lock.h"
namespace attnd::engine {

TaskQueue::TaskQueue(int threads) {
  using std::chrono::steady_clock;
  for (int i = 0; i < threads; ++i) {
    threads_.emplace_back([this] {
      while (Task task = Pop()) {
        std::exchange(task, nullptr)();
        const steady_clock::time_point end = steady_clock::now() + spin_time_.load();
        while (!has_tasks_ && steady_clock::now() < end) std::this_thread::yield();
      }
    });
  }
}

TaskQueue::~TaskQueue() {
  const std::scoped_lock lock(mutex_);
  stopping_ = true;
  changed_.notify_all();
}

void TaskQueue::Push(Task task, std::chrono::microseconds spin_time) {
  spin_time_ = spin_time;
  auto lock = SpinThenLock(mutex_);
  tasks_.push_back(std::move(task));
  has_tasks_ = true;
  // Or the thread would wake only to sleep on the lock.
  lock.unlock();
  changed_.notify_one();
}

TaskQueue::Task TaskQueue::Pop() {
  auto lock = SpinThenLock(mutex_);
  changed_.wait(lock, [&] { return stopping_ || !tasks_.empty(); });
  if (tasks_.empty()) return nullptr;
  Task task = std::move(tasks_.front());
  tasks_.pop_front();
  has_tasks_ = !tasks_.empty();
  return task;
}

}  // namespace attnd::engine
