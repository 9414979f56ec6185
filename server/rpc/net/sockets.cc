// gRPC does its I/O through an EventEngine. This one wraps the endpoints that its listeners accept.
#include "server/rpc/net/sockets.h"

#include <netdb.h>
#include <sys/un.h>

#include <array>
#include <atomic>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "grpc/event_engine/event_engine.h"
#include "grpcpp/alarm.h"
#include "grpcpp/impl/server_builder_option.h"
#include "grpcpp/resource_quota.h"
#include "server/rpc/net/run_next.h"

namespace attnd::rpc {
namespace {

namespace io = grpc_event_engine::experimental;
using io::EventEngine;

std::string PeerText(const EventEngine::ResolvedAddress& address) {
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  if (address.address()->sa_family == AF_UNIX) return "unix:";
  getnameinfo(address.address(), address.size(), host.data(), host.size(), port.data(), port.size(),
              NI_NUMERICHOST | NI_NUMERICSERV);
  const std::string_view name = absl::StripPrefix(host.data(), "::ffff:");
  return name.find(':') == std::string::npos ? absl::StrCat("ipv4:", name, ":", port.data())
                                             : absl::StrCat("ipv6:[", name, "]:", port.data());
}

// A call knows its socket only by the peer's address, which Unix sockets lack and TCP uses again.
// So gRPC is told that the peer is "unix:ID".
EventEngine::ResolvedAddress AddressOfId(uint64_t id) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  std::to_string(id).copy(address.sun_path, sizeof(address.sun_path));
  return {reinterpret_cast<const sockaddr*>(&address), sizeof(address)};
}

class ObservedEndpoint final : public EventEngine::Endpoint {
 public:
  using Callback = absl::AnyInvocable<void(absl::Status)>;

  // Null if `on_accept` refuses the socket.
  static std::unique_ptr<Endpoint> Wrap(const std::shared_ptr<Endpoint>& real,
                                        const OnAccept& on_accept) {
    const uint64_t id = NewSocketId();
    auto wrapper = std::make_unique<ObservedEndpoint>(real, id);
    wrapper->observer_ = on_accept({.id = id,
                                    .peer = PeerText(real->GetPeerAddress()),
                                    .close = [slot = wrapper->real_] { *slot = nullptr; }});
    return wrapper->observer_ == nullptr ? nullptr : std::move(wrapper);
  }

  ObservedEndpoint(const std::shared_ptr<Endpoint>& real, uint64_t id)
      : real_(std::make_shared<Slot>(real)),
        peer_(AddressOfId(id)),
        local_(real->GetLocalAddress()) {}
  ~ObservedEndpoint() override {
    *real_ = nullptr;
    if (observer_ != nullptr) observer_->on_closed();
  }

  bool Read(Callback on_read, io::SliceBuffer* buffer, ReadArgs args) override {
    const absl::Duration delay = observer_->read_delay();
    if (delay == absl::ZeroDuration()) {
      return ReadNow(*real_, observer_, std::move(on_read), buffer, args);
    }
    // Not the engine's RunAfter: a read can crash without the context that an alarm gives it.
    // gRPC may destroy this meanwhile, but keeps the buffer until it is called back.
    auto alarm = std::make_shared<grpc::Alarm>();
    alarm->Set(absl::ToChronoTime(absl::Now() + delay),
               [alarm, slot = real_, observer = observer_, buffer, args,
                done = std::make_shared<Callback>(std::move(on_read))](bool /*expired*/) mutable {
                 const auto call_back = [done](const absl::Status& status) { (*done)(status); };
                 if (ReadNow(*slot, observer, call_back, buffer, args)) call_back(absl::OkStatus());
                 // It owns this function.
                 alarm.reset();
               });
    return false;
  }

  bool Write(Callback on_written, io::SliceBuffer* data, WriteArgs args) override {
    const std::shared_ptr<Endpoint> real = *real_;
    if (real == nullptr) return Fail(std::move(on_written));
    return real->Write(std::move(on_written), data, std::move(args));
  }

  const EventEngine::ResolvedAddress& GetPeerAddress() const override { return peer_; }
  const EventEngine::ResolvedAddress& GetLocalAddress() const override { return local_; }
  std::shared_ptr<TelemetryInfo> GetTelemetryInfo() const override { return nullptr; }

