#ifndef ATTND_CLIENT_CPP_REGION_STATE_H_
#define ATTND_CLIENT_CPP_REGION_STATE_H_

#include <cstddef>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/cpp/transport.h"

namespace attnd::client_internal {

// A region's mapping, and the socket whose end tells the server to free it.
struct RegionState {
  static absl::StatusOr<std::shared_ptr<RegionState>> Open(std::shared_ptr<Transport> transport,
                                                           const std::string& path, size_t bytes,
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

  std::shared_ptr<Transport> transport;
  int socket = -1;
  std::string id;
  std::span<std::byte> memory;

 private:
  absl::Status CheckFreeLocked(std::span<const std::byte> bytes) const;

  std::mutex mutex_;
  std::vector<std::span<const std::byte>> reserved_;
};

}  // namespace attnd::client_internal

#endif  // ATTND_CLIENT_CPP_REGION_STATE_H_
