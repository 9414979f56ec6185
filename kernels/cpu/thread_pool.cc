#include "kernels/cpu/thread_pool.h"

#include <sched.h>

#include <algorithm>

namespace attnd::cpu {

int UsableProcessors() {
  cpu_set_t set;
  return sched_getaffinity(0, sizeof(set), &set) == 0 ? CPU_COUNT(&set) : CPU_SETSIZE;
}

// Lives on its caller's stack, which is why the caller waits for every worker to leave it.
struct ThreadPool::Loop {
  absl::FunctionRef<void(int64_t)> body;
  int64_t count = 0;
  std::atomic<int64_t> next = 0;
  // Guarded by mutex_.
  int workers = 0;
  std::condition_variable workers_left;

  // False if every index was already taken.
  bool RunNext() {
    const int64_t index = next.fetch_add(1, std::memory_order_relaxed);
    if (index >= count) return false;
    body(index);
    return true;
  }
};

ThreadPool::ThreadPool(int threads) {
  for (int i = 1; i < threads; ++i) workers_.emplace_back([this] { Work(); });
}

ThreadPool::~ThreadPool() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  work_arrived_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::ParallelFor(int64_t count, absl::FunctionRef<void(int64_t)> body) {
  const int64_t wanted_workers = std::min<int64_t>(count, threads()) - 1;
  if (wanted_workers <= 0) {
    for (int64_t index = 0; index < count; ++index) body(index);
    return;
  }

  Loop loop{.body = body, .count = count};
  std::unique_lock lock(mutex_);
  loops_.insert(loops_.begin(), &loop);
  contended_ = loops_.size() > 1;
  lock.unlock();
  for (int64_t i = 0; i < wanted_workers; ++i) work_arrived_.notify_one();

  while (loop.RunNext()) {
  }

  lock.lock();
  Withdraw(loop);
  loop.workers_left.wait(lock, [&] { return loop.workers == 0; });
}

void ThreadPool::ShareIfWorthIt(double seconds, int64_t count,
                                absl::FunctionRef<void(int64_t)> body) {
  // Waking a thread and waiting for it takes tens of microseconds.
  constexpr double kMinSecondsToShare = 100e-6;
  if (seconds >= kMinSecondsToShare) {
    ParallelFor(count, body);
  } else {
    for (int64_t index = 0; index < count; ++index) body(index);
  }
}

void ThreadPool::Work() {
  std::unique_lock lock(mutex_);
  while (true) {
    work_arrived_.wait(lock, [this] { return stopping_ || !loops_.empty(); });
    if (stopping_) return;
    Loop& loop = *loops_.front();
    std::ranges::rotate(loops_, loops_.begin() + 1);
    ++loop.workers;
    lock.unlock();

    bool ran = loop.RunNext();
    while (ran && !contended_) ran = loop.RunNext();

    lock.lock();
    if (!ran) Withdraw(loop);
    if (--loop.workers == 0) loop.workers_left.notify_one();
  }
}

void ThreadPool::Withdraw(Loop& loop) {
  std::erase(loops_, &loop);
  contended_ = loops_.size() > 1;
}

}  // namespace attnd::cpu
