#include "server/rpc/server.h"

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <optional>
#include <stop_token>
#include <thread>
#include <utility>

#include "absl/log/absl_log.h"
#include "absl/status/status_macros.h"
#include "absl/time/clock.h"
#include "net/poller.h"
#include "server/contexts/s3/settings.h"
#include "server/device/machine.h"
#include "server/ops/backend.h"
#include "server/ops/self_test.h"
#include "server/rpc/file_limit.h"
#include "server/rpc/kserve/service.h"
#include "server/rpc/listener.h"
#include "server/rpc/metrics_endpoint.h"
#include "server/rpc/native/service.h"
#include "server/rpc/net/address.h"
#include "server/rpc/open_store.h"
#include "server/rpc/shared/region_socket.h"
#include "server/rpc/shared/service.h"
#include "server/rpc/tls.h"

namespace attnd {
namespace {

// Once every request is answered, calls that never end, such as a health watch, get this long.
constexpr absl::Duration kClosingTime = absl::Seconds(1);
// How often time-outs and devices are looked at.
constexpr absl::Duration kTick = absl::Milliseconds(50);
// After a fault, for errors to reach their callers.
constexpr absl::Duration kErrorDeliveryTime = absl::Milliseconds(500);

// False if it was stopped.
bool Sleep(const std::stop_token& stop, absl::Duration time) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any().wait_for(lock, stop, absl::ToChronoNanoseconds(time),
                                         [] { return false; });
  return !stop.stop_requested();
}

void WarnIfExposed(const ServerOptions& options, std::string_view host) {
  if (rpc::IsLoopback(host)) return;
  if (options.token_file.empty() && options.tls.client_ca.empty()) {
    ABSL_LOG(WARNING) << "listening beyond loopback with no authentication: anyone who reaches "
                         "the port can use the server; see --token-file and --tls-client-ca";
  } else if (options.tls.cert.empty()) {
    ABSL_LOG(WARNING) << "tokens and tensors cross the network in the clear; see --tls-cert";
  }
}

// A context would else be there for anyone who can reach the port, to read or delete.
absl::Status ContextsRefusal(const ServerOptions& options, std::string_view host) {
  if (rpc::IsLoopback(host) || !options.token_file.empty() || options.public_contexts) {
    return absl::OkStatus();
  }
  return absl::PermissionDeniedError(
      "this server listens beyond loopback with no tokens, so it refuses saved contexts; start it "
      "with --token-file, or with --public-contexts if anyone may use them");
}

Limits LimitsFor(const ServerOptions& options, const rpc::Tokens& tokens) {
  Limits limits = options.limits;
  limits.owners = tokens.owners();
  return limits;
}

class GrpcServer final : public Server {
 public:
  GrpcServer(const ServerOptions& options, std::vector<std::unique_ptr<Device>> devices,
             rpc::Tokens tokens, const rpc::SocketLimits& sockets,
             std::shared_ptr<contexts::ObjectStore> data, const absl::Status& contexts_refusal)
      : options_(options),
        saves_(contexts_refusal.ok() && options.data != "none"),
        region_sockets_(sockets.regions),
        backend_(LimitsFor(options, tokens), options.batch, std::move(devices), absl::Now),
        guard_(backend_, std::move(tokens),
               {.stall = absl::Seconds(options.connections.stall_seconds),
                .connections = sockets.connections,
                .health_connections = sockets.health}),
        regions_(backend_.engine.devices(),
                 options.shared_memory_socket.empty() ? 0 : options.shared_memory_bytes),
        contexts_(std::move(data), backend_.caches,
                  {options.contexts_per_caller, options.saved_bytes_per_caller}, options.advertise),
        context_calls_(contexts_, guard_.tokens(), contexts_refusal, options.advertise,
                       hands_over()) {
    if (saves_) contexts_.StartTending();
    services_.push_back(rpc::MakeAttndService(guard_, options.advertise, context_calls_,
                                              saves_ ? contexts_.quota() : contexts::Quota{0, 0}));
    services_.push_back(rpc::MakeSharedMemoryService(guard_, regions_));
    services_.push_back(rpc::MakeKserveService(guard_));
  }
  ~GrpcServer() override { Shutdown(); }

