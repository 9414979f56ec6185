#ifndef ATTND_CLIENT_LOAD_TALLY_H_
#define ATTND_CLIENT_LOAD_TALLY_H_

#include <cstdint>
#include <map>

#include "client/load/histogram.h"
#include "client/load/report.pb.h"
#include "client/load/source.h"

namespace attnd::load {

// The part of a run that counts.
struct Window {
  Clock::time_point start;
  Clock::time_point end;

  bool Holds(Clock::time_point time) const { return start <= time && time < end; }
};

inline double Milliseconds(Clock::duration duration) {
  return std::chrono::duration<double, std::milli>(duration).count();
}

// Adds outcomes up into Figures, whose fields say which outcomes each counts. Not thread-safe.
class Tally {
 public:
  void Add(const Window& window, Clock::time_point due, const Outcome& outcome);
  void AddUnsent() { figures_.set_unsent(figures_.unsent() + 1); }

  Figures Summarise(double seconds) const;
  int64_t waited_for_cache() const { return waited_for_cache_; }

 private:
  // Its plain counts. Summarise adds what is derived.
  Figures figures_;
  Histogram latency_;
  std::map<absl::StatusCode, Failure> failures_;
  std::map<uint32_t, int64_t> batch_sizes_;
  int64_t waited_for_cache_ = 0;
  double queue_seconds_ = 0;
  double copy_seconds_ = 0;
  double compute_seconds_ = 0;

  double replies_ = 0;
  double tokens_ = 0;
  double bytes_ = 0;
};

// Requests that ended with an error.
double Failed(const Figures& figures);

}  // namespace attnd::load

#endif  // ATTND_CLIENT_LOAD_TALLY_H_
