#include "client/cpp/cache_call.h"

#include <algorithm>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "client/cpp/resumer.h"

namespace attnd::client_internal {
namespace {

// Between attempts, while an earlier attempt is still ending on the server.
constexpr absl::Duration kMinPause = absl::Milliseconds(1);
constexpr absl::Duration kMaxPause = absl::Milliseconds(50);

v1::Caches& CachesOf(v1::Call& call) {
  if (call.has_attention()) return *call.mutable_attention()->mutable_caches();
  if (call.has_gated_delta()) return *call.mutable_gated_delta()->mutable_caches();
  if (call.has_write_cache()) return *call.mutable_write_cache()->mutable_caches();
  if (call.has_read_cache()) return *call.mutable_read_cache()->mutable_caches();
  if (call.has_select_cache()) return *call.mutable_select_cache()->mutable_caches();
  return *call.mutable_truncate_cache()->mutable_caches();
}

bool IsChange(const v1::Call& call) {
  if (call.has_attention()) return call.attention().has_k() || call.attention().has_v();
  return !call.has_read_cache();
}

bool SaysDraining(const v1::Result& result) {
  return result.attention().stats().draining() || result.gated_delta().stats().draining() ||
         result.write_cache().stats().draining() || result.read_cache().stats().draining() ||
         result.select_cache().stats().draining();
}

// These apply to one attempt only.
bool IsTransientRefusal(const absl::Status& status) {
  return absl::IsResourceExhausted(status) || absl::IsUnauthenticated(status) ||
         absl::IsPermissionDenied(status);
}

// From the server, each says that the attempt made no change. After any other failure it may have.
bool IsRefusal(const absl::Status& status) {
  return IsTransientRefusal(status) || absl::IsInvalidArgument(status) ||
         absl::IsNotFound(status) || absl::IsFailedPrecondition(status) || absl::IsAborted(status);
}

absl::Status UnknownOutcome(std::string_view why) {
  return absl::UnavailableError(
      absl::StrCat("the change may have been made, as an attempt got no answer: ", why));
}

// One call, from its first attempt to its end. It has one RPC or timer pending at a time.
class CacheCall final : public std::enable_shared_from_this<CacheCall> {
 public:
  CacheCall(Target target, v1::Call call, Waiter waiter)
      : target_(std::move(target)), call_(std::move(call)), waiter_(waiter) {}

  CallHandle Start(Callback<v1::Result> done, const CallOptions& options) {
    ticket_ = target_.transport->Open(
        options, [this, done = std::move(done)](const absl::Status& status) mutable {
          status.ok() ? done(std::move(*reply_.mutable_result())) : done(status);
        });
    CallHandle handle = ticket_.context->handle();
    absl::Status refusal = ticket_.context->Check();
    if (refusal.ok()) refusal = NameCaches();
    if (refusal.ok()) {
      Send();
    } else {
      Release();
      RunAfter(absl::ZeroDuration(), [self = shared_from_this(), refusal] { self->End(refusal); });
    }
    return handle;
  }

 private:
  absl::Status NameCaches() {
    v1::Caches& caches = CachesOf(call_);
    if (caches.ByteSizeLong() > 0) {
      return absl::InvalidArgumentError(
          "the request has `caches` set, but this call takes its caches and layer as arguments");
    }
    if (target_.layer) caches.set_layer(*target_.layer);
    for (size_t i = 0; const std::shared_ptr<CacheState>& cache : target_.caches) {
      if (cache == nullptr) {
        return absl::InvalidArgumentError(
            absl::StrCat("caches[", i, "] is null or was moved from"));
      }
      ++i;
      caches.mutable_ids()->append(cache->name.id());
      if (!IsChange(call_)) continue;
      if (cache->claimed.exchange(true)) return WhyClaimed(*cache);
      claimed_.push_back(cache.get());
      caches.add_changes(cache->change + 1);
      follows_doubt_ = follows_doubt_ || cache->in_doubt;
    }
    return absl::OkStatus();
  }

  absl::Status WhyClaimed(const CacheState& cache) const {
    const auto first = std::ranges::find(claimed_, &cache);
    if (first == claimed_.end()) {
      return absl::AbortedError(absl::StrCat("another change to caches[", claimed_.size(),
                                             "] is under way; wait for it to end"));
    }
    return absl::InvalidArgumentError(
        absl::StrCat("caches[", first - claimed_.begin(), "] and caches[", claimed_.size(),
                     "] are the same, but a change may name a cache only once"));
  }

