// The calls of a Cache and of a Client on saved contexts.
#include <algorithm>
#include <functional>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "attnd/client.h"
#include "client/cpp/cache_call.h"
#include "client/cpp/operations.h"
#include "client/cpp/resumer.h"
#include "client/cpp/shared_deadline.h"

namespace attnd {
namespace {

// A save that was refused after this long has filled the disk, which each retry would do again.
constexpr absl::Duration kLongSave = absl::Seconds(1);
// For the replica that holds a context. It may have gone without closing its connections.
constexpr absl::Duration kHolderTime = absl::Seconds(2);

// gRPC would refuse it with a status that is retried.
absl::Status CheckOneMessage(const google::protobuf::Message& request) {
  const size_t bytes = request.ByteSizeLong();
  if (std::cmp_less_equal(bytes, client_internal::kMaxMessageBytes)) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      "the request has ", bytes, " bytes, but the most is ", client_internal::kMaxMessageBytes));
}

// Sets `asked` to the address that opened it.
template <typename Request>
absl::StatusOr<v1::OpenedContext> OpenAtHolder(client_internal::Transport& transport,
                                               const char* method, Request request,
                                               const CallOptions& options, std::string& asked) {
  ABSL_RETURN_IF_ERROR(CheckOneMessage(request));
  const client_internal::SharedDeadline time(options);
  const auto ask = [&](const std::string& address, v1::Routing routing, const CallOptions& within,
                       auto review) {
    request.set_routing(routing);
    return client_internal::CallUnary<v1::OpenedContext>(transport, asked = address, method,
                                                         request, within, review);
  };
  auto reply = ask(transport.address(), v1::ROUTING_PREFER_HOLDER, time.left(), std::identity());
  if (!reply.ok() || reply->holder().empty()) return reply;
  CallOptions briefly = time.left();
  briefly.timeout = std::min(briefly.timeout / 2, kHolderTime);
  reply = ask(reply->holder(), v1::ROUTING_UNLESS_BUSY, briefly, [](const absl::Status& status) {
    return status.ok() ? status : absl::AbortedError("not to be retried there");
  });
  if (reply.ok()) return reply;
  return ask(transport.address(), v1::ROUTING_HERE, time.left(), std::identity());
}

}  // namespace

absl::StatusOr<v1::ContextInfo> Cache::Save(v1::SaveContextRequest request,
                                            const CallOptions& options) const {
  if (state_ == nullptr) return client_internal::MovedFromError();
  if (!request.cache().empty() || request.has_change()) {
    return absl::InvalidArgumentError(
        "the request has `cache` or `change` set, but this call fills them in");
  }
  const client_internal::SharedDeadline time(options);
  request.set_cache(state_->name.id());
  // With this, the server knows a repeat of the save even if the cache has gone since.
  request.set_change(state_->change);
  ABSL_RETURN_IF_ERROR(CheckOneMessage(request));
  if (state_->in_doubt) {
    ABSL_ASSIGN_OR_RETURN(const v1::CacheInfo info, Describe(options));
    request.set_change(info.change());
  }
  absl::Status refusal;
  absl::Time last_ended = absl::Now();
  absl::StatusOr<v1::ContextInfo> saved = client_internal::CallOnCache<v1::ContextInfo>(
      state_, "/attnd.v1.Attnd/SaveContext", request, time.left(), [&](absl::Status status) {
        const absl::Time previous = std::exchange(last_ended, absl::Now());
        if (absl::IsResourceExhausted(status) && last_ended - previous > kLongSave) {
          std::swap(status, refusal);
        }
        return status;
      });
  ABSL_RETURN_IF_ERROR(refusal);
  return saved;
}

template <typename Request>
absl::StatusOr<OpenedContext> Client::OpenFromContext(const char* method, const Request& request,
                                                      const CallOptions& options) {
  std::string asked;
  ABSL_ASSIGN_OR_RETURN(v1::OpenedContext reply,
                        OpenAtHolder(*transport_, method, request, options, asked));
  return OpenedContext{.cache = Cache(std::make_shared<client_internal::CacheState>(
                           transport_, asked, reply.cache())),
                       .length = reply.length(),
                       .context = std::move(*reply.mutable_context()),
                       .client_state = std::move(*reply.mutable_client_state())};
}

absl::StatusOr<OpenedContext> Client::OpenContext(const std::string& name,
                                                  const CallOptions& options) {
  v1::OpenContextRequest request;
  request.set_name(name);
  return OpenFromContext("/attnd.v1.Attnd/OpenContext", request, options);
}

absl::StatusOr<OpenedContext> Client::OpenPrefix(const v1::OpenPrefixRequest& request,
                                                 const CallOptions& options) {
  return OpenFromContext("/attnd.v1.Attnd/OpenPrefix", request, options);
}

absl::StatusOr<std::vector<v1::ContextInfo>> Client::ListContexts(const CallOptions& options) {
  const client_internal::SharedDeadline time(options);
  std::vector<v1::ContextInfo> contexts;
  for (v1::ListContextsRequest request;; request.set_after(contexts.back().name())) {
    ABSL_ASSIGN_OR_RETURN(const v1::ListContextsReply page,
                          client_internal::CallUnary<v1::ListContextsReply>(
                              *transport_, transport_->address(), "/attnd.v1.Attnd/ListContexts",
                              request, time.left()));
    contexts.insert(contexts.end(), page.contexts().begin(), page.contexts().end());
    if (!page.more() || page.contexts().empty()) return contexts;
  }
}

absl::Status Client::DeleteContext(const std::string& name, const CallOptions& options) {
  v1::DeleteContextRequest request;
  request.set_name(name);
  ABSL_RETURN_IF_ERROR(CheckOneMessage(request));
  // An attempt that got no answer may have removed it.
  bool in_doubt = false;
  const auto review = [&](absl::Status status) {
    in_doubt = in_doubt || absl::IsUnavailable(status);
    if (in_doubt && absl::IsNotFound(status)) status = absl::OkStatus();
    return status;
  };
  return client_internal::CallUnary<v1::DeleteContextReply>(*transport_, transport_->address(),
                                                            "/attnd.v1.Attnd/DeleteContext",
                                                            request, options, review)
      .status();
}

}  // namespace attnd
