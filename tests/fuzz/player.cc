#include "tests/fuzz/player.h"

#include <algorithm>
#include <cmath>
#include <thread>
#include <utility>

#include "absl/log/absl_check.h"
#include "absl/status/status_macros.h"
#include "absl/time/clock.h"
#include "client/cpp/payload.h"
#include "server/device/cpu_device.h"
#include "server/rpc/guard/guarded_call.h"
#include "server/rpc/messages/operations.h"
#include "server/rpc/shared/shared_call.h"
#include "tests/fuzz/fields.h"
#include "tests/fuzz/payload.h"

namespace attnd::fuzz {
namespace {

// The limits on bytes are the server's own, so that sizes up to them are costed. A call that is
// admitted with more than this is dropped, as an upload may be.
constexpr int64_t kMaxTensorBytes = 1 << 20;
constexpr int64_t kRegionBytes = 64 << 10;
constexpr Limits kLimits = {.compute_seconds = 0.02, .kept_reply_bytes = 4096};
// Far above any rounding, and far below what a misplaced row does.
constexpr double kGrossError = 0.05;

std::vector<std::unique_ptr<Device>> OneCpu() {
  std::vector<std::unique_ptr<Device>> devices;
  devices.push_back(
      OpenCpuDevice({.threads = 2, .slots = 2, .memory_bytes = 8 << 20, .cache_bytes = 1 << 20})
          .value());
  return devices;
}

bool IsData(const Value& value) { return value.field->name() == "data"; }

// Whether nothing in it could swamp or overflow a score, so that float32 must agree with float64.
bool IsWellConditioned(Script& script) {
  return std::ranges::all_of(ValuesOf(script), [](const Value& value) {
    if (value.is(Value::Field::CPPTYPE_FLOAT)) return std::abs(value.real()) <= 4;
    const int64_t integer = value.integer().value_or(0);
    return -4096 <= integer && integer <= 4096 && !IsData(value) && value.field->name() != "fill";
  });
}

// A chunked call is admitted by its header, and then sends exactly what that asks for.
absl::StatusOr<rpc::WholeCall> AdmitHeader(engine::Engine& engine,
                                           absl::StatusOr<rpc::DecodedCall> call) {
  ABSL_RETURN_IF_ERROR(call.status());
  ABSL_ASSIGN_OR_RETURN(auto job, engine.Admit(std::move(call->operation)));
  return rpc::WholeCall{.job = std::move(job)};
}

}  // namespace

Player::Player()
    : backend_(kLimits, {}, OneCpu(), absl::Now),
      regions_(backend_.engine.devices(), kRegionBytes),
      region_(regions_.Find(regions_.Open(kRegionBytes, /*token=*/0)->id, /*token=*/0).value()) {}

void Player::Play(Script script) {
  valid_ = script.valid();
  // Shared calls may write over each other's tensors.
  well_conditioned_ =
      IsWellConditioned(script) && std::ranges::none_of(script.steps(), &Step::has_shared);
  std::ranges::fill(region_->memory, std::byte{0});
  for (Step& step : *script.mutable_steps()) {
    CheckStatus(Take(step));
    if (!step.overlap()) AwaitCalls();
  }
  AwaitCalls();
  for (const std::string& id : std::exchange(ids_, {})) backend_.caches.Close(id).IgnoreError();
  // A slot may hold its jobs a moment longer. What never comes back is libFuzzer's timeout.
  while (backend_.engine.load().in_flight_bytes != 0 ||
         backend_.caches.Usage()[0].used_bytes != 0 || backend_.caches.budget().used() != 0) {
    std::this_thread::yield();
  }
}

absl::Status Player::Take(Step& step) {
  store::CacheStore& store = backend_.caches;
  if (step.has_close()) return store.Close(IdOf(step.close()));
  if (!step.has_open() && !step.has_fork()) return Start(step);
  ABSL_ASSIGN_OR_RETURN(const store::CacheInfo info,
                        step.has_fork()
                            ? store.Fork(IdOf(step.fork()))
                            : store.Open(step.open().keep_layers(), step.open().keep_tokens(), {},
                                         step.open().key_bits(), step.open().value_bits()));
  ids_.push_back(info.id);
  return absl::OkStatus();
}

absl::Status Player::Start(Step& step) {
  bool has_data = step.has_shared();
  std::vector<v1::Caches*> named;
  for (const Value& value : ValuesOf(step.has_shared() ? *step.mutable_shared()->mutable_call()
                                                       : *step.mutable_call())) {
    has_data = has_data || IsData(value);
    if (value.field->name() == "caches")
      named.push_back(static_cast<v1::Caches*>(&value.message()));
  }
  for (v1::Caches* caches : named) NameCaches(*caches);

  PendingCall call;
  std::vector<absl::Cord> inputs;
  absl::StatusOr<rpc::DecodedCall> decoded =
      step.has_shared() ? rpc::DecodeShared(step.shared(), region_, /*reserved_bytes=*/4096,
                                            backend_, call.result, inputs)
                        : rpc::Decode(step.call(), backend_, call.result);
  ABSL_ASSIGN_OR_RETURN(rpc::WholeCall whole,
                        has_data ? rpc::AdmitWhole(backend_.engine, std::move(decoded))
                                 : AdmitHeader(backend_.engine, std::move(decoded)));
  const engine::Operation& operation = whole.job->operation;
  if (std::max(TotalBytes(operation.inputs), TotalBytes(operation.outputs)) > kMaxTensorBytes) {
    return absl::CancelledError("too large to be worth the time");
  }
  if (!has_data) whole.payload = PayloadFor(operation, step.fill());

  std::promise<absl::StatusOr<Outcome>> promise;
  call.job = whole.job;
  call.outcome = promise.get_future();
  backend_.engine.Submit(std::move(whole.job), std::move(whole.payload), absl::InfiniteFuture(),
                         [promise = std::move(promise)](absl::StatusOr<Outcome> outcome) mutable {
                           promise.set_value(std::move(outcome));
                         });
  if (step.cancel()) backend_.engine.Cancel(*call.job);
  pending_.push_back(std::move(call));
  return absl::OkStatus();
}

void Player::NameCaches(v1::Caches& caches) {
  std::string ids;
  for (int i = 0; const char digit : caches.ids()) {
    const std::string id = '0' <= digit && digit <= '9' ? IdOf(digit - '0') : std::string(1, digit);
    ids += id;
    if (i < caches.changes_size() && caches.changes(i) == 0) {
      const absl::StatusOr<store::CacheInfo> info = backend_.caches.Describe(id);
      if (info.ok()) caches.set_changes(i, info->change + 1);
    }
    ++i;
  }
  caches.set_ids(ids);
}

std::string Player::IdOf(size_t number) const {
  return number < ids_.size() ? ids_[number] : std::string(24, '?');
}

void Player::AwaitCalls() {
  for (PendingCall& call : std::exchange(pending_, {})) {
    const absl::StatusOr<Outcome> outcome = call.outcome.get();
    CheckStatus(outcome.status());
    if (outcome.ok()) CheckReply(call, *outcome);
  }
}

void Player::CheckStatus(const absl::Status& status) const {
  if (status.ok()) return;
  ABSL_CHECK(!valid_) << status;
  ABSL_CHECK(!absl::IsInternal(status) && !absl::IsUnknown(status) && !absl::IsUnavailable(status))
      << status;
  // It has to fit in gRPC's metadata.
  ABSL_CHECK(!status.message().empty() && status.message().size() < 4096) << status;
}

void Player::CheckReply(PendingCall& call, const Outcome& outcome) const {
  rpc::Encode(call.job->operation, outcome, rpc::ReplyData::kInline, call.result);
  // A client would refuse a tensor whose bytes do not fit its shape.
  const absl::StatusOr<absl::Cord> payload = client_internal::TakePayload(call.result);
  ABSL_CHECK_OK(payload);
  ABSL_CHECK_EQ(std::ssize(*payload), TotalBytes(call.job->operation.outputs));
  if (!well_conditioned_ || !outcome.verification) return;
  const Verification& errors = *outcome.verification;
  ABSL_CHECK(errors.relative_error < kGrossError || errors.max_absolute_error < kGrossError)
      << "the result is off by " << errors.max_absolute_error;
}

}  // namespace attnd::fuzz
