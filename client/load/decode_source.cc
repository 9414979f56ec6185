#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "client/load/requests.h"
#include "client/load/source.h"

namespace attnd::load {
namespace {

// A cache is cut back to its context after this many, so that a step's cost does not drift.
constexpr int32_t kMaxSteps = 256;

// One sequence that is being decoded. It has pages of its own, as a fork would not.
class Sequence {
 public:
  Sequence(const Kind& kind, Noise& noise, const SourceOptions& options, Client& client)
      : client_(client),
        options_(options.call),
        context_(DrawContext(kind, noise)),
        step_(DrawStep(kind, noise)) {
    std::mt19937_64 row_picker(noise.random()());
    if (options.verifiable) expected_.emplace(step_.request, context_, row_picker);
  }

  // Opens or truncates the cache as needed for a step.
  absl::Status Prepare() {
    if (cache_ && steps_ >= kMaxSteps) {
      steps_ = 0;
      if (!cache_->Truncate(static_cast<int32_t>(context_.k().shape(0)), 0, options_).ok()) {
        cache_.reset();
      }
    }
    if (cache_) return absl::OkStatus();
    ABSL_ASSIGN_OR_RETURN(Cache cache, client_.OpenCache({}, options_));
    ABSL_RETURN_IF_ERROR(cache.Append(0, context_, options_));
    cache_ = std::move(cache);
    steps_ = 0;
    return absl::OkStatus();
  }

  Outcome Step(bool verify) {
    if (const absl::Status status = Prepare(); !status.ok()) return {status, Clock::now()};
    CallRecord record;
    const absl::StatusOr<v1::AttentionReply> reply =
        cache_->Attention(0, step_.request, {.timeout = options_.timeout, .record = &record});
    Outcome outcome = {.status = reply.status(), .ended = Clock::now(), .retries = record.retries};
    if (!reply.ok()) {
      // After any failure but a refusal, the cache may be gone or hold one token more.
      if (!absl::IsResourceExhausted(reply.status())) cache_.reset();
      return outcome;
    }
    ++steps_;
    outcome.tokens = step_.tokens;
    outcome.bytes = step_.bytes + std::ssize(reply->out().data());
    outcome.stats = reply->stats();
    if (verify) outcome.verdict = expected_->Check(*reply, steps_);
    return outcome;
  }

 private:
  Client& client_;
  const CallOptions options_;
  const v1::WriteCacheRequest context_;
  const Drawn<v1::AttentionRequest> step_;
  std::optional<Expected> expected_;
  std::optional<Cache> cache_;
  int32_t steps_ = 0;
};

// A sequence takes one step at a time, so each has a thread that takes the next request.
class DecodeSource final : public Source {
 public:
  explicit DecodeSource(const ClientOptions& options) : client_(options) {}

  absl::Status Open(const Kind& kind, const SourceOptions& options) {
    Noise noise(options.seed);
    for (int32_t i = 0; i < kind.caches(); ++i) {
      Sequence& sequence = sequences_.emplace_back(kind, noise, options, client_);
      ABSL_RETURN_IF_ERROR(sequence.Step(/*verify=*/false).status);
    }
    free_ = kind.caches();
    for (Sequence& sequence : sequences_) {
      threads_.emplace_back([&](const std::stop_token& stop) { Serve(sequence, stop); });
    }
    return absl::OkStatus();
  }

  void Send(bool verify, Done done) override {
    const std::scoped_lock lock(mutex_);
    waiting_.push_back({verify, /*waits=*/free_-- <= 0, std::move(done)});
    arrived_.notify_one();
  }

 private:
  struct Waiting {
    bool verify;
    bool waits;
    Done done;
  };

  void Serve(Sequence& sequence, const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    while (arrived_.wait(lock, stop, [&] { return !waiting_.empty(); })) {
      Waiting request = std::move(waiting_.front());
      waiting_.pop_front();
      lock.unlock();
      Outcome outcome = sequence.Step(request.verify);
      outcome.waited_for_cache = request.waits;
      // Now, so that the next step's latency excludes it. That step tries again if this fails.
      if (outcome.status.ok()) sequence.Prepare().IgnoreError();
      ++free_;
      request.done(outcome);
      lock.lock();
    }
  }

  Client client_;
  std::deque<Sequence> sequences_;
  std::mutex mutex_;
  std::condition_variable_any arrived_;
  std::deque<Waiting> waiting_;
  // Sequences, less the requests that have not ended.
  std::atomic<int64_t> free_ = 0;
  std::vector<std::jthread> threads_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Source>> OpenDecodeSource(const Kind& kind,
                                                         const SourceOptions& options) {
  auto source = std::make_unique<DecodeSource>(options.client);
  ABSL_RETURN_IF_ERROR(source->Open(kind, options));
  return source;
}

}  // namespace attnd::load
