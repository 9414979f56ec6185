#ifndef ATTND_CLIENT_LOAD_SEQUENCE_H_
#define ATTND_CLIENT_LOAD_SEQUENCE_H_

#include <cstdint>
#include <optional>

#include "client/load/prompts.h"
#include "client/load/requests.h"
#include "client/load/source.h"

namespace attnd::load {

// What a sequence sends, and the answers that it should get. Several sequences may follow one.
struct Script {
  // `start` may be null, and must otherwise outlive it.
  Script(const Kind& kind, const Prompt* start, Noise& noise, bool verifiable);

  const Prompt* prompt;
  // What follows the prompt.
  v1::WriteCacheRequest context;
  Drawn<v1::AttentionRequest> step;
  std::optional<Expected> expected;
};

// One sequence that is being decoded. After its prompt it has pages of its own, as a fork would
// not.
class Sequence {
 public:
  // `script` and `client` must outlive it.
  Sequence(const Script& script, Client& client, const CallOptions& options)
      : script_(script), client_(client), options_(options) {}

  // Opens or truncates the cache as needed for a step.
  absl::Status Prepare();
  Outcome Step(bool verify);
  absl::Status Close() { return cache_ ? cache_->Close(options_) : absl::OkStatus(); }

 private:
  absl::StatusOr<Cache> Open() const;

  const Script& script_;
  Client& client_;
  const CallOptions options_;
  std::optional<Cache> cache_;
  int32_t steps_ = 0;
};

}  // namespace attnd::load

#endif  // ATTND_CLIENT_LOAD_SEQUENCE_H_
