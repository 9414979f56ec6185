// When the generator sends.
#include "client/load/driver.h"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "client/load/sweep.h"
#include "gmock/gmock.h"

namespace attnd::load {
namespace {

using namespace std::chrono_literals;
using ::testing::Contains;
using ::testing::HasSubstr;

TEST(RateSearchTest, EndsWithinFivePercentWhateverTheGuess) {
  for (const double capacity : {0.0, 30.0, 800.0, 1000.0, 9000.0}) {
    RateSearch search(1000);
    int runs = 0;
    while (const std::optional<double> rate = search.next()) {
      search.Record(*rate <= capacity);
      ASSERT_LT(++runs, 25);
    }
    EXPECT_LE(search.highest_passed(), capacity);
    EXPECT_GE(search.highest_passed(), capacity / 1.05);
  }
}

// Answers only when it is told to.
class HeldSource final : public Source {
 public:
  void Send(bool /*verify*/, Done done) override {
    // Under the lock, this stands for a generator that cannot keep up.
    const std::scoped_lock lock(mutex_);
    std::this_thread::sleep_for(std::exchange(stall, 0ms));
    held_.push_back(std::move(done));
  }

  // Returns how many there were.
  size_t AnswerAll() {
    std::vector<Done> answering;
    {
      const std::scoped_lock lock(mutex_);
      answering.swap(held_);
    }
    for (Done& done : answering) done({.ended = Clock::now()});
    return answering.size();
  }

  std::chrono::milliseconds stall{};

 private:
  std::mutex mutex_;
  std::vector<Done> held_;
};

class DriverTest : public ::testing::Test {
 protected:
  HeldSource& Add(double weight = 1) {
    auto source = std::make_unique<HeldSource>();
    sources.push_back(source.get());
    streams.push_back({"kind", weight, std::move(source)});
    return *sources.back();
  }

  // Nothing is answered until `may_answer` has been set by `progress`, if there is one.
  load::Run Go(RunOptions options, const Progress& progress = nullptr) {
    options.warm_up_seconds = 0;
    may_answer = progress == nullptr;
    const std::jthread server([&](const std::stop_token& stop) {
      for (; !stop.stop_requested(); std::this_thread::sleep_for(1ms)) {
        if (!may_answer) continue;
        for (HeldSource* source : sources) most_held = std::max(most_held, source->AnswerAll());
      }
    });
    return Drive(streams, options, progress ? progress : [](const load::Run&) { return true; });
  }

  std::vector<Stream> streams;
  std::vector<HeldSource*> sources;
  std::atomic<bool> may_answer = false;
  size_t most_held = 0;
};

TEST_F(DriverTest, ClosedLoopKeepsItsCallersUnderWayUntilItIsStopped) {
  Add();
  const load::Run run = Go({.concurrency = 5, .seconds = 1e5}, [&](const load::Run& so_far) {
    may_answer = true;
    return so_far.total().succeeded() < 20;
  });
  EXPECT_EQ(most_held, 5);
  EXPECT_GE(run.total().succeeded(), 20);
  EXPECT_LT(run.seconds(), 1e5);
}

TEST_F(DriverTest, OpenLoopSendsItsScheduleInProportionToTheWeights) {
  Add(3);
  Add(1);
  const load::Run run = Go({.rate = 10000, .seconds = 0.2});
  // The seed fixes the schedule. These are four standard deviations.
  EXPECT_NEAR(run.total().succeeded(), 2000, 180);
  EXPECT_NEAR(run.kinds(1).succeeded(), 500, 90);
}

TEST_F(DriverTest, AStallInTheGeneratorShowsInTheLatenciesAndAWarning) {
  Add().stall = 500ms;
  const load::Run run = Go({.rate = 1000, .seconds = 0.1});
  EXPECT_NEAR(run.total().succeeded(), 100, 40);
  EXPECT_GE(run.total().latency_ms().p50(), 400);
  EXPECT_THAT(run.warnings(), Contains(HasSubstr("fell behind")));
}

TEST_F(DriverTest, RequestsPastTheLimitInFlightAreCountedAndNotSent) {
  Add();
  const RunOptions options = {.rate = 1000, .seconds = 1e5, .max_in_flight = 7};
  const load::Run run = Go(options, [&](const load::Run& so_far) {
    may_answer = so_far.total().unsent() > 0;
    return !may_answer;
  });
  EXPECT_EQ(most_held, 7);
  EXPECT_THAT(run.warnings(), Contains(HasSubstr("--max-in-flight")));
}

}  // namespace
}  // namespace attnd::load
