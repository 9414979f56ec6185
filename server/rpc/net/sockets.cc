// gRPC does its I/O through an EventEngine. This one has listeners and endpoints of our own.
#include "server/rpc/net/sockets.h"

#include <memory>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "grpc/event_engine/event_engine.h"
#include "grpcpp/impl/server_builder_option.h"
#include "net/run_next.h"
#include "server/rpc/net/acceptor.h"
#include "server/rpc/net/endpoint.h"

namespace attnd::rpc {
namespace {

namespace io = grpc_event_engine::experimental;
using io::EventEngine;

class ObservingEngine final : public net::RunNextEngine {
 public:
  ObservingEngine(engine::PinnedPool pool, OnAccept on_accept)
      : pool_(std::move(pool)), on_accept_(std::move(on_accept)) {}

  absl::StatusOr<std::unique_ptr<Listener>> CreateListener(
      Listener::AcceptCallback to_grpc, absl::AnyInvocable<void(absl::Status)> on_shutdown,
      const io::EndpointConfig& config,
      std::unique_ptr<io::MemoryAllocatorFactory> allocators) override {
    auto accept = [pool = pool_, on_accept = on_accept_, to_grpc = std::move(to_grpc),
                   allocators = std::move(allocators)](Descriptor socket) mutable {
      if (auto endpoint = MakeEndpoint(std::move(socket), on_accept, pool)) {
        to_grpc(std::move(endpoint), allocators->CreateMemoryAllocator("connection"));
      }
    };
    return MakeAcceptor(config.GetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS).value_or(0), std::move(accept),
                        std::move(on_shutdown));
  }

 private:
  const engine::PinnedPool pool_;
  const OnAccept on_accept_;
};

class EngineOption final : public grpc::ServerBuilderOption {
 public:
  explicit EngineOption(std::shared_ptr<EventEngine> engine) : engine_(std::move(engine)) {}

  void UpdateArguments(grpc::ChannelArguments* arguments) override {
    arguments->SetPointerWithVtable(GRPC_ARG_EVENT_ENGINE, &engine_,
                                    io::grpc_event_engine_arg_vtable());
  }
  void UpdatePlugins(std::vector<std::unique_ptr<grpc::ServerBuilderPlugin>>* /*all*/) override {}

 private:
  std::shared_ptr<EventEngine> engine_;
};

}  // namespace

void ObserveSockets(grpc::ServerBuilder& builder, engine::PinnedPool pool, OnAccept on_accept) {
  builder.SetOption(std::make_unique<EngineOption>(
      std::make_shared<ObservingEngine>(std::move(pool), std::move(on_accept))));
}

uint64_t SocketIdOf(const grpc::CallbackServerContext& context) {
  uint64_t id = 0;
  return absl::SimpleAtoi(absl::StripPrefix(context.peer(), "unix:"), &id) ? id : 0;
}

}  // namespace attnd::rpc
