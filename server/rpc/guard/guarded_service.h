#ifndef ATTND_SERVER_RPC_GUARD_GUARDED_SERVICE_H_
#define ATTND_SERVER_RPC_GUARD_GUARDED_SERVICE_H_

#include <deque>
#include <functional>
#include <string>
#include <string_view>
#include <utility>

#include "grpcpp/impl/service_type.h"
#include "server/rpc/guard/guarded_call.h"
#include "server/rpc/guard/unary_call.h"

namespace attnd::rpc {

// A gRPC service whose every RPC passes the Guard. Methods are added before it is registered.
//
// It stands in for a generated service, and tells gRPC that all methods are streams, which on the
// wire they are. gRPC would hold a unary request whole before delivering it, and so before its
// token could be checked, or its upload counted or timed out.
class GuardedService : public grpc::Service {
 public:
  // `name` is the full one, such as "attnd.v1.Attnd".
  GuardedService(Guard& guard, std::string name) : guard_(&guard), name_(std::move(name)) {}

  const std::string& name() const { return name_; }

  // `make` returns a new call that has not been started.
  void AddStream(std::string_view method, std::function<GuardedCall*(const Arrival&)> make);

  // `wait` is kRequest if a request can hold tensors.
  template <typename Request, typename Reply>
  void AddUnary(std::string_view method, TypedUnaryCall<Request, Reply>::Handler handler,
                Wait wait = Wait::kSmallRequest) {
    AddStream(method, [handler = std::move(handler), wait](const Arrival& arrival) {
      return new TypedUnaryCall<Request, Reply>(arrival, handler, wait);
    });
  }

 private:
  Guard* guard_;
  std::string name_;
  // gRPC keeps pointers to these.
  std::deque<std::string> paths_;
};

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_GUARD_GUARDED_SERVICE_H_
