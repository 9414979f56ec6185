#ifndef ATTND_SERVER_RPC_SERVER_H_
#define ATTND_SERVER_RPC_SERVER_H_

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/device/device.h"
#include "server/rpc/options.h"
#include "server/store/pool_usage.h"

namespace attnd {

// The Attnd, SharedMemory and KServe services, with gRPC's health and reflection services, on one
// port. Thread-safe.
class Server {
 public:
  // Returns once the server is ready. Fails if an address cannot be listened on, a file is
  // unusable, or the self-test does.
  static absl::StatusOr<std::unique_ptr<Server>> Start(
      const ServerOptions& options, std::vector<std::unique_ptr<Device>> devices);

  // Calls Shutdown.
  virtual ~Server() = default;

  // HOST:PORT, with the real port. The last two are empty if they were not asked for.
  virtual std::string address() const = 0;
  virtual int port() const = 0;
  virtual std::string health_address() const = 0;
  virtual std::string metrics_address() const = 0;

  virtual Load load() const = 0;
  virtual std::vector<store::PoolUsage> pools() = 0;
  // An error once a device has hung or become unusable.
  virtual absl::Status fault() const = 0;

  // Turns health to NOT_SERVING and refuses new requests with UNAVAILABLE, but for those on open
  // caches until all are closed or `drain_seconds` have passed, and then until each has been handed
  // over. Returns when every accepted request has been answered. A second call waits for the first.
  virtual void Shutdown() = 0;
};

}  // namespace attnd

#endif  // ATTND_SERVER_RPC_SERVER_H_
