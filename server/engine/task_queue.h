#ifndef ATTND_SERVER_ENGINE_TASK_QUEUE_H_
#define ATTND_SERVER_ENGINE_TASK_QUEUE_H_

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

  void Push(Task task);

 private:
  // Null once there will be no more.
  Task Pop();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Task> tasks_;
  bool stopping_ = false;
  std::vector<std::jthread> threads_;
};

}  // namespace attnd::engine

#endif  // ATTND_SERVER_ENGINE_TASK_QUEUE_H_
