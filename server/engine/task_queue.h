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

  explicit TaskQueue(int threads);
  // Runs what is left first.
  ~TaskQueue();

  // After the last one that was pushed, a thread polls for `spin_time` before it sleeps.
  void Push(Task task, std::chrono::microseconds spin_time = {});

 private:
  // Null once there will be no more.
  Task Pop();

  std::atomic<bool> has_tasks_ = false;
  std::atomic<std::chrono::microseconds> spin_time_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Task> tasks_;
  bool stopping_ = false;
  std::vector<std::jthread> threads_;
};

}  // namespace attnd::engine

#endif  // ATTND_SERVER_ENGINE_TASK_QUEUE_H_