 private:
  // Destroying an endpoint closes its socket and fails what it has under way.
  using Slot = std::atomic<std::shared_ptr<Endpoint>>;

  static bool ReadNow(const std::shared_ptr<Endpoint>& real,
                      const std::shared_ptr<SocketObserver>& observer, Callback on_read,
                      io::SliceBuffer* buffer, ReadArgs args) {
    if (real == nullptr) return Fail(std::move(on_read));
    auto counted = [observer, buffer,
                    on_read = std::move(on_read)](const absl::Status& status) mutable {
      if (status.ok()) observer->on_read(static_cast<int64_t>(buffer->Length()));
      RunWithNext(kTasksOfARequest, [&] { on_read(status); });
    };
    if (!real->Read(std::move(counted), buffer, args)) return false;
    observer->on_read(static_cast<int64_t>(buffer->Length()));
    return true;
  }

  static bool Fail(Callback callback) {
    RunSoon([callback = std::move(callback)]() mutable {
      callback(absl::UnavailableError("the server has closed the connection"));
    });
    return false;
  }

  const std::shared_ptr<Slot> real_;
  const EventEngine::ResolvedAddress peer_;
  const EventEngine::ResolvedAddress local_;
  std::shared_ptr<SocketObserver> observer_;
};

// Gives the sockets a quota of their own. If a quota shared with calls ran out, gRPC would cancel
// any of them.
class ConfigWithQuota final : public io::EndpointConfig {
 public:
  ConfigWithQuota(const io::EndpointConfig& real, const grpc::ResourceQuota& quota)
      : real_(&real), quota_(quota.c_resource_quota()) {}

  std::optional<int> GetInt(std::string_view key) const override { return real_->GetInt(key); }
  std::optional<std::string_view> GetString(std::string_view key) const override {
    return real_->GetString(key);
  }
  void* GetVoidPointer(std::string_view key) const override {
    return key == GRPC_ARG_RESOURCE_QUOTA ? quota_ : real_->GetVoidPointer(key);
  }

 private:
  const io::EndpointConfig* real_;
  grpc_resource_quota* quota_;
};

class ObservingEngine final : public RunNextEngine {
 public:
  ObservingEngine(int64_t buffer_bytes, OnAccept on_accept) : on_accept_(std::move(on_accept)) {
    buffers_.Resize(buffer_bytes);
  }

  absl::StatusOr<std::unique_ptr<Listener>> CreateListener(
      Listener::AcceptCallback to_grpc, absl::AnyInvocable<void(absl::Status)> on_shutdown,
      const io::EndpointConfig& config,
      std::unique_ptr<io::MemoryAllocatorFactory> allocators) override {
    auto accept = [on_accept = on_accept_, to_grpc = std::move(to_grpc)](
                      std::unique_ptr<Endpoint> real, io::MemoryAllocator allocator) mutable {
      if (auto endpoint = ObservedEndpoint::Wrap(std::move(real), on_accept)) {
        to_grpc(std::move(endpoint), std::move(allocator));
      }
    };
    return RunNextEngine::CreateListener(std::move(accept), std::move(on_shutdown),
                                         ConfigWithQuota(config, buffers_), std::move(allocators));
  }

 private:
  const OnAccept on_accept_;
  grpc::ResourceQuota buffers_;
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

void ObserveSockets(grpc::ServerBuilder& builder, int64_t buffer_bytes, OnAccept on_accept) {
  builder.SetOption(std::make_unique<EngineOption>(
      std::make_shared<ObservingEngine>(buffer_bytes, std::move(on_accept))));
}

uint64_t NewSocketId() {
  static std::atomic<uint64_t> last_id = 0;
  return ++last_id;
}

uint64_t SocketIdOf(const grpc::CallbackServerContext& context) {
  uint64_t id = 0;
  return absl::SimpleAtoi(absl::StripPrefix(context.peer(), "unix:"), &id) ? id : 0;
}

void RunSoon(absl::AnyInvocable<void()> task) { io::GetDefaultEventEngine()->Run(std::move(task)); }

}  // namespace attnd::rpc
