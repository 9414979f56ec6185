#include "server/rpc/native/context_calls.h"

#include <algorithm>
#include <type_traits>

#include "absl/time/clock.h"
#include "attnd/v1/context.pb.h"
#include "server/rpc/messages/cache_messages.h"

namespace attnd::rpc {
namespace {

// A reader takes some milliseconds, so a queue this slow means that the store does not answer.
constexpr absl::Duration kMaxReaderWait = absl::Seconds(10);

void EncodeSummary(const contexts::Summary& summary, v1::ContextInfo& info) {
  info.set_name(summary.name);
  info.set_model(summary.model);
  info.set_length(summary.length);
  info.set_bytes(summary.bytes);
  info.set_metadata(summary.metadata);
  info.set_saved_at(absl::ToDoubleSeconds(summary.saved_at - absl::UnixEpoch()));
  info.set_whole_only(summary.whole_only);
}

absl::Status EncodeOpened(UnaryCall& call, absl::StatusOr<contexts::Opened> opened,
                          const std::string& advertised, v1::OpenedContext& reply) {
  ABSL_RETURN_IF_ERROR(opened.status());
  reply.set_holder(opened->holder);
  if (!opened->holder.empty()) return absl::OkStatus();
  if (absl::Status sendable = call.abandoned() ? absl::CancelledError()
                                               : call.CountReply(std::ssize(opened->client_state));
      !sendable.ok()) {
    call.backend().caches.Close(opened->cache.id, call.caller()).IgnoreError();
    return sendable;
  }
  EncodeInfo(opened->cache, *reply.mutable_cache());
  reply.mutable_cache()->set_address(advertised);
  reply.mutable_cache()->set_draining(call.engine().draining());
  reply.set_length(opened->length);
  if (opened->context) EncodeSummary(*opened->context, *reply.mutable_context());
  reply.set_client_state(std::move(opened->client_state));
  return absl::OkStatus();
}

absl::Status EncodeWhereabouts(const absl::StatusOr<contexts::Whereabouts>& found,
                               v1::ResumeCacheReply& reply) {
  ABSL_RETURN_IF_ERROR(found.status());
  reply.set_address(found->server.address);
  reply.set_server(found->server.instance);
  reply.set_moving(found->moving);
  return absl::OkStatus();
}

bool IsBusy(ops::Backend& backend) {
  const auto is_half_full = [](const store::PoolUsage& pool) {
    return 2 * pool.unsaved.used_bytes > pool.unsaved.bytes;
  };
  return backend.engine.load().queued_requests > 0 ||
         std::ranges::all_of(backend.caches.Usage(), is_half_full);
}

absl::StatusOr<contexts::Routing> DecodeRouting(UnaryCall& call, v1::Routing routing) {
  if (routing == v1::ROUTING_UNLESS_BUSY && IsBusy(call.backend())) {
    return absl::ResourceExhaustedError("this replica is busy; open the context on another");
  }
  return routing == v1::ROUTING_PREFER_HOLDER ? contexts::Routing::kPreferHolder
                                              : contexts::Routing::kHere;
}

contexts::SaveRequest DecodeSave(const v1::SaveContextRequest& request) {
  return {.cache = request.cache(),
          .change = request.has_change() ? std::optional(request.change()) : std::nullopt,
          .name = request.name(),
          .model = request.model(),
          .tokens = request.tokens(),
          .metadata = request.metadata(),
          .replace = request.replace(),
          .client_state = request.client_state(),
          .whole_only = request.whole_only()};
}

}  // namespace

void ContextCalls::Queue(UnaryCall& call, const auto& request, auto& reply,
                         engine::TaskQueue& threads, auto handle) {
  CountPending(1);
  const absl::Time stale =
      &threads == &readers_ ? absl::Now() + kMaxReaderWait : absl::InfiniteFuture();
  const auto bytes = static_cast<int64_t>(request.ByteSizeLong());
  const absl::Status queued = call.RunOn(threads, bytes, [=, this, &call, &request, &reply] {
    const contexts::User user = {tokens_->OwnerName(call.caller().token), call.caller()};
    if (call.abandoned()) {
      call.Answer(absl::CancelledError());
    } else if (absl::Now() > stale) {
      call.Answer(absl::UnavailableError("the calls before this one are waiting for --data"));
    } else {
      call.Answer(handle(call, user, request, reply));
    }
    CountPending(-1);
  });
  if (queued.ok()) return;
  CountPending(-1);
  call.Answer(queued);
}

void ContextCalls::AddResume(GuardedService& service) {
  service.AddUnary<v1::ResumeCacheRequest, v1::ResumeCacheReply>(
      "ResumeCache", [this](UnaryCall& call, const auto& request, auto& reply) {
        contexts::HandOver& hand_over = contexts_->hand_over();
        if (const auto here = hand_over.FindHere(call.caller(), request.id(), request.change())) {
          return call.Answer(EncodeWhereabouts(*here, reply));
        }
        // A server that stops takes nothing up.
        if (!call.engine().ready()) {
          reply.set_moving(true);
          return call.Answer(hands_over_ ? absl::OkStatus() : Stopping());
        }
        if (!refusal_.ok()) {
          return call.Answer(call.backend().caches.Describe(request.id(), call.caller()).status());
        }
        Queue(call, request, reply, readers_,
              [&hand_over](UnaryCall&, const contexts::User& user, const auto& asked, auto& found) {
                return EncodeWhereabouts(hand_over.Resume(user, asked.id(), asked.change()), found);
              });
      });
}

template <typename Request, typename Reply>
void ContextCalls::Add(GuardedService& service, std::string_view method, engine::TaskQueue& threads,
                       auto handle) {
  // With tokens, it may be as large as one with tensors.
  constexpr bool kMayBeLarge = requires(Request request) { request.tokens(); };
  service.AddUnary<Request, Reply>(
      method,
      [this, &threads, handle](UnaryCall& call, const Request& request, Reply& reply) {
        if (!refusal_.ok()) return call.Answer(refusal_);
        // While the server drains, saving is how a cache outlives it.
        if (!std::is_same_v<Request, v1::SaveContextRequest> && !call.engine().ready()) {
          return call.Answer(Stopping());
        }
        Queue(call, request, reply, threads, handle);
      },
      kMayBeLarge ? Wait::kRequest : Wait::kSmallRequest);
}

void ContextCalls::AddTo(GuardedService& service) {
  using contexts::User;
  AddResume(service);
  Add<v1::SaveContextRequest, v1::ContextInfo>(
      service, "SaveContext", writers_,
      [this](UnaryCall& call, const User& user, const auto& request, auto& reply) {
        const auto saved =
            contexts_->Save(user, DecodeSave(request), [&call] { return call.abandoned(); });
        if (saved.ok()) EncodeSummary(*saved, reply);
        return saved.status();
      });
  Add<v1::OpenContextRequest, v1::OpenedContext>(
      service, "OpenContext", readers_,
      [this](UnaryCall& call, const User& user, const auto& request, auto& reply) {
        const auto routing = DecodeRouting(call, request.routing());
        if (!routing.ok()) return routing.status();
        return EncodeOpened(call, contexts_->Open(user, request.name(), *routing), advertised_,
                            reply);
      });
  Add<v1::OpenPrefixRequest, v1::OpenedContext>(
      service, "OpenPrefix", readers_,
      [this](UnaryCall& call, const User& user, const auto& request, auto& reply) {
        const contexts::PrefixRequest decoded = {request.model(),        request.tokens(),
                                                 request.leave_tokens(), request.keep_layers(),
                                                 request.keep_tokens(),  request.key_bits(),
                                                 request.value_bits()};
        const auto routing = DecodeRouting(call, request.routing());
        if (!routing.ok()) return routing.status();
        return EncodeOpened(call, contexts_->OpenPrefix(user, decoded, *routing), advertised_,
                            reply);
      });
  Add<v1::ListContextsRequest, v1::ListContextsReply>(
      service, "ListContexts", readers_,
      [this](UnaryCall& call, const User& user, const auto& request, auto& reply) {
        const absl::StatusOr<contexts::Listing> listing = contexts_->List(user, request.after());
        if (!listing.ok()) return listing.status();
        for (const auto& summary : listing->contexts) EncodeSummary(summary, *reply.add_contexts());
        reply.set_more(listing->more);
        reply.set_count(listing->count);
        reply.set_saved_bytes(listing->saved_bytes);
        return call.CountReply(static_cast<int64_t>(reply.ByteSizeLong()));
      });
  Add<v1::DeleteContextRequest, v1::DeleteContextReply>(
      service, "DeleteContext", writers_,
      [this](UnaryCall& /*call*/, const User& user, const auto& request, auto& /*reply*/) {
        return contexts_->Delete(user, request.name());
      });
}

void ContextCalls::CountPending(int change) {
  const std::scoped_lock lock(mutex_);
  pending_ += change;
  if (pending_ == 0) idle_.notify_all();
}

void ContextCalls::WaitUntilIdle() {
  std::unique_lock lock(mutex_);
  idle_.wait(lock, [this] { return pending_ == 0; });
}

}  // namespace attnd::rpc
