// What every RPC passes through: its token, identity, request id, time-outs, metrics and log line.
#ifndef ATTND_SERVER_RPC_GATE_GATE_H_
#define ATTND_SERVER_RPC_GATE_GATE_H_

#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "grpcpp/server_context.h"
#include "server/engine/engine.h"
#include "server/rpc/gate/connection_table.h"
#include "server/rpc/gate/metrics.h"
#include "server/rpc/gate/open_call.h"
#include "server/rpc/gate/tokens.h"

namespace attnd::rpc {

// Thread-safe.
class Gate {
 public:
  struct Options {
    absl::Duration stall;
    // On the main port, and on that for health checks.
    int connections = 0;
    int health_connections = 0;
  };
  struct Census {
    int64_t calls = 0;
    // Those that have any.
    int64_t connections = 0;
  };

  Gate(engine::Engine& engine, Tokens tokens, const Options& options);
  Gate(const Gate&) = delete;
  Gate& operator=(const Gate&) = delete;
  ~Gate();

  // To be called now and then, with the time since the last call. Ends the calls whose peers have
  // stalled.
  void Sweep(absl::Duration elapsed);
  // Gives every open call's peer this error now, whatever its job is doing.
  void EndAll(const absl::Status& status);

  engine::Engine& engine() { return *engine_; }
  const Tokens& tokens() const { return tokens_; }
  Metrics& metrics() { return metrics_; }
  const std::shared_ptr<ConnectionTable>& connections() const { return connections_; }
  const std::shared_ptr<ConnectionTable>& health_connections() const { return health_connections_; }
  Census census() const;
  // For how long no call has been open.
  absl::Duration quiet_for() const;

 private:
  friend class Pass;

  bool ShouldLog(absl::StatusCode code);

  engine::Engine* engine_;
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

// One RPC's way through the Gate, from its metadata until gRPC is done with it. Used by one thread
// at a time.
class Pass final : public OpenCall {
 public:
  Pass(Gate& gate, MethodMetrics& method, grpc::CallbackServerContext& context);
  Pass(const Pass&) = delete;
  Pass& operator=(const Pass&) = delete;
  ~Pass() override;

  // If this is an error, the call must end with it and read nothing.
  const absl::Status& refusal() const { return refusal_; }
  const engine::Caller& caller() const { return caller_; }
  Connection& connection() const { return *connection_; }
  std::shared_ptr<engine::Share> share() const { return {connection_, &connection_->share()}; }
  engine::Engine& engine() const { return gate_->engine(); }
  grpc::CallbackServerContext& context() const { return *context_; }

  // On a stream of requests, each is timed from here and has its number added to the id.
  void BeginStep();
  // Counts what a job took of its device.
  void Observe(const engine::Job& job, const engine::Outcome& outcome);
  // Counts and logs the end of a request. Returns what to tell the caller.
  absl::Status Conclude(const absl::Status& status);

 private:
  absl::Status Enter();
  void Interrupt(const absl::Status& status) override;
  void Log(const absl::Status& status, std::string_view id) const;

  Gate* gate_;
  MethodMetrics* method_;
  grpc::CallbackServerContext* context_;
  const std::shared_ptr<Connection> connection_;
  std::string id_;
  absl::Status refusal_;
  engine::Caller caller_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  int64_t step_ = 0;
};

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_GATE_GATE_H_
