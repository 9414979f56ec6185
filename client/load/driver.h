// Decides when each request is sent, and measures one level of load.
#ifndef ATTND_CLIENT_LOAD_DRIVER_H_
#define ATTND_CLIENT_LOAD_DRIVER_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "client/load/report.pb.h"
#include "client/load/source.h"

namespace attnd::load {

struct Stream {
  std::string name;
  double weight = 1;
  std::unique_ptr<Source> source;
};

struct RunOptions {
  // One of the two. Each of `concurrency` callers sends when its last request has ended. At a
  // `rate`, requests fall due at random, whatever became of the earlier ones.
  int32_t concurrency = 0;
  double rate = 0;
  double warm_up_seconds = 1;
  double seconds = 10;
  // The fraction of requests that are checked.
  double verified_share = 0;
  // Applies only with a `rate`.
  int64_t max_in_flight = 4096;
  uint64_t seed = 1;
};

// Gets the run so far, a few times a second, and ends it early by returning false. Its `seconds` is
// 0 during the warm-up.
using Progress = std::function<bool(const Run&)>;

// Returns when every request has ended.
Run Drive(std::span<const Stream> streams, const RunOptions& options, const Progress& progress);

}  // namespace attnd::load

#endif  // ATTND_CLIENT_LOAD_DRIVER_H_
