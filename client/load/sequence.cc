#include "client/load/sequence.h"

#include <utility>

#include "absl/status/status_macros.h"

namespace attnd::load {
namespace {

// A cache starts again after this many, so that a step's cost does not drift.
constexpr int32_t kMaxSteps = 256;

void AppendRows(v1::Tensor& tensor, const v1::Tensor& more) {
  absl::Cord data = tensor.data();
  data.Append(more.data());
  data.Flatten();
  tensor.set_data(data);
  tensor.set_shape(0, tensor.shape(0) + more.shape(0));
}

}  // namespace

Script::Script(const Kind& kind, const Prompt* start, Noise& noise, bool verifiable)
    : prompt(start), context(DrawContext(kind, noise)), step(DrawStep(kind, noise)) {
  std::mt19937_64 row_picker(noise.random()());
  if (!verifiable) return;
  v1::WriteCacheRequest whole = prompt == nullptr ? context : prompt->contents;
  if (prompt != nullptr) {
    AppendRows(*whole.mutable_k(), context.k());
    AppendRows(*whole.mutable_v(), context.v());
  }
  expected.emplace(step.request, whole, row_picker);
}

absl::Status Sequence::Prepare() {
  if (cache_ && steps_ >= kMaxSteps) {
    steps_ = 0;
    const auto length = static_cast<int32_t>(script_.context.k().shape(0));
    // In a chat, a new conversation begins.
    if (script_.prompt != nullptr || !cache_->Truncate(length, 0, options_).ok()) cache_.reset();
  }
  if (cache_) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(Cache cache, Open());
  ABSL_RETURN_IF_ERROR(cache.Append(0, script_.context, options_));
  cache_ = std::move(cache);
  steps_ = 0;
  return absl::OkStatus();
}

absl::StatusOr<Cache> Sequence::Open() const {
  if (script_.prompt == nullptr) return client_.OpenCache({}, options_);
  ABSL_ASSIGN_OR_RETURN(OpenedContext opened, client_.OpenPrefix(script_.prompt->query, options_));
  if (opened.length == script_.prompt->query.tokens_size()) return std::move(opened.cache);
  // Another replica saved it a moment ago, and this one finds it only by name so far.
  ABSL_ASSIGN_OR_RETURN(opened, client_.OpenContext(script_.prompt->name, options_));
  return std::move(opened.cache);
}

Outcome Sequence::Step(bool verify) {
  if (const absl::Status status = Prepare(); !status.ok()) return {status, Clock::now()};
  CallRecord record;
  const absl::StatusOr<v1::AttentionReply> reply =
      cache_->Attention(0, script_.step.request, {.timeout = options_.timeout, .record = &record});
  Outcome outcome = {.status = reply.status(), .ended = Clock::now(), .retries = record.retries};
  if (!reply.ok()) {
    // After any failure but a refusal, the cache may be gone or hold one token more.
    if (!absl::IsResourceExhausted(reply.status())) cache_.reset();
    return outcome;
  }
  ++steps_;
  outcome.tokens = script_.step.tokens;
  outcome.bytes = script_.step.bytes + std::ssize(reply->out().data());
  outcome.stats = reply->stats();
  if (verify) outcome.verdict = script_.expected->Check(*reply, steps_);
  return outcome;
}

}  // namespace attnd::load
