#include "server/rpc/native/context_calls.h"

#include <type_traits>

#include "attnd/v1/context.pb.h"
#include "server/rpc/messages/cache_messages.h"

namespace attnd::rpc {
namespace {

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
        CountPending(1);
        const auto bytes = static_cast<int64_t>(request.ByteSizeLong());
        const absl::Status queued = call.RunOn(threads, bytes, [=, this, &call, &request, &reply] {
          const contexts::User user = {tokens_->OwnerName(call.caller().token), call.caller()};
          call.Answer(call.abandoned() ? absl::CancelledError()
                                       : handle(call, user, request, reply));
          CountPending(-1);
        });
        if (queued.ok()) return;
        CountPending(-1);
        call.Answer(queued);
      },
      kMayBeLarge ? Wait::kRequest : Wait::kSmallRequest);
}

void ContextCalls::AddTo(GuardedService& service) {
  using contexts::User;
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
        return EncodeOpened(call, contexts_->Open(user, request.name()), advertised_, reply);
      });
  Add<v1::OpenPrefixRequest, v1::OpenedContext>(
      service, "OpenPrefix", readers_,
      [this](UnaryCall& call, const User& user, const auto& request, auto& reply) {
        const contexts::PrefixRequest decoded = {request.model(),        request.tokens(),
                                                 request.leave_tokens(), request.keep_layers(),
                                                 request.keep_tokens(),  request.key_bits(),
                                                 request.value_bits()};
        return EncodeOpened(call, contexts_->OpenPrefix(user, decoded), advertised_, reply);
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
