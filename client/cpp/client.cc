#include "attnd/client.h"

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

double AttentionReplyBytes(const v1::AttentionRequest& request) {
  if (request.v().shape().empty()) return 0;
  double rows = 1;
  for (int axis = 0; axis + 1 < request.q().shape_size(); ++axis) {
    rows *= static_cast<double>(request.q().shape(axis));
  }
  const auto value_size = static_cast<double>(*request.v().shape().rbegin());
  const int element_bytes = request.q().dtype() == v1::DTYPE_FLOAT32 ? 4 : 2;
  return rows * (value_size * element_bytes + (request.return_lse() ? 4 : 0));
}

constexpr Operation<v1::AttentionRequest, v1::AttentionReply> kAttention = {
    "/attnd.v1.Attnd/Attention", &v1::Call::mutable_attention, &v1::Result::mutable_attention,
    AttentionReplyBytes};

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

absl::StatusOr<v1::InfoReply> Client::Info(const CallOptions& options) {
  return Await<v1::InfoReply>([&](auto done) {
    StartUnary(*transport_, "/attnd.v1.Attnd/Info", v1::InfoRequest(), std::move(done), options);
  });
}

}  // namespace attnd
