#include "net/poller.h"

#include <sys/socket.h>

#include <array>
#include <chrono>
#include <future>
#include <thread>
#include <utility>
#include <vector>

#include "gtest/gtest.h"
#include "net/descriptor.h"

namespace attnd::net {
namespace {

using namespace std::chrono_literals;

// A polled socket that is always ready to be written.
class SocketPair {
 public:
  SocketPair() {
    std::array<int, 2> ends{};
    EXPECT_EQ(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()), 0);
    near_ = Descriptor(ends[0]);
    far_ = Descriptor(ends[1]);
    EXPECT_TRUE(StartPolling(near_.get()));
  }

  template <typename Body>
  auto On(Ready ready, Body body) {
    std::packaged_task<decltype(body())()> task(std::move(body));
    auto result = task.get_future();
    When(near_.get(), ready, std::move(task));
    return result;
  }
  void Send() const { EXPECT_EQ(send(far_.get(), "", 1, 0), 1); }

 private:
  Descriptor near_;
  Descriptor far_;
};

bool Ends(const auto& future) { return future.wait_for(20s) == std::future_status::ready; }

TEST(Poller, AReadWaitsForItsBytesWhileAWriteGoesAhead) {
  SocketPair pair;
  const std::future<void> read = pair.On(Ready::kToRead, [] {});
  EXPECT_TRUE(Ends(pair.On(Ready::kToWrite, [] {})));
  EXPECT_EQ(read.wait_for(5ms), std::future_status::timeout);
  pair.Send();
  EXPECT_TRUE(Ends(read));
}

TEST(Poller, ATaskThatBlocksHoldsUpNoOtherSocket) {
  // More than there are threads, so some share the one that blocks.
  std::vector<SocketPair> pairs(65);
  // The watchdog falls asleep.
  std::this_thread::sleep_for(50ms);
  std::promise<void> begun;
  std::promise<void> release;
  const std::future<void> blocked = pairs[0].On(Ready::kToWrite, [&] {
    begun.set_value();
    release.get_future().wait();
  });
  begun.get_future().wait();
  for (SocketPair& pair : pairs) EXPECT_TRUE(Ends(pair.On(Ready::kToWrite, [] {})));
  release.set_value();
  blocked.wait();
}

TEST(Poller, ATaskThatIsSentBackRunsWhetherItsThreadIsStuckOrAsleep) {
  EXPECT_EQ(BackToThisThread(), nullptr);
  SocketPair pair;
  auto send_back = pair.On(Ready::kToWrite,
                           [] {
                             std::packaged_task<void()> task([] {});
                             const std::future<void> ran = task.get_future();
                             BackToThisThread()(std::move(task));
                             EXPECT_TRUE(Ends(ran));
                             return BackToThisThread();
                           })
                       .get();
  for (const auto pause : {0ms, 1ms, 50ms}) {
    std::this_thread::sleep_for(pause);
    std::packaged_task<void()> task([] {});
    const std::future<void> ran = task.get_future();
    send_back(std::move(task));
    EXPECT_TRUE(Ends(ran));
  }
}

}  // namespace
}  // namespace attnd::net
