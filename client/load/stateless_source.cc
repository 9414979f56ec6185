#include <algorithm>
#include <atomic>
#include <deque>
#include <future>
#include <mutex>
#include <span>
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

template <typename Request, typename Reply>
struct Operation {
  Drawn<Request> (*draw)(const Kind&, Noise&);
  CallHandle (Client::*send)(Request, Callback<Reply>, const CallOptions&);
  CallHandle (Region::*share)(Request, std::span<std::byte>, Callback<Reply>,
                              const CallOptions&) const;
};

// Sends a few prepared requests in turn. Through shared memory, each region repeats one.
template <typename Request, typename Reply>
class StatelessSource final : public Source {
 public:
  StatelessSource(const Operation<Request, Reply>& operation, const Kind& kind,
                  const SourceOptions& options)
      : operation_(operation),
        timeout_(options.call.timeout),
        socket_(options.client.shared_memory.value_or("")),
        client_(options.client) {
    Noise noise(options.seed);
    // Apart, so that checking does not change what is sent.
    std::mt19937_64 row_picker(options.seed);
    for (int i = kind.has_length() ? kFixedLengthRequests : kVariedLengthRequests; i > 0; --i) {
      requests_.push_back(operation.draw(kind, noise));
      if (options.verifiable) expected_.emplace_back(requests_.back().request, row_picker);
    }
  }

  void Send(bool verify, Done done) override {
    if (!socket_.empty()) return SendShared(verify, std::move(done));
    const size_t index = sent_++ % requests_.size();
    auto record = std::make_unique<CallRecord>();
    const CallOptions options = {.timeout = timeout_, .record = record.get()};
    auto on_reply = [this, index, verify, record = std::move(record),
                     done = std::move(done)](absl::StatusOr<Reply> reply) mutable {
      Outcome outcome = Conclude(index, verify, std::move(reply));
      outcome.retries = record->retries;
      done(outcome);
    };
    (client_.*operation_.send)(requests_[index].request, std::move(on_reply), options);
  }

 private:
  // One request in a region of its own, with room for its reply.
  struct Placed {
    size_t index;
    Request request;
    Region region;
    std::span<std::byte> room;
  };

  // Takes the reply, so that the next request does not find its memory still in use.
  Outcome Conclude(size_t index, bool verify, absl::StatusOr<Reply> reply) const {
    Outcome outcome = {.status = reply.status(), .ended = Clock::now()};
    if (!reply.ok()) return outcome;
    outcome.tokens = requests_[index].tokens;
    outcome.bytes = requests_[index].bytes + std::ssize(reply->out().data());
    if constexpr (requires { reply->state(); }) outcome.bytes += reply->state().data().size();
    outcome.stats = std::move(*reply->mutable_stats());
    if (verify) outcome.verdict = expected_[index].Check(*reply);
    return outcome;
  }

  void SendShared(bool verify, Done done) {
    std::unique_lock lock(mutex_);
    if (!idle_.empty()) {
      const Placed placed = std::move(idle_.front());
      idle_.pop_front();
      lock.unlock();
      return Share(placed, verify, std::move(done));
    }
    // Opening a region takes milliseconds, for which the schedule must not wait.
    std::erase_if(openers_, [](const std::future<void>& opener) {
      return opener.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
    });
    openers_.push_back(
        std::async(std::launch::async, [this, verify, done = std::move(done)]() mutable {
          const absl::StatusOr<Placed> placed = Place(sent_++ % requests_.size());
          if (!placed.ok()) return done({.status = placed.status(), .ended = Clock::now()});
          Share(*placed, verify, std::move(done));
        }));
  }

  absl::StatusOr<Placed> Place(size_t index) {
    Request request = requests_[index].request;
    ABSL_ASSIGN_OR_RETURN(
        const Region region,
        client_.OpenRegion(socket_, Region::BytesFor(request), {.timeout = timeout_}));
    ABSL_ASSIGN_OR_RETURN(const std::span<std::byte> room, region.Place(request, region.bytes()));
    return Placed{index, std::move(request), region, room};
  }

  void Share(const Placed& placed, bool verify, Done done) {
    // Or the previous reply would pass for one that was never written.
    if (verify) std::ranges::fill(placed.room, std::byte{0xff});
    auto on_reply = [this, placed, verify,
                     done = std::move(done)](absl::StatusOr<Reply> reply) mutable {
      const Outcome outcome = Conclude(placed.index, verify, std::move(reply));
      if (outcome.status.ok() || absl::IsResourceExhausted(outcome.status)) {
        const std::scoped_lock lock(mutex_);
        idle_.push_back(placed);
      }
      done(outcome);
    };
    (placed.region.*operation_.share)(placed.request, placed.room, std::move(on_reply),
                                      {.timeout = timeout_});
  }

  const Operation<Request, Reply> operation_;
  const absl::Duration timeout_;
  const std::string socket_;
  std::vector<Drawn<Request>> requests_;
  std::vector<Expected> expected_;
  std::atomic<size_t> sent_ = 0;
  std::mutex mutex_;
  std::deque<Placed> idle_;
  Client client_;
  std::vector<std::future<void>> openers_;
};

template <typename Request, typename Reply>
std::unique_ptr<Source> MakeSource(const Operation<Request, Reply>& operation, const Kind& kind,
                                   const SourceOptions& options) {
  return std::make_unique<StatelessSource<Request, Reply>>(operation, kind, options);
}

std::unique_ptr<Source> MakeSource(const Kind& kind, const SourceOptions& options) {
  if (kind.operation() == "softmax") {
    return MakeSource<v1::SoftmaxRequest, v1::SoftmaxReply>(
        {DrawSoftmax, &Client::SoftmaxAsync, &Region::SoftmaxAsync}, kind, options);
  }
  if (kind.operation() == "gated_delta") {
    return MakeSource<v1::GatedDeltaRequest, v1::GatedDeltaReply>(
        {DrawGatedDelta, &Client::GatedDeltaAsync, &Region::GatedDeltaAsync}, kind, options);
  }
  return MakeSource<v1::AttentionRequest, v1::AttentionReply>(
      {DrawAttention, &Client::AttentionAsync, &Region::AttentionAsync}, kind, options);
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
