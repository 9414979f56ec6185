// The C++ client of attnd. Requests and replies are the messages of proto/attnd/v1, which describe
// every option.
#ifndef ATTND_CLIENT_H_
#define ATTND_CLIENT_H_

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "attnd/cache.h"
#include "attnd/call.h"
#include "attnd/merge.h"
#include "attnd/options.h"
#include "attnd/region.h"
#include "attnd/tensor.h"
#include "attnd/v1/attnd.pb.h"

namespace attnd {

namespace client_internal {
class Transport;
}  // namespace client_internal

// A new cache, and the saved context that it starts from.
struct OpenedContext {
  Cache cache;
  // The tokens that it holds.
  int32_t length = 0;
  // Both are empty if no context matched.
  v1::ContextInfo context;
  std::string client_state;
};

// A client of one server or of its replicas, which connects at its first call. Thread-safe.
class Client {
 public:
  explicit Client(const ClientOptions& options = {});
  Client(const Client&) = delete;
  Client& operator=(const Client&) = delete;
  // Cancels the calls in flight and waits for their callbacks. Its caches' calls are among them,
  // later ones too. May be run by a callback.
  ~Client();

  // What is wrong with the options or their files, if anything. Every call then fails with it.
  absl::Status status() const;

  // Requests and replies may be of any size that the server allows. Copying a request shares its
  // tensors' bytes.
  absl::StatusOr<v1::AttentionReply> Attention(v1::AttentionRequest request,
                                               const CallOptions& options = {});
  CallHandle AttentionAsync(v1::AttentionRequest request, Callback<v1::AttentionReply> done,
                            const CallOptions& options = {});

  absl::StatusOr<v1::SoftmaxReply> Softmax(v1::SoftmaxRequest request,
                                           const CallOptions& options = {});
  CallHandle SoftmaxAsync(v1::SoftmaxRequest request, Callback<v1::SoftmaxReply> done,
                          const CallOptions& options = {});

  absl::StatusOr<v1::GatedDeltaReply> GatedDelta(v1::GatedDeltaRequest request,
                                                 const CallOptions& options = {});
  CallHandle GatedDeltaAsync(v1::GatedDeltaRequest request, Callback<v1::GatedDeltaReply> done,
                             const CallOptions& options = {});

  // An empty cache, or one with the contents of an export.
  absl::StatusOr<Cache> OpenCache(const v1::OpenCacheRequest& request = {},
                                  const CallOptions& options = {});
  absl::StatusOr<Cache> ImportCache(const v1::CacheExport& contents,
                                    const CallOptions& options = {});

  // A cache that starts as a saved context, like a fork of it: the one of that name, or the one
  // with the longest prefix of the request's tokens. If none has any, the cache is empty.
  absl::StatusOr<OpenedContext> OpenContext(const std::string& name,
                                            const CallOptions& options = {});
  absl::StatusOr<OpenedContext> OpenPrefix(const v1::OpenPrefixRequest& request,
                                           const CallOptions& options = {});
  // Those of this client's owner, in the order of their names' bytes.
  absl::StatusOr<std::vector<v1::ContextInfo>> ListContexts(const CallOptions& options = {});
  // Caches that were opened from it are unharmed.
  absl::Status DeleteContext(const std::string& name, const CallOptions& options = {});

  // As Cache's methods, with one of a server's caches for each sequence. All change or none does.
  absl::StatusOr<v1::AttentionReply> Attention(absl::Span<Cache* const> caches, int32_t layer,
                                               v1::AttentionRequest request,
                                               const CallOptions& options = {});
  CallHandle AttentionAsync(absl::Span<Cache* const> caches, int32_t layer,
                            v1::AttentionRequest request, Callback<v1::AttentionReply> done,
                            const CallOptions& options = {});

  absl::StatusOr<v1::GatedDeltaReply> GatedDelta(absl::Span<Cache* const> caches, int32_t layer,
                                                 v1::GatedDeltaRequest request,
                                                 const CallOptions& options = {});
  CallHandle GatedDeltaAsync(absl::Span<Cache* const> caches, int32_t layer,
                             v1::GatedDeltaRequest request, Callback<v1::GatedDeltaReply> done,
                             const CallOptions& options = {});

  // Shared memory from the server's --shared-memory-socket. The client's address must lead to that
  // very server.
  absl::StatusOr<Region> OpenRegion(const std::string& socket, size_t bytes,
                                    const CallOptions& options = {});

  // The server's version, devices and limits.
  absl::StatusOr<v1::InfoReply> Info(const CallOptions& options = {});

 private:
  template <typename Request>
  absl::StatusOr<OpenedContext> OpenFromContext(const char* method, const Request& request,
                                                const CallOptions& options);
  static std::vector<std::shared_ptr<client_internal::CacheState>> StatesOf(
      absl::Span<Cache* const> caches);

  std::shared_ptr<client_internal::Transport> transport_;
};

}  // namespace attnd

#endif  // ATTND_CLIENT_H_
