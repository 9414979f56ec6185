// What the generator counts.
#include "client/load/tally.h"

#include <chrono>
#include <utility>

#include "client/load/histogram.h"
#include "gtest/gtest.h"

namespace attnd::load {
namespace {

using namespace std::chrono_literals;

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

}  // namespace
}  // namespace attnd::load
