#ifndef ATTND_SERVER_ENGINE_PINNED_POOL_H_
#define ATTND_SERVER_ENGINE_PINNED_POOL_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "absl/strings/cord.h"
#include "server/device/device.h"

namespace attnd::engine {

// Pinned memory that sockets are read into and replies are sent from. A device reads and writes it
// too, so the host copies nothing in between. Copies of a pool share its memory. Thread-safe.
class PinnedPool {
 public:
  struct Buffer {
    // Owns the bytes, and may outlive the pool.
    absl::Cord cord;
    // Still hold what they last did.
    std::span<std::byte> bytes;
  };

  PinnedPool() = default;
  // Stays empty if none of the devices pins memory.
  PinnedPool(int64_t bytes, std::span<const std::unique_ptr<Device>> devices);

  // Nothing if there is no room.
  std::optional<Buffer> Take(int64_t size) const;
  // All of it.
  std::span<const std::byte> bytes() const;

 private:
  struct Memory;

  std::shared_ptr<Memory> memory_;
};

}  // namespace attnd::engine

#endif  // ATTND_SERVER_ENGINE_PINNED_POOL_H_
