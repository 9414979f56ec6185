#ifndef ATTND_CLIENT_CPP_CONNECTION_H_
#define ATTND_CLIENT_CPP_CONNECTION_H_

#include <array>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "attnd/v1/attnd.pb.h"
#include "client/cpp/call_context.h"
#include "client/cpp/chunked_call.h"
#include "client/cpp/settings.h"
#include "client/cpp/step_stream.h"

namespace attnd::client_internal {

// Carries RPCs to one address, over several channels since one TCP connection carries only about
// 1.4 GB/s. Each is made when first chosen, so calls that never overlap need only one. Thread-safe.
class Connection {
 public:
  // `settings` must outlive it.
  Connection(Destination destination, const Settings& settings)
      : destination_(std::move(destination)), settings_(settings), pool_(settings.connections) {}

  // Each fills `reply` and then runs `finish` on one of gRPC's threads. What they refer to must
  // live until then.
  void Unary(const std::string& method, const google::protobuf::Message& request,
             google::protobuf::Message& reply, CallContext& context, Finish finish);
  // If the call turns out not to go on that many streams, `again` runs in place of `finish`.
  void Chunked(v1::Call request, size_t streams, v1::Result& reply, CallContext& context,
               Finish finish, std::function<void()> again);
  // How many it should have, or 0 if it is better sent in one message.
  size_t StreamsFor(const v1::Call& call);

  std::unique_ptr<StepStream> OpenStream(Waiter waiter);
  // Null if there is none. The server may have ended it since it was kept.
  std::unique_ptr<StepStream> TakeIdleStream(Waiter waiter);
  void KeepIdleStream(Waiter waiter, std::unique_ptr<StepStream> stream);
  // Ends the idle streams, and keeps no more.
  void Close();

 private:
  // For each Waiter.
  using Streams = std::array<std::vector<std::unique_ptr<StepStream>>, 2>;

  struct PooledChannel {
    std::shared_ptr<grpc::Channel> channel;
    size_t bytes_in_flight = 0;
  };

  // The channel with the fewest bytes in flight, which keeps a small call from waiting behind a
  // large one. `finish` is wrapped to subtract the RPC's bytes again.
  std::shared_ptr<grpc::Channel> PickChannel(size_t bytes, const CallContext& context,
                                             Finish& finish);
  // Needs mutex_.
  std::shared_ptr<grpc::Channel> Connect(PooledChannel& entry) const;
  grpc::ClientContext& NewRpc(CallContext& context) const;
  // Gives an RPC the token and a new request id, and returns that id.
  std::string AddMetadata(grpc::ClientContext& rpc) const;

  const Destination destination_;
  const Settings& settings_;
  std::mutex mutex_;
  std::vector<PooledChannel> pool_;
  // Leads only to replicas whose health is SERVING.
  PooledChannel healthy_;
  size_t streams_opened_ = 0;
  Streams idle_;
  // Until these times: the server has no Split; a call's streams reach different servers; and the
  // server is so full that an upload should wait for its go-ahead.
  absl::Time old_until_;
  absl::Time balanced_until_;
  absl::Time crowded_until_;
  bool closed_ = false;
};

}  // namespace attnd::client_internal

#endif  // ATTND_CLIENT_CPP_CONNECTION_H_
