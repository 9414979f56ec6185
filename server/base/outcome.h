#ifndef ATTND_SERVER_BASE_OUTCOME_H_
#define ATTND_SERVER_BASE_OUTCOME_H_

#include <cstdint>
#include <optional>
#include <string>

#include "absl/strings/cord.h"
#include "kernels/reference/error_meter.h"

namespace attnd {

// As attnd.v1.Stats.
struct Stats {
  std::string device;
  std::string kernel;
  int32_t batch_size = 0;
  double queue_seconds = 0;
  double copy_seconds = 0;
  double compute_seconds = 0;
  int64_t device_bytes = 0;
  bool draining = false;
};

struct Outcome {
  // The operation's outputs, end to end.
  absl::Cord payload;
  Stats stats;
  std::optional<Verification> verification;
};

}  // namespace attnd

#endif  // ATTND_SERVER_BASE_OUTCOME_H_
