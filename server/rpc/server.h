#ifndef ATTND_SERVER_RPC_SERVER_H_
#define ATTND_SERVER_RPC_SERVER_H_

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/device/device.h"
#include "server/engine/limits.h"

namespace attnd {

struct ServerOptions {
  // HOST:PORT. Port 0 takes any free one.
  std::string listen = "127.0.0.1:50051";
  // HOST:PORT at which callers reach this very server, for the calls on its caches. Empty if they
  // need no other address than the one they have.
  std::string advertise;
  Limits limits;
  BatchLimits batch;
  // How long Shutdown, once no work is left, waits for callers to finish uploads and read replies.
  absl::Duration shutdown_grace = absl::Seconds(10);
};

// The Attnd service, with gRPC's health and reflection services, on one port. Thread-safe.
class Server {
 public:
  // Returns once the server is ready. Fails if the address is in use or cannot be listened on.
  static absl::StatusOr<std::unique_ptr<Server>> Start(
      const ServerOptions& options, std::vector<std::unique_ptr<Device>> devices);

  // Calls Shutdown.
  virtual ~Server() = default;

  // HOST:PORT, with the real port.
  virtual std::string address() const = 0;
  virtual int port() const = 0;

  virtual Load load() const = 0;

  // Turns health to NOT_SERVING, refuses new requests with UNAVAILABLE, and returns when every
  // accepted request has been answered. A second call waits for the first.
  virtual void Shutdown() = 0;
};

}  // namespace attnd

#endif  // ATTND_SERVER_RPC_SERVER_H_
