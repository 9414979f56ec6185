// How a Client reaches its servers. What is left unset comes from the environment.
#ifndef ATTND_OPTIONS_H_
#define ATTND_OPTIONS_H_

#include <optional>
#include <string>

namespace attnd {

// The files are PEM, and are read when the client is made.
struct TlsOptions {
  // False is plaintext, whatever the environment says.
  bool enabled = true;
  // The authorities to trust. If empty: gRPC's default ones.
  std::string ca_file;
  // The client's own certificate and key, for mutual TLS.
  std::string cert_file;
  std::string key_file;
  // What every server's certificate must be valid for. If empty: the host that is called, which for
  // a list is the first.
  std::string server_name;
};

struct ClientOptions {
  // "HOST:PORT", or several with commas. Calls go to each of them, or to each address of the one
  // host, in turn. If empty: ATTND_ADDRESS, or else 127.0.0.1:50051.
  std::string address;
  // The most TCP connections to a server, clamped to 1..256. Overlapping calls are spread over
  // them.
  int connections = 8;
  // If unset: ATTND_CLIENT_TLS and ATTND_CLIENT_TLS_*, or else plaintext.
  std::optional<TlsOptions> tls;
  // A bearer token, empty for none, or a file that holds one. If neither is set: ATTND_CLIENT_TOKEN
  // or ATTND_CLIENT_TOKEN_FILE.
  std::optional<std::string> token;
  std::string token_file;
  // How often a call may be sent while it gets UNAVAILABLE or RESOURCE_EXHAUSTED. If unset:
  // ATTND_CLIENT_ATTEMPTS, or else 12, which span about 2 s.
  std::optional<int> attempts;
  // The --shared-memory-socket of a server on this host, through which calls that block then go.
  // Empty for none. If unset: ATTND_CLIENT_SHARED_MEMORY.
  std::optional<std::string> shared_memory;
};

}  // namespace attnd

#endif  // ATTND_OPTIONS_H_
