#ifndef ATTND_CLIENT_CPP_BLOCKING_CALL_H_
#define ATTND_CLIENT_CPP_BLOCKING_CALL_H_

#include <functional>
#include <string>
#include <utility>

#include "absl/synchronization/notification.h"
#include "attnd/call.h"
#include "client/cpp/transport.h"

namespace attnd::client_internal {

// Gives `start` a callback, and waits for what that receives.
template <typename Reply, typename Starter>
absl::StatusOr<Reply> Await(Starter start) {
  absl::StatusOr<Reply> answer;
  absl::Notification answered;
  start(Callback<Reply>([&](absl::StatusOr<Reply> reply) {
    answer = std::move(reply);
    answered.Notify();
  }));
  answered.WaitForNotification();
  return answer;
}

// A call that is one unary RPC. `review` may replace each attempt's status before it is acted on.
template <typename Reply, typename Review = std::identity>
absl::StatusOr<Reply> CallUnary(Transport& transport, const std::string& address,
                                const char* method, const google::protobuf::Message& request,
                                const CallOptions& options, Review review = {}) {
  Reply reply;
  return Await<Reply>([&](Callback<Reply> done) {
    transport.CallWithRetries(
        options,
        [&](CallContext& context, Finish finish) {
          transport.To(address).Unary(method, request, reply, context,
                                      [&review, finish = std::move(finish)](
                                          const absl::Status& status) { finish(review(status)); });
        },
        [&, done = std::move(done)](const absl::Status& status) mutable {
          if (!status.ok()) return done(status);
          done(std::move(reply));
        });
  });
}

}  // namespace attnd::client_internal

#endif  // ATTND_CLIENT_CPP_BLOCKING_CALL_H_
