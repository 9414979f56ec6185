// Carries calls over gRPC, and knows no operation.
#ifndef ATTND_CLIENT_CPP_TRANSPORT_H_
#define ATTND_CLIENT_CPP_TRANSPORT_H_

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <unordered_map>
#include <utility>

#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"
#include "attnd/client.h"

namespace grpc {
class Channel;
}  // namespace grpc

namespace attnd::client_internal {

// The largest gRPC message, either way.
inline constexpr int kMaxMessageBytes = 64 << 20;

// Calls share ownership of their transport, so that a callback may destroy the Client.
class Transport : public std::enable_shared_from_this<Transport> {
 public:
  using Done = absl::AnyInvocable<void(absl::Status)>;

  explicit Transport(const std::string& address);

  // Each fills `reply` and then runs `done`. The messages that they refer to must live until then.
  CallHandle Unary(const std::string& method, const google::protobuf::Message& request,
                   google::protobuf::Message& reply, const CallOptions& options, Done done);
  CallHandle Chunked(v1::Call request, v1::Result& reply, const CallOptions& options, Done done);

  // Cancels every call, later ones too, and waits for each `done` but the calling thread's own.
  void Close();

 private:
  struct OpenCall {
    std::shared_ptr<CallContext> context;
    Done done;
    // The thread that is running `done`, if any.
    std::thread::id finisher;
  };

  // Registers a call, and returns its context and the function that ends it.
  std::pair<std::shared_ptr<CallContext>, std::function<void(absl::Status)>> Open(
      const CallOptions& options, Done done);
  void Finish(int64_t id, absl::Status status);

  const std::shared_ptr<grpc::Channel> channel_;
  std::mutex mutex_;
  std::condition_variable finished_;
  std::unordered_map<int64_t, OpenCall> calls_;
  int64_t next_id_ = 0;
  bool closed_ = false;
};

}  // namespace attnd::client_internal

#endif  // ATTND_CLIENT_CPP_TRANSPORT_H_
