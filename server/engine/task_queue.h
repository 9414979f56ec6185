#ifndef ATTND_SERVER_ENGINE_TASK_QUEUE_H_
#define ATTND_SERVER_ENGINE_TASK_QUEUE_H_

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <vector>

#include "absl/functional/any_invocable.h"

namespace attnd::engine {

// Starts tasks in order on threads of its own. Thread-safe.
class TaskQueue {
 public:
  using Task = absl::AnyInvocable<void() &&>;

  // After a task, a thread polls for the next one for `spin_time` before it sleeps.
  explicit TaskQueue(int threads, std::chrono::microseconds spin_time = {});
  // Runs what is left first.
  ~TaskQueue();

  void Push(Task task);

 private:
  // Null once there will be no more.
  Task Pop();

  std::atomic<bool> has_tasks_ = false;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Task> tasks_;
  bool stopping_ = false;
  std::vector<std::jthread> threads_;
};

}  // namespace attnd::engine

#endif  // ATTND_SERVER_ENGINE_TASK_QUEUE_H_
