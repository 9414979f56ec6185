#ifndef ATTND_SERVER_RPC_TLS_H_
#define ATTND_SERVER_RPC_TLS_H_

#include <memory>

#include "absl/status/statusor.h"
#include "grpcpp/security/server_credentials.h"
#include "server/rpc/options.h"

namespace attnd::rpc {

// Plaintext if no file is named. Otherwise the files must be good now, and new connections get
// what they hold within a second or so of a change.
absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> CredentialsFor(const TlsFiles& files);

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_TLS_H_