  void Send() {
    const CachePlace& place = resumer_.BeginAttempt();
    connection_ = &target_.transport->To(place.address);
    if (waiter_ == Waiter::kCaller && SendByMailbox(place.server)) return;
    if (const size_t streams = connection_->StreamsFor(call_); streams > 0) {
      waiter_ = Waiter::kGrpc;
      const auto self = shared_from_this();
      connection_->Chunked(
          call_, streams, *reply_.mutable_result(), *ticket_.context,
          [self](absl::Status status) { self->OnRpcEnded(std::move(status)); },
          [self] {
            // The server may still be ending the first attempt.
            self->Doubt(absl::UnavailableError("the call could not be split"));
            self->Send();
          });
    } else if (auto idle = connection_->TakeIdleStream(waiter_)) {
      SendOn(std::move(idle), /*was_idle=*/true);
    } else {
      SendOn(connection_->OpenStream(waiter_), /*was_idle=*/false);
    }
  }

  // False if the call has yet to be sent.
  bool SendByMailbox(const std::string& server) {
    if (target_.caches.empty()) return false;
    std::optional<absl::Status> status =
        target_.transport->mailboxes().TryCall(call_, server, reply_, *ticket_.context);
    if (!status) return false;
    const bool answered = status->ok();
    status->Update({static_cast<absl::StatusCode>(reply_.code()), reply_.message()});
    OnOutcome(*std::move(status), answered);
    return true;
  }

  void SendOn(std::unique_ptr<StepStream> stream, bool was_idle) {
    stream_ = std::move(stream);
    ticket_.context->NoteRequestId(stream_->request_id());
    stream_->Exchange(call_, reply_, *ticket_.context,
                      [self = shared_from_this(), was_idle](absl::Status status, bool reusable) {
                        self->OnExchanged(std::move(status), reusable, was_idle);
                      });
  }

  void OnExchanged(absl::Status status, bool reusable, bool was_idle) {
    if (reusable) connection_->KeepIdleStream(waiter_, std::move(stream_));
    stream_ = nullptr;
    if (status.ok()) {
      OnOutcome({static_cast<absl::StatusCode>(reply_.code()), reply_.message()},
                /*answered=*/true);
      return;
    }
    if (was_idle && ticket_.context->Check().ok()) {
      Doubt(status);
      // The stream may have been dead before this call. If not, the change number prevents a
      // duplicate.
      SendOn(connection_->OpenStream(waiter_), /*was_idle=*/false);
    } else {
      OnRpcEnded(std::move(status));
    }
  }

  void OnRpcEnded(absl::Status status) {
    const bool answered = ticket_.context->outcome_is_servers() || IsTransientRefusal(status);
    // gRPC gives RESOURCE_EXHAUSTED for a reply that is too large, and a proxy anything.
    if (!claimed_.empty() && IsRefusal(status) && ticket_.context->outcome_is_foreign()) {
      status = UnknownOutcome(absl::StrCat("gRPC or a proxy gave ", status.ToString()));
    }
    OnOutcome(std::move(status), answered);
  }

  void OnOutcome(absl::Status status, bool answered) {
    if (status.ok() && static_cast<int>(reply_.result().operation_case()) !=
                           static_cast<int>(call_.operation_case())) {
      status = absl::InternalError("reply: it has no result of the operation that was called");
    }
    if (status.ok() && SaysDraining(reply_.result())) {
      for (const std::shared_ptr<CacheState>& cache : target_.caches) cache->draining = true;
    }
    if (status.ok()) {
      for (CacheState* cache : claimed_) {
        ++cache->change;
        cache->in_doubt = false;
      }
    } else if (!IsRefusal(status)) {
      Doubt(status);
    } else if (absl::IsAborted(status) && !claimed_.empty()) {
      conflict_ = std::move(status);
      infos_.clear();
      waiter_ = Waiter::kGrpc;
      DescribeNext();
      return;
    }
    status.ok() ? End(std::move(status)) : OnFailure(std::move(status), answered);
  }

  void OnFailure(absl::Status failure, bool answered) {
    waiter_ = Waiter::kGrpc;
    resumer_.Review(std::move(failure), answered, *ticket_.context,
                    [self = shared_from_this()](bool moved, absl::Status status) {
                      moved ? self->Send() : self->EndOrRetry(std::move(status));
                    });
  }

