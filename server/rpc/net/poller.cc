#include "server/rpc/net/poller.h"

#include <poll.h>
#include <pthread.h>
#include <sys/epoll.h>

#include <algorithm>
#include <array>
#include <mutex>
#include <thread>
#include <utility>

#include "absl/base/no_destructor.h"
#include "absl/container/flat_hash_map.h"
#include "absl/log/absl_check.h"
#include "server/base/spin_then_lock.h"
#include "server/device/machine.h"
#include "server/rpc/net/run_next.h"

namespace attnd::rpc {
namespace {

// Then other sockets get their turn.
constexpr int kMaxReadsInARow = 4;

// The socket whose event this thread is handling, and the read that it will look after.
struct Turn {
  int socket;
  absl::AnyInvocable<void()> next_read;
};
thread_local Turn* current_turn = nullptr;

bool IsReadable(int socket) {
  pollfd watched = {socket, POLLIN};
  return poll(&watched, 1, 0) > 0;
}

// All threads wait on one epoll set and take one event at a time. An event disarms its socket, so
// bytes that come while a thread is busy with it wake no other.
class Poller {
 public:
  using Task = absl::AnyInvocable<void()>;

  // Sockets outlive their server, so it lasts as long as the process.
  static Poller& Get() {
    static absl::NoDestructor<Poller> poller;
    return *poller;
  }

  Poller() : epoll_(epoll_create1(EPOLL_CLOEXEC)) {
    ABSL_PCHECK(epoll_ >= 0);
    for (int i = std::clamp(ThisMachine().processors, 4, 32); i > 0; --i) {
      std::thread(&Poller::Serve, this).detach();
    }
  }

  bool Control(int operation, int socket, uint32_t events) const {
    epoll_event event = {.events = events | EPOLLONESHOT, .data = {.fd = socket}};
    return epoll_ctl(epoll_, operation, socket, &event) == 0;
  }

  void Add(int socket, Ready ready, Task task) {
    Shard& shard = ShardOf(socket);
    const auto lock = SpinThenLock(shard.mutex);
    Tasks& tasks = shard.sockets[socket];
    (ready == Ready::kToRead ? tasks.read : tasks.write) = std::move(task);
    Arm(socket, tasks);
  }

 private:
  struct Tasks {
    Task read;
    Task write;
  };
  struct Shard {
    std::mutex mutex;
    absl::flat_hash_map<int, Tasks> sockets;
  };

  Shard& ShardOf(int socket) { return shards_[socket % shards_.size()]; }

  void Arm(int socket, const Tasks& tasks) const {
    const uint32_t in = tasks.read ? uint32_t{EPOLLIN} : 0;
    const uint32_t out = tasks.write ? uint32_t{EPOLLOUT} : 0;
    ABSL_PCHECK(Control(EPOLL_CTL_MOD, socket, in | out));
  }

  // Null if another thread has been quicker.
  Task Take(int socket, uint32_t events) {
    Shard& shard = ShardOf(socket);
    const auto lock = SpinThenLock(shard.mutex);
    Tasks& tasks = shard.sockets[socket];
    const bool writes = tasks.write && (!tasks.read || (events & ~uint32_t{EPOLLIN}) != 0);
    Task task = std::exchange(writes ? tasks.write : tasks.read, nullptr);
    if (tasks.read || tasks.write) Arm(socket, tasks);
    return task;
  }

  [[noreturn]] void Serve() {
    pthread_setname_np(pthread_self(), "poller");
    for (;;) {
      epoll_event event = {};
      if (epoll_wait(epoll_, &event, 1, -1) != 1) continue;
      Handle(event.data.fd, Take(event.data.fd, event.events));
    }
  }

  // The socket stays disarmed until the calls that it has brought are queued. What comes meanwhile
  // is then read by this thread, with no wake-up and in fewer pieces.
  void Handle(int socket, Task task) {
    Turn turn = {socket};
    current_turn = &turn;
    for (int reads = 1; task; ++reads) {
      RunWithNext(kTasksOfARead, task);
      const bool goes_on = turn.next_read && reads < kMaxReadsInARow && IsReadable(socket);
      task = goes_on ? std::exchange(turn.next_read, nullptr) : nullptr;
    }
    current_turn = nullptr;
    if (turn.next_read) Add(socket, Ready::kToRead, std::move(turn.next_read));
  }

  const int epoll_;
  std::array<Shard, 64> shards_;
};

}  // namespace

bool StartPolling(int socket) { return Poller::Get().Control(EPOLL_CTL_ADD, socket, 0); }

void When(int socket, Ready ready, absl::AnyInvocable<void()> task) {
  if (ready == Ready::kToRead && current_turn != nullptr && current_turn->socket == socket) {
    current_turn->next_read = std::move(task);
  } else {
    Poller::Get().Add(socket, ready, std::move(task));
  }
}

}  // namespace attnd::rpc
