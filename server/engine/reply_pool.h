#ifndef ATTND_SERVER_ENGINE_REPLY_POOL_H_
#define ATTND_SERVER_ENGINE_REPLY_POOL_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "absl/strings/cord.h"
#include "server/device/device.h"

namespace attnd::engine {

// Pinned memory for replies. A device writes into it and gRPC sends from it, so the host copies
// nothing in between. It also holds payloads that wait for their upload. Thread-safe.
class ReplyPool {
 public:
  struct Buffer {
    // Owns the bytes, and may outlive the pool.
    absl::Cord cord;
    // Still hold an earlier reply.
    std::span<std::byte> bytes;
  };

  ReplyPool() = default;
  // Stays empty if none of the devices pins memory.
  ReplyPool(int64_t bytes, std::span<const std::unique_ptr<Device>> devices);

  // Nothing if there is no room.
  std::optional<Buffer> Take(int64_t size) const;

 private:
  struct Memory;

  std::shared_ptr<Memory> memory_;
};

}  // namespace attnd::engine

#endif  // ATTND_SERVER_ENGINE_REPLY_POOL_H_
