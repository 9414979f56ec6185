#include <algorithm>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "client/load/sequence.h"
#include "client/load/source.h"
#include "client/load/workload.h"

namespace attnd::load {
namespace {

// A chat's users follow so many scripts for each prompt, since each takes time to check.
constexpr int32_t kScriptsPerPrompt = 4;

// A sequence takes one step at a time, so each that is being decoded has a thread that takes the
// next request. In a chat, the sequences are users, and the others pause until a thread picks them.
class DecodeSource final : public Source {
 public:
  DecodeSource(const Kind& kind, const SourceOptions& options)
      : turn_steps_(kind.turn_steps()),
        client_(options.client),
        prompts_(client_, options.call),
        random_(options.seed) {}
  DecodeSource(const DecodeSource&) = delete;
  DecodeSource& operator=(const DecodeSource&) = delete;

  ~DecodeSource() override {
    threads_.clear();
    // One by one, since the server would refuse thousands at once.
    for (Sequence& sequence : sequences_) {
      if (!sequence.Close().ok()) break;
    }
  }

  absl::Status Open(const Kind& kind, const SourceOptions& options) {
    Noise noise(options.seed);
    ABSL_RETURN_IF_ERROR(prompts_.Save(kind, noise));
    const int32_t scripts = kind.has_prompts() ? kScriptsPerPrompt * kind.prompts() : kind.caches();
    ABSL_ASSIGN_OR_RETURN(const double to_fill, BytesToFill(kind, options));
    const int32_t wanted = std::max(kind.caches(), kind.users());
    double bytes = 0;
    for (int32_t i = 0; i < wanted || bytes < to_fill; ++i) {
      if (i < scripts) scripts_.emplace_back(kind, prompts_.For(i), noise, options.verifiable);
      const Script& script = scripts_[i % scripts];
      bytes +=
          static_cast<double>(script.context.k().data().size() + script.context.v().data().size());
      const double users = std::max<double>(wanted, (i + 1) * to_fill / bytes);
      if (i + 1 >= wanted && users > kMaxUsers) {
        return absl::InvalidArgumentError(absl::StrCat(
            "fill needs over ", kMaxUsers, " users on this server; lower it, or raise length"));
      }
      if (!options.on_opening(std::min(1.0, i / users))) return absl::CancelledError("interrupted");
      Sequence& sequence = sequences_.emplace_back(script, client_, options.call);
      if (i >= kind.caches()) paused_.push_back(&sequence);
      ABSL_RETURN_IF_ERROR(sequence.Step(/*verify=*/false).status);
    }
    free_ = kind.caches();
    for (int32_t i = 0; i < kind.caches(); ++i) {
      threads_.emplace_back(
          [this, i](const std::stop_token& stop) { Serve(&sequences_[i], stop); });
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

  absl::StatusOr<double> BytesToFill(const Kind& kind, const SourceOptions& options) {
    if (kind.fill() == 0) return 0.0;
    ABSL_ASSIGN_OR_RETURN(const v1::InfoReply info, client_.Info(options.call));
    double pool = 0;
    for (const v1::DeviceInfo& device : info.devices()) {
      pool += static_cast<double>(device.cache_bytes());
    }
    return kind.fill() * pool;
  }

  void Serve(Sequence* sequence, const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    for (int64_t steps = 1; arrived_.wait(lock, stop, [&] { return !waiting_.empty(); }); ++steps) {
      Waiting request = std::move(waiting_.front());
      waiting_.pop_front();
      lock.unlock();
      Outcome outcome = sequence->Step(request.verify);
      outcome.waited_for_cache = request.waits;
      // Now, so that the next step's latency excludes it. That step tries again if this fails.
      if (outcome.status.ok()) sequence->Prepare().IgnoreError();
      ++free_;
      request.done(outcome);
      lock.lock();
      if (!paused_.empty() && steps % turn_steps_ == 0) {
        std::uniform_int_distribution<size_t> any(0, paused_.size() - 1);
        std::swap(sequence, paused_[any(random_)]);
      }
    }
  }

  // 0 but in a chat.
  const int32_t turn_steps_;
  Client client_;
  Prompts prompts_;
  std::deque<Script> scripts_;
  std::deque<Sequence> sequences_;
  std::mutex mutex_;
  std::condition_variable_any arrived_;
  std::deque<Waiting> waiting_;
  std::vector<Sequence*> paused_;
  std::mt19937_64 random_;
  // Threads, less the requests that have not ended.
  std::atomic<int64_t> free_ = 0;
  std::vector<std::jthread> threads_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Source>> OpenDecodeSource(const Kind& kind,
                                                         const SourceOptions& options) {
  auto source = std::make_unique<DecodeSource>(kind, options);
  ABSL_RETURN_IF_ERROR(source->Open(kind, options));
  return source;
}

}  // namespace attnd::load
