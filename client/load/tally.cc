#include "client/load/tally.h"

#include <algorithm>

#include "absl/strings/escaping.h"

namespace attnd::load {

void Tally::Add(const Window& window, Clock::time_point due, const Outcome& outcome) {
  if (outcome.verdict) {
    figures_.set_verified(figures_.verified() + 1);
    figures_.set_mismatches(figures_.mismatches() + !outcome.verdict->passed);
    figures_.set_largest_relative_error(
        std::max(figures_.largest_relative_error(), outcome.verdict->relative_error));
  }
  if (outcome.status.ok() && window.Holds(outcome.ended)) {
    ++replies_;
    tokens_ += static_cast<double>(outcome.tokens);
    bytes_ += static_cast<double>(outcome.bytes);
  }
  if (!window.Holds(due)) return;
  waited_for_cache_ += outcome.waited_for_cache;
  figures_.set_retried(figures_.retried() + (outcome.retries > 0));
  if (!outcome.status.ok()) {
    Failure& failure = failures_[outcome.status.code()];
    if (failure.count() == 0) {
      failure.set_status(absl::StatusCodeToString(outcome.status.code()));
      // It may hold any bytes, and goes to a terminal.
      failure.set_first_message(absl::CHexEscape(outcome.status.message().substr(0, 500)));
    }
    failure.set_count(failure.count() + 1);
    return;
  }
  latency_.Add(Milliseconds(outcome.ended - due));
  if (outcome.stats.batch_size() > 0) ++batch_sizes_[outcome.stats.batch_size()];
  queue_seconds_ += outcome.stats.queue_seconds();
  copy_seconds_ += outcome.stats.copy_seconds();
  compute_seconds_ += outcome.stats.compute_seconds();
}

Figures Tally::Summarise(double seconds) const {
  Figures figures = figures_;
  figures.set_succeeded(static_cast<double>(latency_.count()));
  for (const auto& [code, failure] : failures_) *figures.add_failures() = failure;

  Latency& latency = *figures.mutable_latency_ms();
  latency.set_mean(latency_.mean());
  latency.set_p50(latency_.Quantile(0.5));
  latency.set_p90(latency_.Quantile(0.9));
  latency.set_p99(latency_.Quantile(0.99));
  latency.set_p999(latency_.Quantile(0.999));
  latency.set_max(latency_.max());

  Stages& stages = *figures.mutable_mean_ms();
  const double to_mean_ms = 1e3 / std::max(1.0, figures.succeeded());
  stages.set_queue(queue_seconds_ * to_mean_ms);
  stages.set_copy(copy_seconds_ * to_mean_ms);
  stages.set_compute(compute_seconds_ * to_mean_ms);
  stages.set_transport(
      std::max(0.0, latency.mean() - stages.queue() - stages.copy() - stages.compute()));
  for (const auto& [size, requests] : batch_sizes_) {
    BatchSize& entry = *figures.add_batch_sizes();
    entry.set_size(size);
    entry.set_requests(static_cast<double>(requests));
  }

  if (seconds > 0) {
    figures.set_requests_per_second(replies_ / seconds);
    figures.set_tokens_per_second(tokens_ / seconds);
    figures.set_gigabytes_per_second(bytes_ / 1e9 / seconds);
  }
  return figures;
}

double Failed(const Figures& figures) {
  double count = 0;
  for (const Failure& failure : figures.failures()) count += failure.count();
  return count;
}

}  // namespace attnd::load
