#ifndef ATTND_SERVER_RPC_LISTENER_H_
#define ATTND_SERVER_RPC_LISTENER_H_

#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/server.h"
#include "server/rpc/guard/guarded_service.h"
#include "server/rpc/options.h"

namespace attnd::rpc {

// One port of gRPC, with its health and reflection services.
class Listener {
 public:
  struct Options {
    std::string address;
    // The one that gave the address, for errors.
    std::string_view flag;
    std::shared_ptr<grpc::ServerCredentials> credentials;
    std::shared_ptr<ConnectionTable> connections;
    ConnectionLimits limits;
    // As ObserveSockets takes it.
    engine::PinnedPool pool;
    // Health answers for all of them, and as a whole.
    std::span<const std::unique_ptr<GuardedService>> services;
    bool health_only = false;
  };

  static absl::StatusOr<Listener> Start(const Options& options);

  // With the real port, or else unix:PATH.
  std::string address() const;
  int port() const { return port_; }

  // Health answers NOT_SERVING from now on.
  void StopServing() { server_->GetHealthCheckService()->Shutdown(); }
  // Cancels the calls that are still open at `deadline`.
  void Close(absl::Time deadline) { server_->Shutdown(absl::ToChronoTime(deadline)); }

 private:
  std::string host_;
  int port_ = 0;
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_LISTENER_H_
