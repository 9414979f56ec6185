#ifndef ATTND_SERVER_RPC_SHARED_REGION_TABLE_H_
#define ATTND_SERVER_RPC_SHARED_REGION_TABLE_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <string_view>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "net/descriptor.h"
#include "server/device/device.h"

namespace attnd::rpc {

// The regions of shared memory that callers have open. Thread-safe.
class RegionTable {
 public:
  // Mapped, pinned and within the budget until its last owner lets go.
  struct Region {
    Region(std::span<std::byte> memory, uint64_t token,
           std::shared_ptr<std::atomic<int64_t>> taken);
    Region(const Region&) = delete;
    Region& operator=(const Region&) = delete;
    ~Region();

    const std::span<std::byte> memory;
    const uint64_t token;
    const std::shared_ptr<std::atomic<int64_t>> taken;
    std::shared_ptr<void> pin;
    // Whether its caller has gone, as opposed to the server stopping.
    bool abandoned = false;
  };

  struct Opened {
    std::string id;
    // For the caller to map.
    Descriptor file;
  };

  RegionTable(std::span<const std::unique_ptr<Device>> devices, int64_t budget)
      : devices_(devices), budget_(budget) {}

  // By one thread at a time.
  absl::StatusOr<Opened> Open(uint64_t bytes, uint64_t token);
  // Calls under way still finish.
  void Close(std::string_view id);
  absl::StatusOr<std::shared_ptr<const Region>> Find(std::string_view id, uint64_t token) const;

  int64_t budget() const { return budget_; }
  int64_t taken_bytes() const { return *taken_; }

 private:
  const std::span<const std::unique_ptr<Device>> devices_;
  const int64_t budget_;
  // A job may keep its region for longer than the table lives.
  const std::shared_ptr<std::atomic<int64_t>> taken_ = std::make_shared<std::atomic<int64_t>>();
  mutable std::mutex mutex_;
  absl::flat_hash_map<std::string, std::shared_ptr<Region>> regions_;
};

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_SHARED_REGION_TABLE_H_
