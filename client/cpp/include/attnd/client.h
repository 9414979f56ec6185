// The C++ client of attnd. Requests and replies are the messages of proto/attnd/v1, which describe
// every option.
#ifndef ATTND_CLIENT_H_
#define ATTND_CLIENT_H_

#include <memory>
#include <string>
#include <utility>

#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "attnd/tensor.h"
#include "attnd/v1/attnd.pb.h"

namespace attnd {

namespace client_internal {
struct CallContext;
class Transport;
}  // namespace client_internal

struct ClientOptions {
  // "HOST:PORT". If empty: the environment's ATTND_ADDRESS, or else 127.0.0.1:50051.
  std::string address;
};

struct CallOptions {
  // For the whole call, transfers included. When it is up, the call ends with DEADLINE_EXCEEDED.
  absl::Duration timeout = absl::InfiniteDuration();
};

// Names an asynchronous call. Dropping the handle leaves the call running.
class CallHandle {
 public:
  CallHandle() = default;

  // Ends the call with CANCELLED unless it is ending already. Safe at any time, on any thread.
  void Cancel() const;

 private:
  friend class client_internal::Transport;
  explicit CallHandle(std::weak_ptr<client_internal::CallContext> context)
      : context_(std::move(context)) {}

  std::weak_ptr<client_internal::CallContext> context_;
};

// A connection to one server, made at the first call. Thread-safe.
class Client {
 public:
  // Runs exactly once, on one of gRPC's threads, so it should not block for long.
  template <typename Reply>
  using Callback = absl::AnyInvocable<void(absl::StatusOr<Reply>)>;

  explicit Client(const ClientOptions& options = {});
  Client(const Client&) = delete;
  Client& operator=(const Client&) = delete;
  // Cancels the calls in flight and waits for their callbacks. May be run by a callback.
  ~Client();

  // Requests and replies may be of any size that the server allows. Copying a request shares its
  // tensors' bytes.
  absl::StatusOr<v1::AttentionReply> Attention(v1::AttentionRequest request,
                                               const CallOptions& options = {});
  CallHandle AttentionAsync(v1::AttentionRequest request, Callback<v1::AttentionReply> done,
                            const CallOptions& options = {});

  absl::StatusOr<v1::SoftmaxReply> Softmax(v1::SoftmaxRequest request,
                                           const CallOptions& options = {});
  CallHandle SoftmaxAsync(v1::SoftmaxRequest request, Callback<v1::SoftmaxReply> done,
                          const CallOptions& options = {});

  absl::StatusOr<v1::GatedDeltaReply> GatedDelta(v1::GatedDeltaRequest request,
                                                 const CallOptions& options = {});
  CallHandle GatedDeltaAsync(v1::GatedDeltaRequest request, Callback<v1::GatedDeltaReply> done,
                             const CallOptions& options = {});

  // The server's version, devices and limits.
  absl::StatusOr<v1::InfoReply> Info(const CallOptions& options = {});

 private:
  std::shared_ptr<client_internal::Transport> transport_;
};

}  // namespace attnd

#endif  // ATTND_CLIENT_H_
