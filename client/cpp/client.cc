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
using client_internal::CallContext;
using client_internal::CallUnary;
using client_internal::Finish;
using client_internal::kAttention;
using client_internal::kGatedDelta;
using client_internal::kSoftmax;
using client_internal::Operation;
using client_internal::Transport;
using client_internal::Waiter;

struct StatelessCall {
  v1::Call call;
  v1::StepReply reply;
  // kCaller only while the call is on its caller's thread.
  Waiter waiter = Waiter::kGrpc;
};

template <typename Request, typename Reply>
void Send(Transport& transport, const Operation<Request, Reply>& operation, StatelessCall& sent,
          CallContext& context, const Finish& finish) {
  auto& [call, reply, waiter] = sent;
  if (std::exchange(waiter, Waiter::kGrpc) == Waiter::kCaller) {
    if (auto status = transport.mailboxes().TryCall(call, /*server=*/"", reply, context)) {
      status->Update({static_cast<absl::StatusCode>(reply.code()), reply.message()});
      return finish(*std::move(status));
    }
  }
  client_internal::Connection& connection = transport.To(transport.address());
  v1::Result& result = *reply.mutable_result();
  if (const size_t streams = connection.StreamsFor(call); streams > 0) {
    connection.Chunked(call, streams, result, context, finish,
                       [&, finish] { Send(transport, operation, sent, context, finish); });
  } else {
    connection.Unary(operation.method, *(call.*operation.request_in)(),
                     *(result.*operation.reply_in)(), context, finish);
  }
}

template <typename Request, typename Reply>
CallHandle Start(Transport& transport, const Operation<Request, Reply>& operation, Request request,
                 Callback<Reply> done, const CallOptions& options, Waiter waiter = Waiter::kGrpc) {
  const auto sent = std::make_shared<StatelessCall>();
  *(sent->call.*operation.request_in)() = std::move(request);
  sent->waiter = waiter;
  return transport.CallWithRetries(
      options,
      [&transport, &operation, sent](CallContext& context, const Finish& finish) {
        Send(transport, operation, *sent, context, finish);
      },
      [&operation, sent, done = std::move(done)](const absl::Status& status) mutable {
        if (!status.ok()) return done(status);
        done(std::move(*(sent->reply.mutable_result()->*operation.reply_in)()));
      });
}

template <typename Request, typename Reply>
absl::StatusOr<Reply> StartAndWait(Transport& transport, const Operation<Request, Reply>& operation,
                                   Request request, const CallOptions& options) {
  return Await<Reply>([&](Callback<Reply> done) {
    Start(transport, operation, std::move(request), std::move(done), options, Waiter::kCaller);
  });
}

}  // namespace

Client::Client(const ClientOptions& options) : transport_(std::make_shared<Transport>(options)) {}

Client::~Client() { transport_->Close(); }

absl::Status Client::status() const { return transport_->status(); }

absl::StatusOr<v1::AttentionReply> Client::Attention(v1::AttentionRequest request,
                                                     const CallOptions& options) {
  return StartAndWait(*transport_, kAttention, std::move(request), options);
}

CallHandle Client::AttentionAsync(v1::AttentionRequest request, Callback<v1::AttentionReply> done,
                                  const CallOptions& options) {
  return Start(*transport_, kAttention, std::move(request), std::move(done), options);
}

absl::StatusOr<v1::SoftmaxReply> Client::Softmax(v1::SoftmaxRequest request,
                                                 const CallOptions& options) {
  return StartAndWait(*transport_, kSoftmax, std::move(request), options);
}

CallHandle Client::SoftmaxAsync(v1::SoftmaxRequest request, Callback<v1::SoftmaxReply> done,
                                const CallOptions& options) {
  return Start(*transport_, kSoftmax, std::move(request), std::move(done), options);
}

absl::StatusOr<v1::GatedDeltaReply> Client::GatedDelta(v1::GatedDeltaRequest request,
                                                       const CallOptions& options) {
  return StartAndWait(*transport_, kGatedDelta, std::move(request), options);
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
  ABSL_RETURN_IF_ERROR(transport_->status());
  ABSL_ASSIGN_OR_RETURN(
      auto state, client_internal::RegionState::Open(socket, transport_->authorization(), bytes,
                                                     /*mailbox=*/false, options.timeout));
  state->transport = transport_;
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
