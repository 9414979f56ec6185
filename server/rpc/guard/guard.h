// What every RPC passes through: its token, identity, request id, time-outs, metrics and log line.
#ifndef ATTND_SERVER_RPC_GUARD_GUARD_H_
#define ATTND_SERVER_RPC_GUARD_GUARD_H_

#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "grpcpp/server_context.h"
#include "server/base/caller.h"
#include "server/ops/backend.h"
#include "server/rpc/guard/connection_table.h"
#include "server/rpc/guard/metrics.h"
#include "server/rpc/guard/open_call.h"
#include "server/rpc/guard/tokens.h"

namespace attnd::rpc {

// Thread-safe.
class Guard {
 public:
  struct Options {
    absl::Duration stall;
    // On the main port, and on that for health checks.
    int connections = 0;
    int health_connections = 0;
  };
  struct Census {
    int64_t calls = 0;
    // Those with an open call.
    int64_t connections = 0;
  };

  Guard(ops::Backend& backend, Tokens tokens, const Options& options);
  Guard(const Guard&) = delete;
  Guard& operator=(const Guard&) = delete;
  ~Guard();

  // To be called periodically, with the time since the last call. Ends the calls whose peers have
  // stalled.
  void Sweep(absl::Duration elapsed);
  // Gives every open call's peer this error now, whatever its job is doing.
  void EndAll(const absl::Status& status);
  // The same for the streams that wait for their next call.
  void EndIdleStreams(const absl::Status& status);

  ops::Backend& backend() { return *backend_; }
  engine::Engine& engine() { return backend_->engine; }
  const Tokens& tokens() const { return tokens_; }
  Metrics& metrics() { return metrics_; }
  const std::shared_ptr<ConnectionTable>& connections() const { return connections_; }
  const std::shared_ptr<ConnectionTable>& health_connections() const { return health_connections_; }
  Census census() const;
  // For how long no call has been open.
  absl::Duration quiet_for() const;

 private:
  friend class CallContext;

  std::string NewRequestId();
  bool ShouldLog(absl::StatusCode code);

  ops::Backend* backend_;
  const Tokens tokens_;
  Metrics metrics_;
  std::shared_ptr<ConnectionTable> connections_;
  std::shared_ptr<ConnectionTable> health_connections_;
  std::atomic<uint64_t> next_id_;
  // The last second in which each status was logged.
  std::array<std::atomic<int64_t>, kStatusCodes> logged_{};
  std::atomic<int64_t> open_calls_ = 0;
  std::atomic<std::chrono::steady_clock::time_point> last_call_ended_;
};

// One RPC's state in the Guard, from its metadata until gRPC is done with it, or that of a call in
// a mailbox. Used by one thread at a time.
class CallContext final : public OpenCall {
 public:
  CallContext(Guard& guard, MethodMetrics& method, grpc::CallbackServerContext& context);
  // For a mailbox, whose caller showed its token when it connected. It has no grpc_context.
  CallContext(Guard& guard, MethodMetrics& method, std::shared_ptr<Connection> connection,
              uint64_t token);
  CallContext(const CallContext&) = delete;
  CallContext& operator=(const CallContext&) = delete;
  ~CallContext() override;

  // If this is an error, the call must end with it and read nothing.
  const absl::Status& refusal() const { return refusal_; }
  const Caller& caller() const { return caller_; }
  Connection& connection() const { return *connection_; }
  std::shared_ptr<engine::ConnectionQuota> quota() const {
    return {connection_, &connection_->quota()};
  }
  ops::Backend& backend() const { return guard_->backend(); }
  grpc::CallbackServerContext& grpc_context() const { return *context_; }

  // On a stream of requests, each is timed from here and has its number added to the id.
  void BeginStep();
  // For a further stream of a request, which its first stream counts and logs.
  void CountWithAnother() { counted_ = false; }
  // Counts what a job took of its device.
  void Observe(const engine::Job& job, const Outcome& outcome);
  // Counts and logs the end of a request. Returns what to tell the caller.
  absl::Status Conclude(const absl::Status& status);

 private:
  absl::Status Authenticate();
  void Enter(uint64_t token);
  void Interrupt(const absl::Status& status) override;
  void Log(const absl::Status& status, std::string_view id) const;

  Guard* guard_;
  MethodMetrics* method_;
  grpc::CallbackServerContext* context_ = nullptr;
  const std::shared_ptr<Connection> connection_;
  std::string id_;
  absl::Status refusal_;
  Caller caller_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  int64_t step_ = 0;
  bool counted_ = true;
};

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_GUARD_GUARD_H_
