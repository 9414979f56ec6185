#ifndef ATTND_KERNELS_CPU_THREAD_POOL_H_
#define ATTND_KERNELS_CPU_THREAD_POOL_H_

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"

namespace attnd::cpu {

// Those that the calling thread may run on.
int UsableProcessors();

// Runs parallel loops for any number of callers at once. Each caller works on its own loop and the
// workers take turns among all of them, so a short loop never waits for a long one. Thread-safe.
class ThreadPool {
 public:
  // `threads` counts the caller, so a pool of 1 starts no thread.
  explicit ThreadPool(int threads);
  // No loop may be running.
  ~ThreadPool();

  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  int threads() const { return static_cast<int>(workers_.size()) + 1; }

  // Calls `body` once for each index in [0, count), starting them in order, and returns when all
  // have ended. A loop of one index wakes no thread.
  void ParallelFor(int64_t count, absl::FunctionRef<void(int64_t)> body);

  // ParallelFor, unless the whole loop would take one thread so few `seconds` that it is quicker
  // to wake no other.
  void ShareIfWorthIt(double seconds, int64_t count, absl::FunctionRef<void(int64_t)> body);

 private:
  struct Loop;

  void Work();
  // Offers `loop` to no more workers. Needs mutex_.
  void Withdraw(Loop& loop);

  std::mutex mutex_;
  std::condition_variable work_arrived_;
  // Loops that may have indices left; the first is next to get a worker.
  std::vector<Loop*> loops_;
  // Whether there are several, for workers to read without the lock.
  std::atomic<bool> contended_ = false;
  bool stopping_ = false;
  std::vector<std::thread> workers_;
};

}  // namespace attnd::cpu

#endif  // ATTND_KERNELS_CPU_THREAD_POOL_H_
