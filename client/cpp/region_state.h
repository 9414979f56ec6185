#ifndef ATTND_CLIENT_CPP_REGION_STATE_H_
#define ATTND_CLIENT_CPP_REGION_STATE_H_

#include <algorithm>
#include <cstddef>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "absl/time/time.h"

namespace attnd::client_internal {

class Transport;

// Of each tensor's copy. A GPU's DMA is quickest from aligned memory.
inline size_t AlignedInRegion(size_t bytes) { return (bytes + 255) / 256 * 256; }

inline void CopyToRegion(const absl::Cord& data, std::byte* to) {
  for (const std::string_view chunk : data.Chunks()) {
    to = std::ranges::copy(std::as_bytes(std::span(chunk)), to).out;
  }
}

// A region's mapping, and the socket whose end tells the server to free it.
struct RegionState {
  static absl::StatusOr<std::shared_ptr<RegionState>> Open(const std::string& path,
                                                           const std::string& authorization,
                                                           size_t bytes, bool mailbox,
                                                           absl::Duration timeout);

  RegionState() = default;
  RegionState(const RegionState&) = delete;
  RegionState& operator=(const RegionState&) = delete;
  ~RegionState();

  // Fails if `bytes` overlap the room of a reply that the server may yet write.
  absl::Status CheckFree(std::span<const std::byte> bytes);
  // Such a room is reserved from before its call is sent until the server has answered.
  absl::Status Reserve(std::span<const std::byte> room);
  void Release(std::span<const std::byte> room);

  // For its calls, if it has no mailbox.
  std::shared_ptr<Transport> transport;
  int socket = -1;
  // As in OpenRegionReply.
  std::string id;
  std::string server;
  std::span<std::byte> memory;
  // Whether the last call in its mailbox would have been worth polling for.
  bool last_was_quick = true;

 private:
  absl::Status CheckFreeLocked(std::span<const std::byte> bytes) const;

  std::mutex mutex_;
  std::vector<std::span<const std::byte>> reserved_;
};

}  // namespace attnd::client_internal

#endif  // ATTND_CLIENT_CPP_REGION_STATE_H_
