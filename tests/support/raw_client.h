// The cache RPCs without the client library, so that a test chooses every id and change number.
#ifndef ATTND_TESTS_SUPPORT_RAW_CLIENT_H_
#define ATTND_TESTS_SUPPORT_RAW_CLIENT_H_

#include <cstdint>
#include <deque>
#include <functional>
#include <future>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "absl/status/statusor.h"
#include "attnd/v1/attnd.pb.h"
#include "server/rpc/server.h"

namespace grpc {
class Channel;
}  // namespace grpc

namespace attnd::testing {

struct RawCache {
  std::string id;
  // The last number given to a request.
  uint64_t change = 0;
};

// `request` on these caches. If it changes them, it takes each one's next number.
template <typename AnyRequest>
AnyRequest On(const std::vector<RawCache*>& caches, AnyRequest request,
              std::optional<int32_t> layer = 0) {
  bool changes = !std::is_same_v<AnyRequest, v1::ReadCacheRequest>;
  if constexpr (std::is_same_v<AnyRequest, v1::AttentionRequest>) changes = request.has_k();
  v1::Caches& named = *request.mutable_caches();
  for (RawCache* cache : caches) {
    named.mutable_ids()->append(cache->id);
    if (changes) named.add_changes(++cache->change);
  }
  if (layer) named.set_layer(*layer);
  return request;
}

template <typename Reply>
struct RawCall {
  std::function<void()> cancel;
  std::future<absl::StatusOr<Reply>> answer;
};

class RawClient {
 public:
  explicit RawClient(const Server& server);

  // Each starts the request's unary RPC.
  RawCall<v1::AttentionReply> Start(const v1::AttentionRequest& request);
  RawCall<v1::GatedDeltaReply> Start(const v1::GatedDeltaRequest& request);
  RawCall<v1::WriteCacheReply> Start(const v1::WriteCacheRequest& request);
  RawCall<v1::ReadCacheReply> Start(const v1::ReadCacheRequest& request);
  RawCall<v1::TruncateCacheReply> Start(const v1::TruncateCacheRequest& request);
  RawCall<v1::SelectCacheReply> Start(const v1::SelectCacheRequest& request);
  RawCall<v1::CacheInfo> Start(const v1::OpenCacheRequest& request);
  RawCall<v1::ContextInfo> Start(const v1::SaveContextRequest& request);
  RawCall<v1::DeleteContextReply> Start(const v1::DeleteContextRequest& request);

  template <typename AnyRequest>
  auto Call(const AnyRequest& request) {
    return Start(request).answer.get();
  }

  absl::StatusOr<v1::CacheInfo> TryFork(const RawCache& cache);
  absl::StatusOr<v1::CacheInfo> Describe(const RawCache& cache);
  absl::Status Close(const RawCache& cache);
  absl::Status Truncate(RawCache& cache, int32_t length,
                        std::optional<int32_t> layer = std::nullopt);
  absl::StatusOr<v1::ReadCacheReply> Read(RawCache& cache, int32_t layer = 0, bool codes = false);

  // The cache lives as long as this client.
  absl::StatusOr<RawCache*> OpenContext(const std::string& name);

  // These must succeed. The caches that they return live as long as this client.
  RawCache& Open(const std::map<int32_t, int32_t>& keep = {}, uint32_t key_bits = 0,
                 uint32_t value_bits = 0);
  RawCache& Fork(const RawCache& cache);
  // All zeros if there is no such layer.
  v1::LayerInfo Layer(const RawCache& cache, int32_t layer = 0);
  v1::InfoReply Info();
  // On all devices.
  int64_t UsedBytes();

  // Closes all that it has opened.
  void CloseAll();
  // Then waits until the server has no cache and no page in use.
  [[nodiscard]] bool CloseAllAndFindEmpty();

 private:
  std::shared_ptr<grpc::Channel> channel_;
  std::deque<RawCache> caches_;
};

}  // namespace attnd::testing

#endif  // ATTND_TESTS_SUPPORT_RAW_CLIENT_H_
