#ifndef ATTND_SERVER_RPC_SERVER_H_
#define ATTND_SERVER_RPC_SERVER_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/device/device.h"
#include "server/engine/limits.h"

namespace attnd {

// Paths of PEM files, all empty for plaintext.
struct TlsFiles {
  std::string cert;
  std::string key;
  // If set, callers need a certificate that one of these has signed.
  std::string client_ca;
};

struct ConnectionLimits {
  int connections = 4096;  // --max-connections
  int streams = 1024;      // --max-streams
  // How long a peer may leave an upload unfinished, a reply unread or a ping unanswered.
  double stall_seconds = 60;  // --stall-seconds
  // An older connection takes no new call, and its open ones go on. 0 is never.
  double age_seconds = 300;  // --max-connection-age-seconds
};

struct ServerOptions {
  // HOST:PORT or unix:PATH. Port 0 takes any free one.
  std::string listen = "127.0.0.1:50051";
  // HOST:PORT at which callers reach this very server, for the calls on its caches. Empty if they
  // need no other address than the one they have.
  std::string advertise;
  Limits limits;
  BatchLimits batch;
  // How long Shutdown, once no work is left, waits for callers to finish uploads and read replies.
  absl::Duration shutdown_grace = absl::Seconds(10);
  // Before that, how long it goes on serving open caches.
  double drain_seconds = 0;
  // Once the work has drained, the port stays open until no call has come for this long.
  absl::Duration shutdown_lull = absl::Milliseconds(100);
  ConnectionLimits connections;

  TlsFiles tls;
  // Empty if callers need no token.
  std::string token_file;
  // Plaintext ports, as `listen`. Empty for none.
  std::string health_listen;
  std::string metrics_listen;

  // The path of the Unix socket that hands out shared memory, or empty for none; and the most that
  // all regions together may have.
  std::string shared_memory_socket;
  int64_t shared_memory_bytes = int64_t{4} << 30;

  // Whether Start first checks each device's kernels against the reference.
  bool self_test = false;
  // Called once, on a thread of the server's, after a device has hung or become unusable and the
  // open calls have failed. It should end the process: a hung device keeps Shutdown waiting.
  std::function<void(const absl::Status&)> on_fault;
};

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
  // An error once a device has hung or become unusable.
  virtual absl::Status fault() const = 0;

  // Turns health to NOT_SERVING and refuses new requests with UNAVAILABLE, but for those on open
  // caches until all are closed or `drain_seconds` have passed. Returns when every accepted request
  // has been answered. A second call waits for the first.
  virtual void Shutdown() = 0;
};

}  // namespace attnd

#endif  // ATTND_SERVER_RPC_SERVER_H_
