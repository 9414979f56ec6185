#include "tests/support/raw_client.h"

#include <algorithm>
#include <utility>

#include "grpcpp/generic/generic_stub_callback.h"
#include "grpcpp/impl/proto_utils.h"
#include "tests/support/channel.h"
#include "tests/support/test_server.h"

namespace attnd::testing {
namespace {

using google::protobuf::Message;

template <typename Reply>
RawCall<Reply> StartUnary(const std::shared_ptr<grpc::Channel>& channel, const std::string& method,
                          const Message& request) {
  struct Parts {
    grpc::ClientContext context;
    std::unique_ptr<Message> request;
    Reply reply;
    std::promise<absl::StatusOr<Reply>> promise;
  };
  const auto parts = std::make_shared<Parts>();
  // Errors quote it, and with one for all calls they can be compared whole.
  parts->context.AddMetadata("x-request-id", "raw");
  parts->request.reset(request.New());
  parts->request->CopyFrom(request);
  RawCall<Reply> call{.cancel = [parts] { parts->context.TryCancel(); },
                      .answer = parts->promise.get_future()};
  grpc::TemplatedGenericStubCallback<Message, Message>(channel).UnaryCall(
      &parts->context, "/attnd.v1.Attnd/" + method, {}, parts->request.get(), &parts->reply,
      [parts](const grpc::Status& status) {
        if (!status.ok()) return parts->promise.set_value(ToStatus(status));
        parts->promise.set_value(std::move(parts->reply));
      });
  return call;
}

v1::CacheRequest Naming(const RawCache& cache) {
  v1::CacheRequest request;
  request.set_id(cache.id);
  return request;
}

}  // namespace

RawClient::RawClient(const Server& server) : channel_(ChannelTo(server, 64 << 20)) {}

RawCall<v1::AttentionReply> RawClient::Start(const v1::AttentionRequest& request) {
  return StartUnary<v1::AttentionReply>(channel_, "Attention", request);
}

RawCall<v1::GatedDeltaReply> RawClient::Start(const v1::GatedDeltaRequest& request) {
  return StartUnary<v1::GatedDeltaReply>(channel_, "GatedDelta", request);
}

RawCall<v1::WriteCacheReply> RawClient::Start(const v1::WriteCacheRequest& request) {
  return StartUnary<v1::WriteCacheReply>(channel_, "WriteCache", request);
}

RawCall<v1::ReadCacheReply> RawClient::Start(const v1::ReadCacheRequest& request) {
  return StartUnary<v1::ReadCacheReply>(channel_, "ReadCache", request);
}

RawCall<v1::TruncateCacheReply> RawClient::Start(const v1::TruncateCacheRequest& request) {
  return StartUnary<v1::TruncateCacheReply>(channel_, "TruncateCache", request);
}

RawCall<v1::SelectCacheReply> RawClient::Start(const v1::SelectCacheRequest& request) {
  return StartUnary<v1::SelectCacheReply>(channel_, "SelectCache", request);
}

RawCall<v1::CacheInfo> RawClient::Start(const v1::OpenCacheRequest& request) {
  return StartUnary<v1::CacheInfo>(channel_, "OpenCache", request);
}

RawCall<v1::ContextInfo> RawClient::Start(const v1::SaveContextRequest& request) {
  return StartUnary<v1::ContextInfo>(channel_, "SaveContext", request);
}

RawCall<v1::DeleteContextReply> RawClient::Start(const v1::DeleteContextRequest& request) {
  return StartUnary<v1::DeleteContextReply>(channel_, "DeleteContext", request);
}

absl::StatusOr<RawCache*> RawClient::OpenContext(const std::string& name) {
  v1::OpenContextRequest request;
  request.set_name(name);
  const auto opened = StartUnary<v1::OpenedContext>(channel_, "OpenContext", request).answer.get();
  if (!opened.ok()) return opened.status();
  return &caches_.emplace_back(opened->cache().id());
}

absl::StatusOr<v1::CacheInfo> RawClient::TryFork(const RawCache& cache) {
  return StartUnary<v1::CacheInfo>(channel_, "ForkCache", Naming(cache)).answer.get();
}

absl::StatusOr<v1::CacheInfo> RawClient::Describe(const RawCache& cache) {
  return StartUnary<v1::CacheInfo>(channel_, "DescribeCache", Naming(cache)).answer.get();
}

absl::Status RawClient::Close(const RawCache& cache) {
  return StartUnary<v1::CloseCacheReply>(channel_, "CloseCache", Naming(cache))
      .answer.get()
      .status();
}

absl::Status RawClient::Truncate(RawCache& cache, int32_t length, std::optional<int32_t> layer) {
  v1::TruncateCacheRequest request;
  request.add_lengths(length);
  return Call(On({&cache}, request, layer)).status();
}

absl::StatusOr<v1::ReadCacheReply> RawClient::Read(RawCache& cache, int32_t layer, bool codes) {
  v1::ReadCacheRequest request;
  request.set_codes(codes);
  return Call(On({&cache}, request, layer));
}

RawCache& RawClient::Open(const std::map<int32_t, int32_t>& keep, uint32_t key_bits,
                          uint32_t value_bits) {
  v1::OpenCacheRequest request;
  request.set_key_bits(key_bits);
  request.set_value_bits(value_bits);
  for (const auto& [layer, tokens] : keep) {
    request.add_keep_layers(layer);
    request.add_keep_tokens(tokens);
  }
  return caches_.emplace_back(Call(request).value().id());
}

RawCache& RawClient::Fork(const RawCache& cache) {
  return caches_.emplace_back(TryFork(cache).value().id());
}

v1::LayerInfo RawClient::Layer(const RawCache& cache, int32_t layer) {
  const v1::CacheInfo info = Describe(cache).value();
  const auto found = std::ranges::find(info.layers(), layer, &v1::LayerInfo::layer);
  return found == info.layers().end() ? v1::LayerInfo() : *found;
}

v1::InfoReply RawClient::Info() {
  return StartUnary<v1::InfoReply>(channel_, "Info", v1::InfoRequest()).answer.get().value();
}

int64_t RawClient::UsedBytes() {
  const v1::InfoReply info = Info();
  uint64_t bytes = 0;
  for (const v1::DeviceInfo& device : info.devices()) bytes += device.cache_bytes_used();
  return static_cast<int64_t>(bytes);
}

void RawClient::CloseAll() {
  for (const RawCache& cache : caches_) Close(cache).IgnoreError();
}

bool RawClient::CloseAllAndFindEmpty() {
  CloseAll();
  return Eventually([&] {
    return std::ranges::all_of(Info().devices(), [](const v1::DeviceInfo& device) {
      return device.caches() == 0 && device.cache_bytes_used() == 0;
    });
  });
}

}  // namespace attnd::testing