  void EndOrRetry(absl::Status status) {
    const auto resume = [self = shared_from_this()](const absl::Status& ready) {
      ready.ok() ? self->Send() : self->End(ready);
    };
    if (ticket_.context->RetryLater(status, resume)) return;
    if (IsTransientRefusal(status) && !unanswered_.ok()) {
      status = UnknownOutcome(
          absl::StrCat(unanswered_.message(), "; a later one got ", status.ToString()));
    }
    End(resumer_.Explain(std::move(status)));
  }

  void DescribeNext() {
    const v1::CacheRequest& name = claimed_[infos_.size()]->name;
    connection_->Unary(
        kDescribeCacheMethod, name, infos_.emplace_back(), *ticket_.context,
        [self = shared_from_this()](const absl::Status& status) { self->OnDescribed(status); });
  }

  void OnDescribed(const absl::Status& status) {
    if (!status.ok()) {
      OnFailure(InDoubt() ? status : conflict_, ticket_.context->outcome_is_servers());
    } else if (infos_.size() < claimed_.size()) {
      DescribeNext();
    } else if (number_taken_ && follows_doubt_) {
      Adopt(absl::AbortedError(absl::StrCat(
          "an earlier call, whose outcome was unknown, did take effect, and this call differs from "
          "it, so it changed nothing (",
          conflict_.message(), ")")));
    } else if (number_taken_ || !InDoubt()) {
      Adopt(conflict_);
    } else {
      SendAgain();
    }
  }

  void SendAgain() {
    // If the earlier attempt ended between the refusal and the description, this call may yet be
    // its repeat. Only a refusal that comes after the number was seen taken says that it is not.
    for (size_t i = 0; i < claimed_.size(); ++i) {
      if (!infos_[i].busy() && infos_[i].change() > claimed_[i]->change) number_taken_ = true;
    }
    RunAfter(number_taken_ ? absl::ZeroDuration() : pause_, [self = shared_from_this()] {
      self->pause_ = std::min(2 * self->pause_, kMaxPause);
      const absl::Status status = self->ticket_.context->Check();
      status.ok() ? self->Send() : self->End(status);
    });
  }

  void Adopt(absl::Status status) {
    for (size_t i = 0; i < claimed_.size(); ++i) {
      if (infos_[i].change() <= claimed_[i]->change) continue;
      claimed_[i]->change = infos_[i].change();
      claimed_[i]->in_doubt = false;
    }
    End(std::move(status));
  }

  void Doubt(const absl::Status& why) {
    if (!claimed_.empty()) unanswered_ = why;
    for (CacheState* cache : claimed_) cache->in_doubt = true;
  }
  bool InDoubt() const { return std::ranges::any_of(claimed_, &CacheState::in_doubt); }

  void Release() {
    for (CacheState* cache : std::exchange(claimed_, {})) cache->claimed = false;
  }

  // The callback may start the next change at once.
  void End(absl::Status status) {
    Release();
    target_.caches.clear();
    ticket_.finish(std::move(status));
  }

  Target target_;
  Resumer resumer_{*target_.transport, target_.caches};
  v1::Call call_;
  // kCaller only while the call is on its caller's thread.
  Waiter waiter_;
  Transport::Ticket ticket_;
  Connection* connection_ = nullptr;
  // All the caches if the call changes them, and else none.
  std::vector<CacheState*> claimed_;
  // Whether an earlier call left any of them in doubt.
  bool follows_doubt_ = false;
  std::unique_ptr<StepStream> stream_;
  v1::StepReply reply_;
  // How the latest attempt at a change that got no answer ended.
  absl::Status unanswered_;

  // The last ABORTED, and the caches as they were after it.
  absl::Status conflict_;
  std::vector<v1::CacheInfo> infos_;
  bool number_taken_ = false;
  absl::Duration pause_ = kMinPause;
};

}  // namespace

absl::Status MovedFromError() { return absl::InvalidArgumentError("the cache was moved from"); }

CallHandle StartCacheCall(Target target, v1::Call call, Waiter waiter, Callback<v1::Result> done,
                          const CallOptions& options) {
  if (target.transport == nullptr) {
    RunAfter(absl::ZeroDuration(), [done = std::make_shared<Callback<v1::Result>>(
                                        std::move(done))] { (*done)(MovedFromError()); });
    return {};
  }
  return std::make_shared<CacheCall>(std::move(target), std::move(call), waiter)
      ->Start(std::move(done), options);
}

}  // namespace attnd::client_internal
