#include "net/poller.h"

#include <pthread.h>
#include <sys/epoll.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <deque>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "absl/base/no_destructor.h"
#include "absl/base/optimization.h"
#include "absl/container/flat_hash_map.h"
#include "absl/log/absl_check.h"
#include "net/run_next.h"

namespace attnd::net {
namespace {

using Clock = std::chrono::steady_clock;
using std::chrono::microseconds;

// After so long with no task, a thread takes a socket from one that has several waiting.
constexpr microseconds kSpareTime(50);
// A thread that is in the same task at two ticks is stuck.
constexpr microseconds kTick(1000);
// With no task for so many, the ticks stop.
constexpr int kIdleTicks = 20;

std::atomic<int> given_processors = 0;
std::atomic<microseconds> given_spin_time = microseconds(1000);

// One thread, its sockets and the tasks that it is about to run.
struct Loop {
  bool Control(int operation, int socket, uint32_t events) const {
    epoll_event event = {.events = events | EPOLLONESHOT, .data = {.fd = socket}};
    return epoll_ctl(epoll, operation, socket, &event) == 0;
  }

  // Unless the thread is asleep.
  bool TryPush(Task& task) {
    const std::scoped_lock lock(mutex);
    if (asleep) return false;
    tasks.push_back(std::move(task));
    has_tasks = true;
    return true;
  }

  Task Pop() {
    if (!has_tasks) return nullptr;
    const std::scoped_lock lock(mutex);
    if (tasks.empty()) return nullptr;
    Task task = std::move(tasks.front());
    tasks.pop_front();
    has_tasks = !tasks.empty();
    return task;
  }

  // Fails to fall asleep if there are tasks.
  bool SetAsleep(bool now) {
    const std::scoped_lock lock(mutex);
    return asleep = now && tasks.empty();
  }

  const int epoll = epoll_create1(EPOLL_CLOEXEC);
  std::atomic<bool> is_spare = true;
  // Odd during a task.
  alignas(ABSL_CACHELINE_SIZE) std::atomic<uint64_t> turns = 0;

  alignas(ABSL_CACHELINE_SIZE) std::atomic<bool> has_tasks = false;
  std::mutex mutex;
  std::deque<Task> tasks;
  bool asleep = false;
};

thread_local Loop* this_loop = nullptr;

class Poller {
 public:
  // Sockets outlive their server or client, so it lasts as long as the process.
  static Poller& Get() {
    static absl::NoDestructor<Poller> poller;
    return *poller;
  }

  Poller() {
    const int processors = given_processors > 0
                               ? given_processors.load()
                               : static_cast<int>(std::thread::hardware_concurrency());
    // A server and its callers often share a host, and the server has other threads too.
    loops_ = std::vector<Loop>(std::clamp(processors / 3, 2, 32));
    if (processors >= 3 * std::ssize(loops_)) spin_time_ = given_spin_time;
    for (Loop& loop : loops_) {
      ABSL_PCHECK(loop.epoll >= 0);
      std::thread(&Poller::Serve, this, std::ref(loop)).detach();
    }
    std::thread(&Poller::Watch, this).detach();
  }

  bool Start(int socket) {
    Shard& shard = ShardOf(socket);
    const std::scoped_lock lock(shard.mutex);
    Loop& loop = loops_[started_++ % loops_.size()];
    shard.sockets[socket].loop = &loop;
    return loop.Control(EPOLL_CTL_ADD, socket, 0);
  }

  void Add(int socket, Ready ready, Task task) {
    Shard& shard = ShardOf(socket);
    const std::scoped_lock lock(shard.mutex);
    Entry& entry = shard.sockets[socket];
    (ready == Ready::kToRead ? entry.read : entry.write) = std::move(task);
    ABSL_PCHECK(entry.loop->Control(EPOLL_CTL_MOD, socket, entry.events()));
  }

 private:
  struct Entry {
    uint32_t events() const {
      return (read ? uint32_t{EPOLLIN} : 0) | (write ? uint32_t{EPOLLOUT} : 0);
    }

    Loop* loop = nullptr;
    Task read;
    Task write;
  };
  struct alignas(ABSL_CACHELINE_SIZE) Shard {
    std::mutex mutex;
    absl::flat_hash_map<int, Entry> sockets;
  };

  Shard& ShardOf(int socket) { return shards_[socket % shards_.size()]; }

