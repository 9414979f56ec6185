// What the generator counts, and when it sends.
#include "client/load/driver.h"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "client/load/sweep.h"
#include "client/load/tally.h"
#include "gmock/gmock.h"

namespace attnd::load {
namespace {

using namespace std::chrono_literals;
using ::testing::Contains;
using ::testing::HasSubstr;

TEST(HistogramTest, QuantilesAreAtMostHalfAPercentHigh) {
  Histogram histogram;
  for (int i = 1000; i > 0; --i) histogram.Add(i);
  for (const double share : {0.001, 0.5, 0.9, 0.99, 0.999}) {
    EXPECT_GE(histogram.Quantile(share), 1000 * share);
    EXPECT_LE(histogram.Quantile(share), 1005 * share);
  }
  EXPECT_EQ(histogram.Quantile(1), 1000);
  EXPECT_EQ(histogram.mean(), 500.5);
}

TEST(HistogramTest, TakesNothingAndExtremes) {
  Histogram histogram;
  EXPECT_EQ(histogram.Quantile(0.5), 0);
  histogram.Add(0);
  histogram.Add(1e12);
  EXPECT_LE(histogram.Quantile(0.5), 1e-3);
  EXPECT_EQ(histogram.Quantile(1), 1e12);
}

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

TEST(TallyTest, LatencyGoesByWhenARequestWasDueAndRatesByWhenItEnded) {
  const Clock::time_point start = Clock::now();
  const Window window = {start, start + 2s};
  Tally tally;
  Outcome outcome = {.tokens = 10, .bytes = 1'000'000'000};
  outcome.stats.set_compute_seconds(0.5);
  outcome.stats.set_batch_size(3);
  for (const auto& [due, ended] : {std::pair(-1s, 1s), {-9s, 1s}, {1s, 5s}, {-2s, -1s}}) {
    outcome.ended = start + ended;
    tally.Add(window, start + due, outcome);
  }
  const Figures figures = tally.Summarise(2);
  EXPECT_EQ(figures.succeeded(), 1);
  EXPECT_EQ(figures.latency_ms().p50(), 4000);
  EXPECT_EQ(figures.mean_ms().compute(), 500);
  EXPECT_EQ(figures.mean_ms().transport(), 3500);
  EXPECT_EQ(figures.batch_sizes(0).size(), 3);
  EXPECT_EQ(figures.requests_per_second(), 1);
  EXPECT_EQ(figures.tokens_per_second(), 10);
  EXPECT_EQ(figures.gigabytes_per_second(), 1);
}

TEST(TallyTest, FailuresAreCountedByStatusAndTheirTextIsEscaped) {
  const Clock::time_point now = Clock::now();
  Tally tally;
  for (const absl::Status& status : {absl::AbortedError("\x1b[2J"), absl::AbortedError("later"),
                                     absl::UnavailableError("gone")}) {
    tally.Add({now, now + 1s}, now, {status, now});
  }
  const Figures figures = tally.Summarise(1);
  EXPECT_EQ(Failed(figures), 3);
  EXPECT_EQ(figures.requests_per_second(), 0);
  EXPECT_EQ(figures.failures(0).status(), "ABORTED");
  EXPECT_EQ(figures.failures(0).count(), 2);
  EXPECT_EQ(figures.failures(0).first_message(), "\\x1b[2J");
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
