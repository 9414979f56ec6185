#ifndef ATTND_SERVER_RPC_OPTIONS_H_
#define ATTND_SERVER_RPC_OPTIONS_H_

#include <cstdint>
#include <functional>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "server/base/limits.h"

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
  // After that, the longest that it spends on handing those that are left to `data`. 0 ends them.
  double hand_over_seconds = 60;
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

  // Where saved contexts lie: a folder, s3://BUCKET/PREFIX, or "none".
  std::string data = "none";
  // For how long a request to a bucket is tried again.
  double s3_timeout_seconds = 10;
  // For how long a server may be out of touch with a bucket before the others take it for gone.
  double s3_lease_seconds = 300;
  // Whether anyone may use them on a server that listens beyond loopback with no tokens.
  bool public_contexts = false;
  // Of each owner.
  int64_t contexts_per_caller = int64_t{1} << 17;
  int64_t saved_bytes_per_caller = int64_t{1} << 40;

  // Whether Start first checks each device's kernels against the reference.
  bool self_test = false;
  // Called once, on a thread of the server's, after a device has hung or become unusable and the
  // open calls have failed. It should end the process: a hung device keeps Shutdown waiting.
  std::function<void(const absl::Status&)> on_fault;
};

}  // namespace attnd

#endif  // ATTND_SERVER_RPC_OPTIONS_H_