  // Health comes last, so that no probe passes on a server that then fails to start.
  absl::Status Listen(std::shared_ptr<grpc::ServerCredentials> credentials) {
    // The slots need processors too, and so do callers on this host. Of few, they get over half.
    const int processors = ThisMachine().processors;
    net::ConfigurePoller(processors / 2 - (processors < 16 ? 1 : 0), backend_.engine.spin_time());
    if (!options_.metrics_listen.empty()) {
      ABSL_ASSIGN_OR_RETURN(metrics_, rpc::MetricsEndpoint::Start(options_.metrics_listen, guard_,
                                                                  regions_, contexts_));
    }
    if (!options_.shared_memory_socket.empty()) {
      ABSL_ASSIGN_OR_RETURN(region_socket_,
                            rpc::RegionSocket::Start(options_.shared_memory_socket, region_sockets_,
                                                     guard_, regions_));
    }
    ABSL_ASSIGN_OR_RETURN(main_, rpc::Listener::Start({.address = options_.listen,
                                                       .flag = "--listen",
                                                       .credentials = std::move(credentials),
                                                       .connections = guard_.connections(),
                                                       .limits = options_.connections,
                                                       .pool = backend_.engine.pinned_pool(),
                                                       .services = services_}));
    if (!options_.health_listen.empty()) {
      ABSL_ASSIGN_OR_RETURN(health_,
                            rpc::Listener::Start({.address = options_.health_listen,
                                                  .flag = "--health-listen",
                                                  .credentials = grpc::InsecureServerCredentials(),
                                                  .connections = guard_.health_connections(),
                                                  .services = services_,
                                                  .health_only = true}));
    }
    watcher_ = std::jthread([this](const std::stop_token& stop) { Watch(stop); });
    return absl::OkStatus();
  }

  std::string address() const override { return main_->address(); }
  int port() const override { return main_->port(); }
  std::string health_address() const override { return health_ ? health_->address() : ""; }
  std::string metrics_address() const override { return metrics_ ? metrics_->address() : ""; }
  Load load() const override { return backend_.engine.load(); }
  std::vector<store::PoolUsage> pools() override { return backend_.caches.Usage(); }
  absl::Status fault() const override { return backend_.engine.fault(); }

  void Shutdown() override {
    if (!main_) return;
    // gRPC stops last, so that health checks are answered while the work drains.
    std::call_once(stopped_, [&] {
      backend_.engine.StartDraining();
      StopServing();
      WaitForCaches();
      const absl::Time handed_over_by = absl::Now() + absl::Seconds(options_.hand_over_seconds);
      HandCachesOver(handed_over_by);
      backend_.engine.StopAdmitting();
      context_calls_.WaitUntilIdle();
      backend_.engine.Drain(options_.shutdown_grace);
      watcher_ = {};
      const absl::Time deadline = absl::Now() + kClosingTime;
      WaitForLull(deadline - kClosingTime / 2);
      guard_.EndIdleStreams(Stopping());
      main_->Close(deadline);
      // Those that an unfinished upload kept busy, or that were opened at the last moment.
      HandCachesOver(handed_over_by);
      contexts_.hand_over().FinishLeaving();
      if (const int64_t lost = OpenCaches(); lost > 0) {
        ABSL_LOG(WARNING) << "caches that are still open (" << lost << ") end with the server";
      }
      if (health_) health_->Close(deadline);
    });
  }

 private:
  void StopServing() {
    main_->StopServing();
    if (health_) health_->StopServing();
  }

  int64_t OpenCaches() {
    int64_t count = 0;
    for (const store::PoolUsage& pool : backend_.caches.Usage()) count += pool.caches;
    return count;
  }

  void WaitForCaches() {
    if (options_.drain_seconds == 0 || OpenCaches() == 0) return;
    ABSL_LOG(INFO) << "serving open caches (" << OpenCaches() << ") until they are closed, for at "
                   << "most " << options_.drain_seconds << " s (--drain-seconds)";
    const absl::Time end = absl::Now() + absl::Seconds(options_.drain_seconds);
    while (OpenCaches() > 0 && absl::Now() < end && fault().ok()) absl::SleepFor(kTick);
  }

  bool hands_over() const { return saves_ && options_.hand_over_seconds > 0; }

