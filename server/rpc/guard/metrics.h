// What calls count as they pass: atomic additions only, since a decode step would feel a lock.
#ifndef ATTND_SERVER_RPC_GUARD_METRICS_H_
#define ATTND_SERVER_RPC_GUARD_METRICS_H_

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <deque>
#include <string>
#include <utility>

namespace attnd::rpc {

using Counter = std::atomic<int64_t>;

inline constexpr std::array kSecondsBounds = {1e-5,   2.5e-5, 5e-5, 1e-4,  2.5e-4, 5e-4, 1e-3,
                                              2.5e-3, 5e-3,   0.01, 0.025, 0.05,   0.1,  0.25,
                                              0.5,    1.0,    2.5,  5.0,   10.0,   30.0, 60.0};
inline constexpr std::array kBatchSizeBounds = {1.0,  2.0,  4.0,   8.0,   16.0,
                                                32.0, 64.0, 128.0, 256.0, 1024.0};

template <auto& kBounds>
struct Histogram {
  void Add(double value) {
    ++counts[std::ranges::lower_bound(kBounds, value) - kBounds.begin()];
    sum += value;
  }

  // Of the values up to each bound and above the one before, and then of the rest.
  std::array<Counter, kBounds.size() + 1> counts{};
  std::atomic<double> sum = 0;
};

// OK to UNAUTHENTICATED.
inline constexpr int kStatusCodes = 17;

struct MethodMetrics {
  explicit MethodMetrics(std::string method) : name(std::move(method)) {}

  const std::string name;
  std::array<Counter, kStatusCodes> by_status{};
  // Of those that succeeded.
  Histogram<kSecondsBounds> seconds;
};

// docs/operations.md defines each.
struct Metrics {
  // Complete before the first call comes.
  std::deque<MethodMetrics> methods;
  MethodMetrics& mailbox = methods.emplace_back("Mailbox");

  Histogram<kSecondsBounds> queue_seconds;
  Histogram<kSecondsBounds> copy_seconds;
  Histogram<kSecondsBounds> compute_seconds;
  Histogram<kBatchSizeBounds> batch_size;
  Counter device_bytes = 0;
  Counter padding_bytes = 0;
  Counter verification_failures = 0;
  Counter stalled_calls = 0;
};

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_GUARD_METRICS_H_
