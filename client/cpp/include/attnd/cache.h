#ifndef ATTND_CACHE_H_
#define ATTND_CACHE_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "attnd/call.h"
#include "attnd/v1/attnd.pb.h"
#include "attnd/v1/cache_export.pb.h"

namespace attnd {

namespace client_internal {
class CacheState;
}  // namespace client_internal

// Owns the keys, values and recurrent states of one sequence on a server. Client::OpenCache makes
// one. Thread-safe, but a change while another is under way gets ABORTED.
//
// A change that is refused leaves the cache as it was. After any other failure, such as
// DEADLINE_EXCEEDED, CANCELLED, UNAVAILABLE or INTERNAL, it may have been made. Calling again with
// the same arguments never makes it twice.
class Cache {
 public:
  Cache(Cache&&) = default;
  Cache& operator=(Cache&&) = default;
  // Closes the cache in the background, once its calls have ended. If the Client is gone, it waits
  // for the server, a second at most.
  ~Cache() = default;

  // Each takes a request of one sequence, with `caches` unset.

  // Appends k and v, if the request has them, and attends to the whole layer.
  absl::StatusOr<v1::AttentionReply> Attention(int32_t layer, v1::AttentionRequest request,
                                               const CallOptions& options = {});
  CallHandle AttentionAsync(int32_t layer, v1::AttentionRequest request,
                            Callback<v1::AttentionReply> done, const CallOptions& options = {});

  // Starts from the layer's state, and leaves the new state there.
  absl::StatusOr<v1::GatedDeltaReply> GatedDelta(int32_t layer, v1::GatedDeltaRequest request,
                                                 const CallOptions& options = {});
  CallHandle GatedDeltaAsync(int32_t layer, v1::GatedDeltaRequest request,
                             Callback<v1::GatedDeltaReply> done, const CallOptions& options = {});

  // Stores without computing.
  absl::Status Append(int32_t layer, v1::WriteCacheRequest request,
                      const CallOptions& options = {});

  // Keeps the first `length` tokens of `layer`, or of every layer. Refuses to cut a state.
  absl::Status Truncate(int32_t length, std::optional<int32_t> layer = std::nullopt,
                        const CallOptions& options = {});

  // Of the tokens from `start` on, keeps those at `positions`, which count from the first token and
  // rise. Likewise in one layer or in all.
  absl::Status Select(int32_t start, absl::Span<const int32_t> positions,
                      std::optional<int32_t> layer = std::nullopt, const CallOptions& options = {});

  // A cache with the same contents and a life of its own. The two share pages until they differ.
  absl::StatusOr<Cache> Fork(const CallOptions& options = {}) const;

  absl::StatusOr<v1::CacheInfo> Describe(const CallOptions& options = {}) const;
  // The tokens that `layer` has taken in: 0 if it does not exist.
  absl::StatusOr<int32_t> Length(int32_t layer, const CallOptions& options = {}) const;

  // Whether a reply has said that the server is stopping. If so, save or export the cache soon.
  bool draining() const;

  // Saves the contents as a context, and returns once that would survive a power cut. Leave `cache`
  // and `change` unset. After a failure, the same call may be made again: its own context is no
  // conflict.
  absl::StatusOr<v1::ContextInfo> Save(v1::SaveContextRequest request,
                                       const CallOptions& options = {}) const;

  // The contents at one moment, of any size, for Client::ImportCache.
  absl::StatusOr<v1::CacheExport> Export(const CallOptions& options = {}) const;

  // Returns when the server has let the cache go. One that was closed or had expired is no error.
  absl::Status Close(const CallOptions& options = {});

 private:
  friend class Client;
  explicit Cache(std::shared_ptr<client_internal::CacheState> state) : state_(std::move(state)) {}

  std::shared_ptr<client_internal::CacheState> state_;
};

}  // namespace attnd

#endif  // ATTND_CACHE_H_