  void HandCachesOver(absl::Time deadline) {
    if (!hands_over() || !fault().ok() || OpenCaches() == 0) return;
    ABSL_LOG(INFO) << "handing open caches (" << OpenCaches() << ") over to --data";
    const absl::Time start = absl::Now();
    const auto owner_name = [this](uint64_t token) { return guard_.tokens().OwnerName(token); };
    const int64_t sent = contexts_.hand_over().Leave(owner_name, deadline, options_.shutdown_grace);
    ABSL_LOG(INFO) << "handed " << sent << " over in "
                   << absl::Trunc(absl::Now() - start, absl::Milliseconds(1));
  }

  // gRPC answers CANCELLED, which few clients retry, to a call that arrives as it shuts down. That
  // is just when the callers of the last requests come back, so they get their UNAVAILABLE first.
  void WaitForLull(absl::Time end) const {
    while (absl::Now() < end && guard_.quiet_for() < options_.shutdown_lull) absl::SleepFor(kTick);
  }

  // One thread checks what every call waits for, so that a step sets no timer.
  void Watch(const std::stop_token& stop) {
    while (fault().ok()) {
      if (!Sleep(stop, kTick)) return;
      guard_.Sweep(kTick);
      backend_.engine.WatchDevices(kTick);
    }
    StopServing();
    ABSL_LOG(ERROR) << fault().message() << "; failing all calls";
    // Calls that the engine has failed go first, each with its own error.
    Sleep(stop, kErrorDeliveryTime);
    guard_.EndAll(fault());
    Sleep(stop, kErrorDeliveryTime);
    if (options_.on_fault) options_.on_fault(fault());
  }

  const ServerOptions options_;
  const bool saves_;
  const int region_sockets_;
  ops::Backend backend_;
  rpc::Guard guard_;
  rpc::RegionTable regions_;
  contexts::Contexts contexts_;
  rpc::ContextCalls context_calls_;
  std::unique_ptr<rpc::RegionSocket> region_socket_;
  std::vector<std::unique_ptr<rpc::GuardedService>> services_;
  std::unique_ptr<rpc::MetricsEndpoint> metrics_;
  std::optional<rpc::Listener> main_;
  std::optional<rpc::Listener> health_;
  std::jthread watcher_;
  std::once_flag stopped_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Server>> Server::Start(
    const ServerOptions& options, std::vector<std::unique_ptr<Device>> devices) {
  if (devices.empty()) return Invalid("a server needs a device");
  ABSL_ASSIGN_OR_RETURN(const std::string host, rpc::ListeningHostOf(options.listen, "--listen"));
  if (!options.advertise.empty()) {
    ABSL_RETURN_IF_ERROR(rpc::HostOf(options.advertise, "--advertise", 1).status());
  }
  ABSL_ASSIGN_OR_RETURN(rpc::Tokens tokens, rpc::Tokens::Load(options.token_file));
  ABSL_ASSIGN_OR_RETURN(auto credentials, rpc::CredentialsFor(options.tls));
  ABSL_ASSIGN_OR_RETURN(auto data,
                        OpenStore(options.data, {absl::Seconds(options.s3_timeout_seconds),
                                                 absl::Seconds(options.s3_lease_seconds)}));
  if (options.self_test) {
    for (const auto& device : devices) {
      ABSL_ASSIGN_OR_RETURN(const std::string kernels, ops::SelfTest(device));
      ABSL_LOG(INFO) << device->name() << " passed its self-test of: "
                     << (kernels.empty() ? "nothing, for lack of --device-memory" : kernels);
    }
  }
  const rpc::SocketLimits wanted = {
      .connections = options.connections.connections,
      .health = options.health_listen.empty() ? 0 : ConnectionLimits().connections,
      .regions = options.shared_memory_socket.empty() ? 0 : rpc::RegionSocket::kMaxSockets,
      .store = data->IsRemote() ? contexts::s3::kMaxConnections : 0};
  ABSL_ASSIGN_OR_RETURN(const rpc::SocketLimits sockets, rpc::FitFileLimit(wanted));
  auto server =
      std::make_unique<GrpcServer>(options, std::move(devices), std::move(tokens), sockets,
                                   std::move(data), ContextsRefusal(options, host));
  WarnIfExposed(options, host);
  ABSL_RETURN_IF_ERROR(server->Listen(std::move(credentials)));
  return server;
}

}  // namespace attnd
