#include "attnd/client.h"

#include <algorithm>
#include <cstdlib>
#include <future>

#include "client/cpp/transport.h"

namespace attnd {
namespace {

using client_internal::Transport;

// Room in a reply for all but its tensors.
constexpr double kReportBytes = 4096;

// How one operation travels: by its own RPC, or as a member of Call and Result.
template <typename Request, typename Reply>
struct Operation {
  const char* method;
  Request* (v1::Call::*request_in)();
  Reply* (v1::Result::*reply_in)();
  // The size of the reply's tensors. It is a double so that no malformed request overflows it.
  double (*reply_bytes)(const Request&);
};

// An axis counted from the right, where the last is 1. Missing axes are 1.
double Axis(const v1::Tensor& tensor, int from_right) {
  const int axis = tensor.shape_size() - from_right;
  return axis < 0 ? 1 : static_cast<double>(tensor.shape(axis));
}

double ElementBytes(const v1::Tensor& tensor) {
  return tensor.dtype() == v1::DTYPE_FLOAT32 ? 4 : 2;
}

double AttentionReplyBytes(const v1::AttentionRequest& request) {
  const v1::Tensor& q = request.q();
  return Axis(q, 4) * Axis(q, 3) * Axis(q, 2) *
         (Axis(request.v(), 1) * ElementBytes(q) + (request.return_lse() ? 4 : 0));
}

double SoftmaxReplyBytes(const v1::SoftmaxRequest& request) {
  return static_cast<double>(request.x().data().size());
}

double GatedDeltaReplyBytes(const v1::GatedDeltaRequest& request) {
  const v1::Tensor& q = request.q();
  const int head_axis = request.layout() == v1::LAYOUT_BHLD ? 3 : 2;
  const double tokens = Axis(q, 4) * Axis(q, 5 - head_axis);
  const double sequences = std::max<double>(Axis(q, 4), request.lens_size());
  const double state_heads = std::max(Axis(request.k(), head_axis), Axis(request.v(), head_axis));
  const double out_heads = std::max(Axis(q, head_axis), state_heads);
  return Axis(request.v(), 1) *
         (tokens * out_heads * ElementBytes(q) + sequences * state_heads * Axis(q, 1) * 4);
}

constexpr Operation<v1::AttentionRequest, v1::AttentionReply> kAttention = {
    "/attnd.v1.Attnd/Attention", &v1::Call::mutable_attention, &v1::Result::mutable_attention,
    AttentionReplyBytes};
constexpr Operation<v1::SoftmaxRequest, v1::SoftmaxReply> kSoftmax = {
    "/attnd.v1.Attnd/Softmax", &v1::Call::mutable_softmax, &v1::Result::mutable_softmax,
    SoftmaxReplyBytes};
constexpr Operation<v1::GatedDeltaRequest, v1::GatedDeltaReply> kGatedDelta = {
    "/attnd.v1.Attnd/GatedDelta", &v1::Call::mutable_gated_delta, &v1::Result::mutable_gated_delta,
    GatedDeltaReplyBytes};

template <typename Request, typename Reply>
CallHandle StartUnary(Transport& transport, const char* method, Request request,
                      Client::Callback<Reply> done, const CallOptions& options) {
  const auto messages = std::make_shared<std::pair<Request, Reply>>(std::move(request), Reply());
  return transport.Unary(method, messages->first, messages->second, options,
                         [messages, done = std::move(done)](const absl::Status& status) mutable {
                           if (!status.ok()) return done(status);
                           done(std::move(messages->second));
                         });
}

template <typename Request, typename Reply>
CallHandle Start(Transport& transport, const Operation<Request, Reply>& operation, Request request,
                 Client::Callback<Reply> done, const CallOptions& options) {
  if (request.ByteSizeLong() <= client_internal::kMaxMessageBytes &&
      operation.reply_bytes(request) + kReportBytes <= client_internal::kMaxMessageBytes) {
    return StartUnary(transport, operation.method, std::move(request), std::move(done), options);
  }
  v1::Call call;
  *(call.*operation.request_in)() = std::move(request);
  const auto result = std::make_shared<v1::Result>();
  return transport.Chunked(
      std::move(call), *result, options,
      [result, operation, done = std::move(done)](const absl::Status& status) mutable {
        if (!status.ok()) return done(status);
        done(std::move(*(*result.*operation.reply_in)()));
      });
}

// Gives `start` a callback, and waits for what that receives.
template <typename Reply, typename Starter>
absl::StatusOr<Reply> Await(Starter start) {
  std::promise<absl::StatusOr<Reply>> promise;
  std::future<absl::StatusOr<Reply>> future = promise.get_future();
  start(
      Client::Callback<Reply>([promise = std::move(promise)](absl::StatusOr<Reply> reply) mutable {
        promise.set_value(std::move(reply));
      }));
  return future.get();
}

std::string Address(const ClientOptions& options) {
  if (!options.address.empty()) return options.address;
  const char* address = std::getenv("ATTND_ADDRESS");
  return address != nullptr && *address != '\0' ? address : "127.0.0.1:50051";
}

}  // namespace

Client::Client(const ClientOptions& options)
    : transport_(std::make_shared<Transport>(Address(options))) {}

Client::~Client() { transport_->Close(); }

absl::StatusOr<v1::AttentionReply> Client::Attention(v1::AttentionRequest request,
                                                     const CallOptions& options) {
  return Await<v1::AttentionReply>(
      [&](auto done) { AttentionAsync(std::move(request), std::move(done), options); });
}

CallHandle Client::AttentionAsync(v1::AttentionRequest request, Callback<v1::AttentionReply> done,
                                  const CallOptions& options) {
  return Start(*transport_, kAttention, std::move(request), std::move(done), options);
}

absl::StatusOr<v1::SoftmaxReply> Client::Softmax(v1::SoftmaxRequest request,
                                                 const CallOptions& options) {
  return Await<v1::SoftmaxReply>(
      [&](auto done) { SoftmaxAsync(std::move(request), std::move(done), options); });
}

CallHandle Client::SoftmaxAsync(v1::SoftmaxRequest request, Callback<v1::SoftmaxReply> done,
                                const CallOptions& options) {
  return Start(*transport_, kSoftmax, std::move(request), std::move(done), options);
}

absl::StatusOr<v1::GatedDeltaReply> Client::GatedDelta(v1::GatedDeltaRequest request,
                                                       const CallOptions& options) {
  return Await<v1::GatedDeltaReply>(
      [&](auto done) { GatedDeltaAsync(std::move(request), std::move(done), options); });
}

CallHandle Client::GatedDeltaAsync(v1::GatedDeltaRequest request,
                                   Callback<v1::GatedDeltaReply> done, const CallOptions& options) {
  return Start(*transport_, kGatedDelta, std::move(request), std::move(done), options);
}

absl::StatusOr<v1::InfoReply> Client::Info(const CallOptions& options) {
  return Await<v1::InfoReply>([&](auto done) {
    StartUnary(*transport_, "/attnd.v1.Attnd/Info", v1::InfoRequest(), std::move(done), options);
  });
}

}  // namespace attnd
