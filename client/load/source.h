#ifndef ATTND_CLIENT_LOAD_SOURCE_H_
#define ATTND_CLIENT_LOAD_SOURCE_H_

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"
#include "attnd/client.h"
#include "client/load/expected.h"
#include "client/load/workload.pb.h"

namespace attnd::load {

using Clock = std::chrono::steady_clock;

// How one request ended.
struct Outcome {
  absl::Status status;
  // Before any checking.
  Clock::time_point ended;
  // Whether it had to wait for another request to be done with a cache.
  bool waited_for_cache = false;
  int retries = 0;
  int64_t tokens = 0;
  // Of tensors, both ways.
  int64_t bytes = 0;
  v1::Stats stats;
  std::optional<Verdict> verdict;
};

// Sends the requests of one kind. Thread-safe. Destroy it only when all have ended.
class Source {
 public:
  using Done = absl::AnyInvocable<void(const Outcome&)>;

  virtual ~Source() = default;
  // Runs `done` once, on another thread. `verify` needs SourceOptions::verifiable.
  virtual void Send(bool verify, Done done) = 0;
};

struct SourceOptions {
  ClientOptions client;
  CallOptions call;
  uint64_t seed = 1;
  bool verifiable = false;
  // Gets the share of a kind's caches that has been filled, and gives up by returning false.
  std::function<bool(double)> on_opening = [](double) { return true; };
};

// For a complete kind. Each has a client of its own, as separate callers would. Fails if the server
// cannot answer a first request.
absl::StatusOr<std::unique_ptr<Source>> OpenStatelessSource(const Kind& kind,
                                                            const SourceOptions& options);
// For decode and chat.
absl::StatusOr<std::unique_ptr<Source>> OpenDecodeSource(const Kind& kind,
                                                         const SourceOptions& options);

}  // namespace attnd::load

#endif  // ATTND_CLIENT_LOAD_SOURCE_H_
