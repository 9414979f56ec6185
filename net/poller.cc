#include "net/poller.h"

#include <openssl/crypto.h>
#include <pthread.h>
#include <sys/epoll.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <deque>
#include <mutex>
#include <span>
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

// Each has a descriptor.
constexpr int kMaxThreads = 32;
// After so long with no task, a thread takes a socket from one that has several waiting.
constexpr microseconds kSpareTime(50);
// Beside tasks of this mean length, as in a large transfer, waking a thread costs little.
constexpr microseconds kLongTask(160);
// A thread that is in the same task at two ticks is stuck.
constexpr microseconds kTick(1000);
// With no task for so many, the ticks stop.
constexpr int kIdleTicks = 20;

std::atomic<int> given_threads = -1;
std::atomic<microseconds> given_spin_time = microseconds(1000);

// The poller's threads and gRPC's go on with TLS while the process exits, when OpenSSL would free
// its locks. Only its first user can forbid that, so this comes before the program's own statics.
[[gnu::constructor(101)]] void KeepOpenSslAtExit() {
  OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr);
}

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

  // Only its own thread calls this. A task that the scheduler has interrupted must not count much.
  void NoteTask(Clock::duration taken) {
    mean_task += (std::min<Clock::duration>(taken, 4 * kLongTask) - mean_task) / 8;
  }
  bool has_long_tasks() const { return mean_task >= kLongTask; }

  const int epoll = epoll_create1(EPOLL_CLOEXEC);
  std::atomic<bool> is_spare = true;
  // Odd during a task.
  alignas(ABSL_CACHELINE_SIZE) std::atomic<uint64_t> turns = 0;
  Clock::duration mean_task{};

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
    const int threads = given_threads >= 0
                            ? given_threads.load()
                            : static_cast<int>(std::thread::hardware_concurrency()) / 3;
    loops_ = std::vector<Loop>(2 * std::clamp(threads, 2, kMaxThreads / 2));
    main_ = std::span(loops_).first(loops_.size() / 2);
    if (threads > 1) spin_time_ = given_spin_time;
    for (Loop& loop : loops_) {
      ABSL_PCHECK(loop.epoll >= 0);
      std::thread(&Poller::Serve, this, std::ref(loop)).detach();
    }
    std::thread(&Poller::Watch, this).detach();
  }

  bool Start(int socket) {
    Shard& shard = ShardOf(socket);
    const std::scoped_lock lock(shard.mutex);
    Loop& loop = main_[started_++ % main_.size()];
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

  // Of the sockets that are ready together, those past the first `kept` go to any spare `takers`.
  struct Shedding {
    int kept = 0;
    std::span<Loop> takers;
  };

  // The event's task. Null if it has none, or if the socket has gone to one of `takers`, where the
  // event comes again.
  Task Take(const epoll_event& event, std::span<Loop> takers) {
    const int socket = event.data.fd;
    Shard& shard = ShardOf(socket);
    const std::scoped_lock lock(shard.mutex);
    Entry& entry = shard.sockets[socket];
    if (entry.events() == 0 || Move(socket, entry, takers)) return nullptr;
    const bool writes = entry.write && (!entry.read || (event.events & ~uint32_t{EPOLLIN}) != 0);
    Task task = std::exchange(writes ? entry.write : entry.read, nullptr);
    if (entry.events() != 0) {
      ABSL_PCHECK(entry.loop->Control(EPOLL_CTL_MOD, socket, entry.events()));
    }
    return task;
  }

  static bool Move(int socket, Entry& entry, std::span<Loop> takers) {
    const auto spare = std::ranges::find_if(takers, [&](Loop& loop) {
      return &loop != entry.loop && loop.is_spare && loop.is_spare.exchange(false);
    });
    if (spare == takers.end() || !spare->Control(EPOLL_CTL_ADD, socket, entry.events())) {
      return false;
    }
    std::exchange(entry.loop, &*spare)->Control(EPOLL_CTL_DEL, socket, 0);
    return true;
  }

  // Queues the tasks of the sockets that are ready.
  void Collect(Loop& loop, bool sleeps, Shedding shedding) {
    std::array<epoll_event, 16> events{};
    const int count = epoll_wait(loop.epoll, events.data(), events.size(), sleeps ? -1 : 0);
    if (sleeps) loop.SetAsleep(false);
    for (int i = 0; i < count; ++i) {
      Task task = Take(events[i], i < shedding.kept ? std::span<Loop>() : shedding.takers);
      if (task && !loop.TryPush(task)) RunSoon(std::move(task));
    }
  }

  Task WaitForTask(Loop& loop) {
    const bool is_main = &loop <= &main_.back();
    const bool is_long = loop.has_long_tasks();
    // Long tasks spread over all threads, and short ones go back to the main ones.
    const Shedding shedding = {.kept = is_main || is_long ? 1 : 0,
                               .takers = is_long ? loops_ : main_};
    const microseconds spin_time = is_main && !is_long ? spin_time_ : microseconds(0);
    for (const Clock::time_point start = Clock::now();; std::this_thread::yield()) {
      if (!loop.has_tasks) Collect(loop, /*sleeps=*/false, shedding);
      if (Task task = loop.Pop()) return task;
      const Clock::duration idle = Clock::now() - start;
      if (idle >= std::min(kSpareTime, spin_time) && !loop.is_spare) loop.is_spare = true;
      if (idle < spin_time || !loop.SetAsleep(true)) continue;
      Collect(loop, /*sleeps=*/true, shedding);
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
      const Clock::time_point start = Clock::now();
      RunWithNext(kTasksOfARead, [&] { std::exchange(task, nullptr)(); });
      loop.NoteTask(Clock::now() - start);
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
        Collect(loops_[i], /*sleeps=*/false, {.kept = 0, .takers = loops_});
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
  // The first half. The others do not poll, and have sockets only while tasks are long.
  std::span<Loop> main_;
  microseconds spin_time_{0};
  std::atomic<size_t> started_ = 0;
  std::atomic<bool> watching_ = false;
  std::array<Shard, 64> shards_;
};

}  // namespace

void ConfigurePoller(int threads, microseconds spin_time) {
  given_threads = threads;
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
