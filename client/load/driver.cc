#include "client/load/driver.h"

#include <sys/prctl.h>

#include <algorithm>
#include <condition_variable>
#include <ctime>
#include <format>
#include <mutex>
#include <random>
#include <thread>
#include <vector>

#include "client/load/tally.h"
#include "kernels/cpu/thread_pool.h"

namespace attnd::load {
namespace {

constexpr auto kProgressPeriod = std::chrono::milliseconds(250);

Clock::duration Seconds(double seconds) {
  return std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
}

class Driver {
 public:
  Driver(std::span<const Stream> streams, const RunOptions& options)
      : streams_(streams), options_(options), kinds_(streams.size()), random_(options.seed) {
    std::vector<double> weights;
    for (const Stream& stream : streams) weights.push_back(stream.weight);
    pick_stream_ = {weights.begin(), weights.end()};
    window_.start = began_ + Seconds(options.warm_up_seconds);
    window_.end = window_.start + Seconds(options.seconds);
  }

  Run Drive(const Progress& progress) {
    std::jthread arrivals;
    if (options_.rate > 0) arrivals = std::jthread([this] { SendArrivals(); });
    for (int32_t i = 0; i < options_.concurrency; ++i) Send(Clock::now());

    std::unique_lock lock(mutex_);
    while (Clock::now() < window_.end) {
      changed_.wait_until(lock, std::min(window_.end, Clock::now() + kProgressPeriod));
      const Run so_far = SummariseTotal();
      lock.unlock();
      const bool go_on = progress(so_far);
      lock.lock();
      if (!go_on) window_.end = std::min(window_.end, Clock::now());
    }
    const double cores = 1e3 * static_cast<double>(std::clock() - first_tick_) / CLOCKS_PER_SEC /
                         Milliseconds(Clock::now() - began_);
    changed_.notify_all();
    lock.unlock();
    if (arrivals.joinable()) arrivals.join();
    lock.lock();
    changed_.wait(lock, [&] { return in_flight_ == 0; });

    Run run = SummariseTotal();
    for (size_t i = 0; i < streams_.size(); ++i) {
      *run.add_kinds() = kinds_[i].Summarise(run.seconds());
      run.mutable_kinds()->rbegin()->set_name(streams_[i].name);
    }
    run.set_generator_cores(cores);
    AddWarnings(run);
    return run;
  }

 private:
  // The schedule does not depend on when sending was possible, so a stall shows in the latencies.
  void SendArrivals() {
    // By default Linux may add 50 us to each sleep.
    prctl(PR_SET_TIMERSLACK, 1);
    std::mt19937_64 random(~options_.seed);
    std::exponential_distribution<double> gap(options_.rate);
    for (double seconds = gap(random);; seconds += gap(random)) {
      const Clock::time_point due = began_ + Seconds(seconds);
      {
        std::unique_lock lock(mutex_);
        if (changed_.wait_until(lock, due, [&] { return due >= window_.end; })) return;
      }
      Send(due);
    }
  }

  void Send(Clock::time_point due) {
    std::unique_lock lock(mutex_);
    const size_t index = pick_stream_(random_);
    if (options_.rate > 0 && window_.Holds(due)) lateness_.Add(Milliseconds(Clock::now() - due));
    if (options_.rate > 0 && in_flight_ >= options_.max_in_flight) {
      if (!window_.Holds(due)) return;
      for (Tally* tally : {&total_, &kinds_[index]}) tally->AddUnsent();
      return;
    }
    // At random, since every n-th could always be the same few of a source's requests.
    const bool verify = std::bernoulli_distribution(options_.verified_share)(random_);
    ++in_flight_;
    lock.unlock();
    streams_[index].source->Send(
        verify, [this, index, due](const Outcome& outcome) { OnEnded(index, due, outcome); });
  }

  void OnEnded(size_t index, Clock::time_point due, const Outcome& outcome) {
    std::unique_lock lock(mutex_);
    for (Tally* tally : {&total_, &kinds_[index]}) tally->Add(window_, due, outcome);
    if (const auto now = Clock::now(); options_.concurrency > 0 && now < window_.end) {
      lock.unlock();
      Send(now);
      lock.lock();
    }
    if (--in_flight_ == 0 && Clock::now() >= window_.end) changed_.notify_all();
  }

  Run SummariseTotal() const {
    Run run;
    options_.rate > 0 ? run.set_rate(options_.rate) : run.set_concurrency(options_.concurrency);
    const Clock::time_point end = std::min(window_.end, Clock::now());
    run.set_seconds(std::max(0.0, Milliseconds(end - window_.start) / 1e3));
    *run.mutable_total() = total_.Summarise(run.seconds());
    run.mutable_total()->set_name("all");
    return run;
  }

  void AddWarnings(Run& run) const {
    const Figures& total = run.total();
    if (const int cores = cpu::UsableProcessors(); run.generator_cores() > 0.7 * cores) {
      run.add_warnings(std::format(
          "the generator was the bottleneck, or nearly: it kept {:.1f} of its {} cores busy",
          run.generator_cores(), cores));
    }
    const double late_ms = lateness_.Quantile(0.99);
    if (late_ms > std::max(1.0, total.latency_ms().p99() / 4)) {
      run.add_warnings(std::format(
          "the generator fell behind: it sent 1% of the requests {:.1f} ms late or more, which "
          "their latencies include",
          late_ms));
    }
    if (total.unsent() > 0) {
      run.add_warnings(std::format(
          "the generator held back {:.0f} requests, since {} were in flight (--max-in-flight)",
          total.unsent(), options_.max_in_flight));
    }
    if (static_cast<double>(total_.waited_for_cache()) > 0.001 * total.succeeded()) {
      run.add_warnings(std::format(
          "{} steps waited in the generator for a free cache; \"caches\" sets how many there are",
          total_.waited_for_cache()));
    }
  }

  const std::span<const Stream> streams_;
  const RunOptions options_;
  const Clock::time_point began_ = Clock::now();
  const std::clock_t first_tick_ = std::clock();

  std::mutex mutex_;
  std::condition_variable changed_;
  Window window_;
  int64_t in_flight_ = 0;
  Tally total_;
  std::vector<Tally> kinds_;
  // From when a request was due until it was sent.
  Histogram lateness_;
  std::mt19937_64 random_;
  std::discrete_distribution<size_t> pick_stream_;
};

}  // namespace

Run Drive(std::span<const Stream> streams, const RunOptions& options, const Progress& progress) {
  return Driver(streams, options).Drive(progress);
}

}  // namespace attnd::load
