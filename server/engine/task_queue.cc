#include "server/engine/task_queue.h"

#include <utility>

namespace attnd::engine {

TaskQueue::TaskQueue(int threads) {
  for (int i = 0; i < threads; ++i) {
    threads_.emplace_back([this] {
      while (Task task = Pop()) std::move(task)();
    });
  }
}

TaskQueue::~TaskQueue() {
  const std::scoped_lock lock(mutex_);
  stopping_ = true;
  changed_.notify_all();
}

void TaskQueue::Push(Task task) {
  const std::scoped_lock lock(mutex_);
  tasks_.push_back(std::move(task));
  changed_.notify_one();
}

TaskQueue::Task TaskQueue::Pop() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return stopping_ || !tasks_.empty(); });
  if (tasks_.empty()) return nullptr;
  Task task = std::move(tasks_.front());
  tasks_.pop_front();
  return task;
}

}  // namespace attnd::engine
