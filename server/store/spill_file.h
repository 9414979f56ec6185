#ifndef ATTND_SERVER_STORE_SPILL_FILE_H_
#define ATTND_SERVER_STORE_SPILL_FILE_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <span>
#include <string>
#include <utility>

#include "absl/status/status.h"

namespace attnd::store {

// A file with no name, so that it ends with the process however that ends. Thread-safe.
class SpillFile {
 public:
  explicit SpillFile(std::string folder) : folder_(std::move(folder)) {}
  SpillFile(const SpillFile&) = delete;
  SpillFile& operator=(const SpillFile&) = delete;
  ~SpillFile();

  // The first write does this, if nothing has. Both fail with RESOURCE_EXHAUSTED.
  absl::Status Open();
  absl::Status Write(int64_t offset, std::span<const std::byte> from);
  // Fails with DATA_LOSS.
  absl::Status Read(int64_t offset, std::span<std::byte> to) const;
  absl::Status Damage(std::string_view what) const;

 private:
  absl::Status WriteError(int error) const;

  const std::string folder_;
  std::mutex opening_;
  std::atomic<int> descriptor_ = -1;
};

}  // namespace attnd::store

#endif  // ATTND_SERVER_STORE_SPILL_FILE_H_
