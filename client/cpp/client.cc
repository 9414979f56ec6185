#include "attnd/client.h"

#include <utility>

#include "absl/status/status_macros.h"
#include "client/cpp/cache_call.h"
#include "client/cpp/operations.h"
#include "client/cpp/region_state.h"
#include "client/cpp/transport.h"

namespace attnd {
namespace {

using client_internal::Await;
using client_internal::CacheState;
using client_internal::CallUnary;
using client_internal::kAttention;
using client_internal::kGatedDelta;
using client_internal::kSoftmax;
using client_internal::Transport;

template <typename Request, typename Reply>
CallHandle Start(Transport& transport, const client_internal::Operation<Request, Reply>& operation,
                 Request request, Callback<Reply> done, const CallOptions& options) {
  const auto messages = std::make_shared<std::pair<v1::Call, v1::Result>>();
  *(messages->first.*operation.request_in)() = std::move(request);
  return transport.CallWithRetries(
      options,
      [&transport, &operation, messages](client_internal::CallContext& context,
                                         client_internal::Finish finish) {
        auto& [call, result] = *messages;
        client_internal::Connection& connection = transport.To(transport.address());
        if (client_internal::FitsInMessages(call)) {
          connection.Unary(operation.method, *(call.*operation.request_in)(),
                           *(result.*operation.reply_in)(), context, std::move(finish));
        } else {
          connection.Chunked(call, result, context, std::move(finish));
        }
      },
      [&operation, messages, done = std::move(done)](const absl::Status& status) mutable {
        if (!status.ok()) return done(status);
        done(std::move(*(messages->second.*operation.reply_in)()));
      });
}

}  // namespace

Client::Client(const ClientOptions& options) : transport_(std::make_shared<Transport>(options)) {}

Client::~Client() { transport_->Close(); }

absl::Status Client::status() const { return transport_->status(); }

absl::StatusOr<v1::AttentionReply> Client::Attention(v1::AttentionRequest request,
                                                     const CallOptions& options) {
  return Await<v1::AttentionReply>([&](Callback<v1::AttentionReply> done) {
    AttentionAsync(std::move(request), std::move(done), options);
  });
}

CallHandle Client::AttentionAsync(v1::AttentionRequest request, Callback<v1::AttentionReply> done,
                                  const CallOptions& options) {
  return Start(*transport_, kAttention, std::move(request), std::move(done), options);
}

absl::StatusOr<v1::SoftmaxReply> Client::Softmax(v1::SoftmaxRequest request,
                                                 const CallOptions& options) {
  return Await<v1::SoftmaxReply>([&](Callback<v1::SoftmaxReply> done) {
    SoftmaxAsync(std::move(request), std::move(done), options);
  });
}

CallHandle Client::SoftmaxAsync(v1::SoftmaxRequest request, Callback<v1::SoftmaxReply> done,
                                const CallOptions& options) {
  return Start(*transport_, kSoftmax, std::move(request), std::move(done), options);
}

absl::StatusOr<v1::GatedDeltaReply> Client::GatedDelta(v1::GatedDeltaRequest request,
                                                       const CallOptions& options) {
  return Await<v1::GatedDeltaReply>([&](Callback<v1::GatedDeltaReply> done) {
    GatedDeltaAsync(std::move(request), std::move(done), options);
  });
}

CallHandle Client::GatedDeltaAsync(v1::GatedDeltaRequest request,
                                   Callback<v1::GatedDeltaReply> done, const CallOptions& options) {
  return Start(*transport_, kGatedDelta, std::move(request), std::move(done), options);
}

absl::StatusOr<Cache> Client::OpenCache(const v1::OpenCacheRequest& request,
                                        const CallOptions& options) {
  ABSL_ASSIGN_OR_RETURN(
      const v1::CacheInfo info,
      CallUnary<v1::CacheInfo>(*transport_, transport_->address(),
                               client_internal::kOpenCacheMethod, request, options));
  return Cache(std::make_shared<CacheState>(transport_, transport_->address(), info));
}

absl::StatusOr<v1::AttentionReply> Client::Attention(absl::Span<Cache* const> caches, int32_t layer,
                                                     v1::AttentionRequest request,
                                                     const CallOptions& options) {
  return Step(kAttention, {transport_.get(), StatesOf(caches), layer}, std::move(request), options);
}

CallHandle Client::AttentionAsync(absl::Span<Cache* const> caches, int32_t layer,
                                  v1::AttentionRequest request, Callback<v1::AttentionReply> done,
                                  const CallOptions& options) {
  return StartStep(kAttention, {transport_.get(), StatesOf(caches), layer}, std::move(request),
                   std::move(done), options);
}

absl::StatusOr<v1::GatedDeltaReply> Client::GatedDelta(absl::Span<Cache* const> caches,
                                                       int32_t layer, v1::GatedDeltaRequest request,
                                                       const CallOptions& options) {
  return Step(kGatedDelta, {transport_.get(), StatesOf(caches), layer}, std::move(request),
              options);
}

CallHandle Client::GatedDeltaAsync(absl::Span<Cache* const> caches, int32_t layer,
                                   v1::GatedDeltaRequest request,
                                   Callback<v1::GatedDeltaReply> done, const CallOptions& options) {
  return StartStep(kGatedDelta, {transport_.get(), StatesOf(caches), layer}, std::move(request),
                   std::move(done), options);
}

absl::StatusOr<Region> Client::OpenRegion(const std::string& socket, size_t bytes,
                                          const CallOptions& options) {
  ABSL_ASSIGN_OR_RETURN(
      auto state, client_internal::RegionState::Open(transport_, socket, bytes, options.timeout));
  return Region(std::move(state));
}

absl::StatusOr<v1::InfoReply> Client::Info(const CallOptions& options) {
  return CallUnary<v1::InfoReply>(*transport_, transport_->address(), client_internal::kInfoMethod,
                                  v1::InfoRequest(), options);
}

std::vector<std::shared_ptr<CacheState>> Client::StatesOf(absl::Span<Cache* const> caches) {
  std::vector<std::shared_ptr<CacheState>> states;
  states.reserve(caches.size());
  for (const Cache* cache : caches) states.push_back(cache == nullptr ? nullptr : cache->state_);
  return states;
}

}  // namespace attnd
