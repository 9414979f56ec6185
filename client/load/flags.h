#ifndef ATTND_CLIENT_LOAD_FLAGS_H_
#define ATTND_CLIENT_LOAD_FLAGS_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "attnd/client.h"
#include "client/load/driver.h"

namespace attnd::load {

struct Flags {
  ClientOptions client = {.address = "127.0.0.1:50051", .attempts = 1};
  double timeout_seconds = 30;

  std::string preset = "small";
  std::string workload_file;
  // N; MIN and MAX; or MIN, MEDIAN and MAX.
  std::vector<int32_t> length;
  std::string dtype;
  bool print_workload = false;

  // Empty if there are rates.
  std::vector<int32_t> concurrencies = {8};
  std::vector<double> rates;
  // 0 unless there is a sweep.
  double p99_target_ms = 0;
  // Its concurrency and rate are set for each run.
  RunOptions run;

  // "-" is standard output.
  std::string json_file;
  std::string html_file;
};

// Returns an exit status if there is nothing more to do.
std::optional<int> ParseFlags(int argc, char** argv, Flags& flags);

}  // namespace attnd::load

#endif  // ATTND_CLIENT_LOAD_FLAGS_H_
