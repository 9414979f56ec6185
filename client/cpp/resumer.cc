#include "client/cpp/resumer.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"

namespace attnd::client_internal {
namespace {

// More than any rolling restart causes, so that servers which disagree cannot keep a call going.
constexpr int kMaxMoves = 16;
constexpr absl::Duration kMovingPause = absl::Milliseconds(100);
// For a server to start, once another has said that it handed the caches over.
constexpr absl::Duration kRestartTime = absl::Seconds(60);

}  // namespace

const CachePlace& Resumer::BeginAttempt() {
  tried_ = caches_->empty() ? CachePlace{transport_->address()} : caches_->front()->place();
  return tried_;
}

void Resumer::Review(absl::Status status, bool answered, CallContext& context, Next next) {
  loss_ = absl::OkStatus();
  const bool may_have_moved = absl::IsUnavailable(status) || (absl::IsNotFound(status) && answered);
  if (!may_have_moved || caches_->empty() || moves_ == kMaxMoves || !context.Check().ok()) {
    return next(/*moved=*/false, std::move(status));
  }
  failure_ = std::move(status);
  answered_ = answered;
  context_ = &context;
  next_ = std::move(next);
  found_ = 0;
  Ask(answered ? tried_.address : transport_->address());
}

void Resumer::Ask(std::string address) {
  const CacheState& cache = *(*caches_)[found_];
  request_.set_id(cache.name.id());
  request_.set_change(cache.change);
  asked_ = std::move(address);
  // A failure is logged under the id of the call's own RPC.
  const std::string id = context_->request_id();
  transport_->To(asked_).Unary("/attnd.v1.Attnd/ResumeCache", request_, reply_, *context_,
                               [this, id](const absl::Status& status) {
                                 context_->NoteRequestId(id);
                                 OnReply(status);
                               });
}

void Resumer::OnReply(const absl::Status& status) {
  if (status.ok() && reply_.moving()) starting_until_ = absl::Now() + kRestartTime;
  if (status.ok() ? reply_.moving()
                  : absl::IsUnavailable(status) && absl::Now() < starting_until_) {
    return AskAgainLater();
  }
  if (absl::IsUnimplemented(status)) return End(/*moved=*/false, failure_);
  if (absl::IsNotFound(status)) {
    if (!answered_) loss_ = status;
    return End(/*moved=*/false, answered_ && absl::IsUnavailable(failure_) ? status : failure_);
  }
  if (!status.ok()) {
    return End(/*moved=*/false, absl::IsUnavailable(status) && !answered_ ? failure_ : status);
  }
  const CachePlace place = {reply_.address().empty() ? asked_ : reply_.address(), reply_.server()};
  (*caches_)[found_]->MoveTo(place);
  const CachePlace first = caches_->front()->place();
  // The others go where the first has gone, unless they have been taken up already.
  if (++found_ < caches_->size()) return Ask(first.address);
  const bool moved =
      absl::IsNotFound(failure_) ? place.server == first.server : first.server != tried_.server;
  // Other replicas go on naming the server that took a cache up for a while after it has died.
  if (!moved && !answered_ && asked_ != tried_.address &&
      !caches_->front()->name.id().starts_with(first.server)) {
    loss_ = absl::NotFoundError("it was not handed over");
  }
  End(moved, failure_);
}

void Resumer::AskAgainLater() {
  RunAfter(std::min(kMovingPause, context_->deadline() - absl::Now()), [this] {
    if (absl::Status ready = context_->Check(); !ready.ok()) {
      return End(/*moved=*/false, std::move(ready));
    }
    found_ = 0;
    Ask(transport_->address());
  });
}

void Resumer::End(bool moved, absl::Status status) {
  moves_ += moved ? 1 : 0;
  std::exchange(next_, nullptr)(moved, std::move(status));
}

absl::Status Resumer::Explain(absl::Status status) const {
  if (loss_.ok() || !absl::IsUnavailable(status)) return status;
  return absl::NotFoundError(absl::StrCat("the cache's server, ", tried_.address,
                                          ", cannot be reached (", status.message(),
                                          "), and another replica says: ", loss_.message()));
}

}  // namespace attnd::client_internal