  // The event's task. Null if it has none, or if it `may_move` and the socket has gone to a spare
  // thread, where the event comes again.
  Task Take(const epoll_event& event, bool may_move) {
    const int socket = event.data.fd;
    Shard& shard = ShardOf(socket);
    const std::scoped_lock lock(shard.mutex);
    Entry& entry = shard.sockets[socket];
    if (entry.events() == 0 || (may_move && Move(socket, entry))) return nullptr;
    const bool writes = entry.write && (!entry.read || (event.events & ~uint32_t{EPOLLIN}) != 0);
    Task task = std::exchange(writes ? entry.write : entry.read, nullptr);
    if (entry.events() != 0)
      ABSL_PCHECK(entry.loop->Control(EPOLL_CTL_MOD, socket, entry.events()));
    return task;
  }

  bool Move(int socket, Entry& entry) {
    const auto spare = std::ranges::find_if(loops_, [&](Loop& loop) {
      return &loop != entry.loop && loop.is_spare && loop.is_spare.exchange(false);
    });
    if (spare == loops_.end() || !spare->Control(EPOLL_CTL_ADD, socket, entry.events())) {
      return false;
    }
    std::exchange(entry.loop, &*spare)->Control(EPOLL_CTL_DEL, socket, 0);
    return true;
  }

  // Queues the tasks of the sockets that are ready. Those past the first `kept` may go elsewhere.
  void Collect(Loop& loop, bool sleeps, int kept) {
    std::array<epoll_event, 16> events{};
    const int count = epoll_wait(loop.epoll, events.data(), events.size(), sleeps ? -1 : 0);
    if (sleeps) loop.SetAsleep(false);
    for (int i = 0; i < count; ++i) {
      Task task = Take(events[i], /*may_move=*/i >= kept);
      if (task && !loop.TryPush(task)) RunSoon(std::move(task));
    }
  }

  Task WaitForTask(Loop& loop) {
    for (const Clock::time_point start = Clock::now();; std::this_thread::yield()) {
      if (!loop.has_tasks) Collect(loop, /*sleeps=*/false, 1);
      if (Task task = loop.Pop()) return task;
      const Clock::duration idle = Clock::now() - start;
      if (idle >= std::min(kSpareTime, spin_time_) && !loop.is_spare) loop.is_spare = true;
      if (idle < spin_time_ || !loop.SetAsleep(true)) continue;
      Collect(loop, /*sleeps=*/true, 1);
      if (Task task = loop.Pop()) return task;
    }
  }

  [[noreturn]] void Serve(Loop& loop) {
    pthread_setname_np(pthread_self(), "poller");
    this_loop = &loop;
    for (;;) {
      Task task = WaitForTask(loop);
      if (loop.is_spare) loop.is_spare = false;
      ++loop.turns;
      if (!watching_ && !watching_.exchange(true)) watching_.notify_one();
      RunWithNext(kTasksOfARead, [&] { std::exchange(task, nullptr)(); });
      ++loop.turns;
    }
  }

  // A task may parse a huge header, or be a user's callback that waits for another call. What waits
  // behind it then goes to a spare thread, or else to gRPC's pool.
  [[noreturn]] void Watch() {
    pthread_setname_np(pthread_self(), "watchdog");
    std::vector<uint64_t> seen(loops_.size());
    for (int idle_ticks = 0;; ++idle_ticks) {
      // A task that begins just before this is seen below, and one after it sets it again.
      if (idle_ticks == kIdleTicks) watching_ = false;
      for (size_t i = 0; i < loops_.size(); ++i) {
        const uint64_t turns = loops_[i].turns;
        const bool has_moved = std::exchange(seen[i], turns) != turns;
        if (!has_moved && turns % 2 == 0) continue;
        idle_ticks = 0;
        if (has_moved) continue;
        Collect(loops_[i], /*sleeps=*/false, 0);
        while (Task task = loops_[i].Pop()) RunSoon(std::move(task));
      }
      if (idle_ticks == kIdleTicks) {
        watching_.wait(false);
        idle_ticks = 0;
      }
      std::this_thread::sleep_for(kTick);
    }
  }

  std::vector<Loop> loops_;
  microseconds spin_time_{0};
  std::atomic<size_t> started_ = 0;
  std::atomic<bool> watching_ = false;
  std::array<Shard, 64> shards_;
};

}  // namespace

void ConfigurePoller(int processors, microseconds spin_time) {
  given_processors = processors;
  given_spin_time = spin_time;
}

bool StartPolling(int socket) { return Poller::Get().Start(socket); }

void When(int socket, Ready ready, Task task) { Poller::Get().Add(socket, ready, std::move(task)); }

absl::AnyInvocable<void(Task)> BackToThisThread() {
  if (this_loop == nullptr) return nullptr;
  return [loop = this_loop](Task task) {
    if (!loop->TryPush(task)) std::move(task)();
  };
}

}  // namespace attnd::net
