#include <atomic>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/synchronization/notification.h"
#include "client/load/requests.h"
#include "client/load/source.h"

namespace attnd::load {
namespace {

// Different requests of a kind. With several in flight at once, --verify sees a reply that went to
// the wrong caller. A distribution of lengths needs more of them.
constexpr int kFixedLengthRequests = 16;
constexpr int kVariedLengthRequests = 128;

// Sends a few prepared requests in turn.
template <typename Request, typename Reply>
class StatelessSource final : public Source {
 public:
  using Draw = Drawn<Request> (*)(const Kind&, Noise&);
  using Method = CallHandle (Client::*)(Request, Callback<Reply>, const CallOptions&);

  StatelessSource(Draw draw, Method method, const Kind& kind, const SourceOptions& options)
      : method_(method), call_options_(options.call), client_(options.client) {
    Noise noise(options.seed);
    // Apart, so that checking does not change what is sent.
    std::mt19937_64 row_picker(options.seed);
    for (int i = kind.has_length() ? kFixedLengthRequests : kVariedLengthRequests; i > 0; --i) {
      requests_.push_back(draw(kind, noise));
      if (options.verifiable) expected_.emplace_back(requests_.back().request, row_picker);
    }
  }

  void Send(bool verify, Done done) override {
    const size_t index = sent_++ % requests_.size();
    auto on_reply = [this, index, verify,
                     done = std::move(done)](absl::StatusOr<Reply> reply) mutable {
      Outcome outcome = {.status = reply.status(), .ended = Clock::now()};
      if (reply.ok()) {
        outcome.tokens = requests_[index].tokens;
        outcome.bytes = requests_[index].bytes + std::ssize(reply->out().data());
        if constexpr (requires { reply->state(); }) outcome.bytes += reply->state().data().size();
        outcome.stats = std::move(*reply->mutable_stats());
        if (verify) outcome.verdict = expected_[index].Check(*reply);
        // The next request should not find this reply's memory still taken.
        reply->Clear();
      }
      done(outcome);
    };
    (client_.*method_)(requests_[index].request, std::move(on_reply), call_options_);
  }

 private:
  const Method method_;
  const CallOptions call_options_;
  std::vector<Drawn<Request>> requests_;
  std::vector<Expected> expected_;
  std::atomic<size_t> sent_ = 0;
  Client client_;
};

std::unique_ptr<Source> MakeSource(const Kind& kind, const SourceOptions& options) {
  if (kind.operation() == "softmax") {
    return std::make_unique<StatelessSource<v1::SoftmaxRequest, v1::SoftmaxReply>>(
        DrawSoftmax, &Client::SoftmaxAsync, kind, options);
  }
  if (kind.operation() == "gated_delta") {
    using Delta = StatelessSource<v1::GatedDeltaRequest, v1::GatedDeltaReply>;
    return std::make_unique<Delta>(DrawGatedDelta, Delta::Method{&Client::GatedDeltaAsync}, kind,
                                   options);
  }
  using Attention = StatelessSource<v1::AttentionRequest, v1::AttentionReply>;
  return std::make_unique<Attention>(DrawAttention, Attention::Method{&Client::AttentionAsync},
                                     kind, options);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Source>> OpenStatelessSource(const Kind& kind,
                                                            const SourceOptions& options) {
  absl::Status status;
  absl::Notification answered;
  std::unique_ptr<Source> source = MakeSource(kind, options);
  source->Send(/*verify=*/false, [&](const Outcome& outcome) {
    status = outcome.status;
    answered.Notify();
  });
  answered.WaitForNotification();
  // A server that is only busy is what a second generator is there to measure.
  if (!absl::IsResourceExhausted(status)) {
    ABSL_RETURN_IF_ERROR(status);
  }
  return source;
}

}  // namespace attnd::load
