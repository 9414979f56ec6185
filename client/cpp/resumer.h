#ifndef ATTND_CLIENT_CPP_RESUMER_H_
#define ATTND_CLIENT_CPP_RESUMER_H_

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "client/cpp/blocking_call.h"
#include "client/cpp/cache_state.h"

namespace attnd::client_internal {

// Follows the caches of one call when their server hands them over. context.proto has the rules.
// It does one thing at a time, and refers to its arguments.
class Resumer {
 public:
  // If the caches have `moved`, the call is sent again at once, which is no retry. Otherwise the
  // attempt has ended with `status`.
  using Next = std::function<void(bool moved, absl::Status status)>;

  Resumer(Transport& transport, const std::vector<std::shared_ptr<CacheState>>& caches)
      : transport_(&transport), caches_(&caches) {}

  // Where the next attempt goes.
  const CachePlace& BeginAttempt();
  // Asks where the caches are, if the attempt's `status` calls for that. It was `answered` if that
  // is the server's own. `next` must keep this alive.
  void Review(absl::Status status, bool answered, CallContext& context, Next next);
  // What a call reports whose last attempt has ended with `status`.
  absl::Status Explain(absl::Status status) const;

 private:
  void Ask(std::string address);
  void OnReply(const absl::Status& status);
  void AskAgainLater();
  void End(bool moved, absl::Status status);

  Transport* transport_;
  const std::vector<std::shared_ptr<CacheState>>* caches_;
  CachePlace tried_;
  int moves_ = 0;
  // Why the caches seem to have ended with their server, or else OK.
  absl::Status loss_;
  // Until then, a server that cannot be reached is taken to be starting.
  absl::Time starting_until_ = absl::InfinitePast();

  // Of the review that is under way.
  absl::Status failure_;
  bool answered_ = false;
  CallContext* context_ = nullptr;
  Next next_;
  size_t found_ = 0;
  std::string asked_;
  v1::ResumeCacheRequest request_;
  v1::ResumeCacheReply reply_;
};

// As CallUnary, at the server that has the cache.
template <typename Reply, typename Review = std::identity>
absl::StatusOr<Reply> CallOnCache(const std::shared_ptr<CacheState>& cache, const char* method,
                                  const google::protobuf::Message& request,
                                  const CallOptions& options, Review review = {}) {
  Transport& transport = *cache->transport;
  const std::vector caches = {cache};
  Resumer resumer(transport, caches);
  Reply reply;
  const Transport::Attempt attempt = [&](CallContext& context, const Finish& finish) {
    const auto next = [&, finish](bool moved, absl::Status status) {
      moved ? attempt(context, finish) : finish(review(std::move(status)));
    };
    transport.To(resumer.BeginAttempt().address)
        .Unary(method, request, reply, context, [&, next](absl::Status status) {
          resumer.Review(std::move(status), context.outcome_is_servers(), context, next);
        });
  };
  return Await<Reply>([&](Callback<Reply> done) {
    transport.CallWithRetries(options, attempt,
                              [&, done = std::move(done)](const absl::Status& status) mutable {
                                if (!status.ok()) return done(resumer.Explain(status));
                                done(std::move(reply));
                              });
  });
}

}  // namespace attnd::client_internal

#endif  // ATTND_CLIENT_CPP_RESUMER_H_
