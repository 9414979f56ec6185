#include "server/rpc/guard/guard.h"

#include <algorithm>
#include <random>
#include <string_view>
#include <utility>

#include "absl/log/absl_log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "grpc/grpc.h"
#include "net/run_next.h"
#include "server/rpc/net/sockets.h"

namespace attnd::rpc {
namespace {

constexpr char kRequestId[] = "x-request-id";

std::string_view MetadataOf(const grpc::CallbackServerContext& context, const char* key) {
  const auto found = context.client_metadata().find(key);
  if (found == context.client_metadata().end()) return {};
  return {found->second.data(), found->second.size()};
}

// Whether a caller's id can stand in a log, a header and a message as it is.
bool IsPlainId(std::string_view id) {
  return !id.empty() && id.size() <= 64 && std::ranges::all_of(id, [](char c) {
    return absl::ascii_isalnum(c) || c == '-' || c == '_' || c == '.';
  });
}

absl::Status WithId(const absl::Status& status, std::string_view id) {
  return {status.code(), absl::StrCat(status.message(), " [request ", id, "]")};
}

}  // namespace

Guard::Guard(ops::Backend& backend, Tokens tokens, const Options& options)
    : backend_(&backend),
      tokens_(std::move(tokens)),
      // Replicas then seldom share an id.
      next_id_(uint64_t{std::random_device()()} << 24) {
  const Timeouts timeouts = {
      .stall = options.stall,
      .idle_stream = options.stall + absl::Seconds(engine().limits().cache_idle_seconds)};
  const auto table = [&](int limit) {
    return std::make_shared<ConnectionTable>(limit, engine().admission(), metrics_, timeouts);
  };
  connections_ = table(options.connections);
  health_connections_ = table(options.health_connections);
}

// Sockets can outlive their server.
Guard::~Guard() {
  connections_->Detach();
  health_connections_->Detach();
}

void Guard::Sweep(absl::Duration elapsed) {
  connections_->Sweep(elapsed);
  health_connections_->Sweep(elapsed);
}

void Guard::EndAll(const absl::Status& status) {
  for (const auto& connection : connections_->All()) connection->EndAll(status);
}

void Guard::EndIdleStreams(const absl::Status& status) {
  for (const auto& connection : connections_->All()) connection->EndIdleStreams(status);
}

std::string Guard::NewRequestId() { return absl::StrCat(absl::Hex(next_id_++, absl::kZeroPad14)); }

// Once a second for each status, so that a flood of errors is not a flood of lines too.
bool Guard::ShouldLog(absl::StatusCode code) {
  const int64_t second = absl::ToUnixSeconds(absl::Now());
  return code != absl::StatusCode::kCancelled &&
         logged_[static_cast<int>(code)].exchange(second) != second;
}

Guard::Census Guard::census() const {
  const auto has_calls = [](const auto& connection) { return connection->calls() > 0; };
  return {.calls = open_calls_,
          .connections = std::ranges::count_if(connections_->All(), has_calls)};
}

absl::Duration Guard::quiet_for() const {
  if (open_calls_ > 0) return absl::ZeroDuration();
  return absl::FromChrono(std::chrono::steady_clock::now() - last_call_ended_.load());
}

CallContext::CallContext(Guard& guard, MethodMetrics& method, grpc::CallbackServerContext& context)
    : guard_(&guard),
      method_(&method),
      context_(&context),
      connection_(guard.connections_->Find(SocketIdOf(context))) {
  const std::string_view given = MetadataOf(context, kRequestId);
  id_ = IsPlainId(given) ? std::string(given) : guard.NewRequestId();
  // Not in the initial metadata: gRPC's clients retry no call that has had any.
  context.AddTrailingMetadata(kRequestId, id_);
  refusal_ = Authenticate();
}

CallContext::CallContext(Guard& guard, MethodMetrics& method,
                         std::shared_ptr<Connection> connection, uint64_t token)
    : guard_(&guard),
      method_(&method),
      connection_(std::move(connection)),
      id_(guard.NewRequestId()) {
  Enter(token);
}

absl::Status CallContext::Authenticate() {
  if (connection_ == nullptr) return absl::CancelledError("the connection has closed");
  ABSL_RETURN_IF_ERROR(guard_->connections_->CheckAdmitted(connection_->socket().id));
  ABSL_ASSIGN_OR_RETURN(const uint64_t token,
                        guard_->tokens_.Identify(MetadataOf(*context_, "authorization")));
  Enter(token);
  return absl::OkStatus();
}

void CallContext::Enter(uint64_t token) {
  caller_ = {.token = token, .account = token != 0 ? token : connection_->socket().id};
  connection_->Add(*this);
  ++guard_->open_calls_;
}

CallContext::~CallContext() {
  if (!refusal_.ok()) return;
  connection_->Remove(*this);
  guard_->last_call_ended_ = std::chrono::steady_clock::now();
  --guard_->open_calls_;
}

// Unlike TryCancel, this tells the peer why. Unlike Finish, it waits for no write.
void CallContext::Interrupt(const absl::Status& status) {
  Log(status, id_);
  if (context_ == nullptr) return connection_->socket().close();
  grpc_call_ref(context_->c_call());
  net::RunSoon([call = context_->c_call(), status = WithId(status, id_)] {
    grpc_call_cancel_with_status(call, static_cast<grpc_status_code>(status.code()),
                                 std::string(status.message()).c_str(), nullptr);
    grpc_call_unref(call);
  });
}

void CallContext::BeginStep() {
  start_ = std::chrono::steady_clock::now();
  ++step_;
}

void CallContext::Observe(const engine::Job& job, const Outcome& outcome) {
  // A truncation, or a reply that was kept.
  if (job.cost.device_bytes == 0) return;
  Metrics& metrics = guard_->metrics_;
  metrics.queue_seconds.Add(outcome.stats.queue_seconds);
  metrics.copy_seconds.Add(outcome.stats.copy_seconds);
  metrics.compute_seconds.Add(outcome.stats.compute_seconds);
  metrics.batch_size.Add(outcome.stats.batch_size);
  const int64_t tensors = TotalBytes(job.operation.inputs) + TotalBytes(job.operation.outputs);
  metrics.device_bytes += job.cost.device_bytes;
  metrics.padding_bytes += std::max<int64_t>(0, job.cost.device_bytes - tensors);
  if (outcome.verification && !outcome.verification->passed) ++metrics.verification_failures;
}

absl::Status CallContext::Conclude(const absl::Status& status) {
  if (!counted_) return status.ok() ? status : WithId(status, id_);
  if (const absl::Status told = ending(); !told.ok()) {
    ++method_->by_status[static_cast<int>(told.code())];
    // This may reach the peer before the interruption does.
    return absl::IsCancelled(status) ? WithId(told, id_) : status;
  }
  ++method_->by_status[static_cast<int>(status.code())];
  if (status.ok()) {
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start_;
    method_->seconds.Add(taken.count());
    return status;
  }
  const std::string id = step_ == 0 ? id_ : absl::StrCat(id_, "/", step_);
  Log(status, id);
  return WithId(status, id);
}

void CallContext::Log(const absl::Status& status, std::string_view id) const {
  if (!guard_->ShouldLog(status.code())) return;
  // The message of a malformed request may quote a tensor's values.
  ABSL_LOG(WARNING) << "request " << id << " (" << method_->name << " from "
                    << connection_->socket().peer
                    << "): " << absl::StatusCodeToString(status.code())
                    << (absl::IsInvalidArgument(status) ? ""
                                                        : ": " + absl::CEscape(status.message()));
}

}  // namespace attnd::rpc
