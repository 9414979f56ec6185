#include "kernels/cpu/thread_pool.h"

#include <atomic>
#include <cstdint>
#include <latch>
#include <thread>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace attnd::cpu {
namespace {

using ::testing::Each;

TEST(ThreadPool, RunsEachIndexOnce) {
  for (const int threads : {1, 2, 5}) {
    ThreadPool pool(threads);
    EXPECT_EQ(pool.threads(), threads);
    for (const int count : {0, 1, 2, 7, 1000}) {
      std::vector<int> calls(count);
      pool.ParallelFor(count, [&](int64_t index) { ++calls.at(index); });
      EXPECT_THAT(calls, Each(1)) << threads << " threads, " << count << " indices";
    }
  }
}

TEST(ThreadPool, OneIndexRunsOnTheCaller) {
  ThreadPool pool(4);
  std::thread::id runner;
  pool.ParallelFor(1, [&](int64_t) { runner = std::this_thread::get_id(); });
  EXPECT_EQ(runner, std::this_thread::get_id());
}

TEST(ThreadPool, EveryThreadWorksAtOnce) {
  ThreadPool pool(4);
  std::latch all_started(4);
  std::atomic<int> met = 0;
  pool.ParallelFor(4, [&](int64_t) {
    all_started.arrive_and_wait();
    ++met;
  });
  EXPECT_EQ(met, 4);
}

TEST(ThreadPool, ALoopEndsWhileAnotherHoldsEveryWorker) {
  ThreadPool pool(3);
  std::latch all_held(3);
  std::latch release(1);
  const std::jthread holder([&] {
    pool.ParallelFor(3, [&](int64_t) {
      all_held.count_down();
      release.wait();
    });
  });
  all_held.wait();
  std::vector<int> calls(10);
  pool.ParallelFor(10, [&](int64_t index) { ++calls[index]; });
  release.count_down();
  EXPECT_THAT(calls, Each(1));
}

TEST(ThreadPool, ANewLoopGetsAWorkerBeforeALongOneRunsOut) {
  constexpr int kLongCount = 10'000;
  ThreadPool pool(2);
  std::latch both_in_long_loop(2);
  std::latch short_loop_started(1);
  std::latch short_loop_ended(1);
  std::atomic<int> long_indices_started = 0;
  const std::jthread long_caller([&] {
    const std::thread::id caller = std::this_thread::get_id();
    pool.ParallelFor(kLongCount, [&](int64_t index) {
      ++long_indices_started;
      if (index < 2) both_in_long_loop.count_down();
      (std::this_thread::get_id() == caller ? short_loop_ended : short_loop_started).wait();
    });
  });
  both_in_long_loop.wait();

  std::latch both_in_short_loop(2);
  int started_meanwhile = 0;
  pool.ParallelFor(2, [&](int64_t index) {
    if (index == 0) short_loop_started.count_down();
    if (index == 1) started_meanwhile = long_indices_started;
    both_in_short_loop.arrive_and_wait();
  });
  short_loop_ended.count_down();
  EXPECT_EQ(started_meanwhile, 2);
}

TEST(ThreadPool, ManyCallersEachGetTheirOwnLoop) {
  ThreadPool pool(3);
  std::vector<std::jthread> callers(6);
  for (std::jthread& caller : callers) {
    caller = std::jthread([&] {
      for (int count = 0; count < 200; ++count) {
        std::vector<int> calls(count);
        pool.ParallelFor(count, [&](int64_t index) { ++calls[index]; });
        ASSERT_THAT(calls, Each(1));
      }
    });
  }
}

TEST(ThreadPool, ALoopMayStartLoops) {
  ThreadPool pool(3);
  std::atomic<int> calls = 0;
  pool.ParallelFor(8, [&](int64_t) { pool.ParallelFor(8, [&](int64_t) { ++calls; }); });
  EXPECT_EQ(calls, 64);
}

}  // namespace
}  // namespace attnd::cpu
