// Memory that a caller shares with a server on its own host, so that tensors cross no socket.
#ifndef ATTND_REGION_H_
#define ATTND_REGION_H_

#include <cstddef>
#include <memory>
#include <span>
#include <utility>

#include "absl/status/statusor.h"
#include "attnd/call.h"
#include "attnd/v1/attnd.pb.h"

namespace attnd {

namespace client_internal {
struct RegionState;
}  // namespace client_internal

// From Client::OpenRegion. It stays open while any copy of it, any call on it or any tensor of its
// replies is left. Thread-safe.
class Region {
 public:
  std::span<std::byte> bytes() const;

  // Enough for a request's tensors and its reply.
  static size_t BytesFor(v1::AttentionRequest request);
  static size_t BytesFor(v1::SoftmaxRequest request);
  static size_t BytesFor(v1::GatedDeltaRequest request);

  // Copies those of a request's tensors that lie outside the region into `room`, a part of bytes(),
  // and points them there. Returns what is left of `room`.
  absl::StatusOr<std::span<std::byte>> Place(google::protobuf::Message& request,
                                             std::span<std::byte> room) const;

  // As the Client's calls, without caches. Each places the request in `room`, and the reply's
  // tensors point to what is left of that. So tensors that BorrowTensor has made of bytes() are
  // never copied. A call is sent once. Until the server has answered it, and so for good after a
  // time-out, the server may write the reply. Any other use of that part gets FAILED_PRECONDITION.
  absl::StatusOr<v1::AttentionReply> Attention(v1::AttentionRequest request,
                                               std::span<std::byte> room,
                                               const CallOptions& options = {}) const;
  CallHandle AttentionAsync(v1::AttentionRequest request, std::span<std::byte> room,
                            Callback<v1::AttentionReply> done,
                            const CallOptions& options = {}) const;

  absl::StatusOr<v1::SoftmaxReply> Softmax(v1::SoftmaxRequest request, std::span<std::byte> room,
                                           const CallOptions& options = {}) const;
  CallHandle SoftmaxAsync(v1::SoftmaxRequest request, std::span<std::byte> room,
                          Callback<v1::SoftmaxReply> done, const CallOptions& options = {}) const;

  absl::StatusOr<v1::GatedDeltaReply> GatedDelta(v1::GatedDeltaRequest request,
                                                 std::span<std::byte> room,
                                                 const CallOptions& options = {}) const;
  CallHandle GatedDeltaAsync(v1::GatedDeltaRequest request, std::span<std::byte> room,
                             Callback<v1::GatedDeltaReply> done,
                             const CallOptions& options = {}) const;

 private:
  friend class Client;
  explicit Region(std::shared_ptr<client_internal::RegionState> state) : state_(std::move(state)) {}

  std::shared_ptr<client_internal::RegionState> state_;
};

}  // namespace attnd

#endif  // ATTND_REGION_H_
