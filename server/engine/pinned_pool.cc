#include "server/engine/pinned_pool.h"

#include <sys/mman.h>

#include <mutex>
#include <utility>

#include "absl/log/absl_check.h"
#include "absl/log/absl_log.h"
#include "kernels/integer_math.h"
#include "server/base/spin_then_lock.h"
#include "server/device/arena.h"

namespace attnd::engine {
namespace {

std::span<std::byte> Map(int64_t bytes) {
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  ABSL_PCHECK(start != MAP_FAILED) << "cannot map " << bytes << " bytes for requests and replies";
  // They are pinned sooner, and read with fewer misses of the TLB.
  madvise(start, bytes, MADV_HUGEPAGE);
  return {static_cast<std::byte*>(start), static_cast<size_t>(bytes)};
}

}  // namespace

struct PinnedPool::Memory {
  explicit Memory(int64_t bytes) : mapping(Map(bytes)), arena(mapping) {}
  ~Memory() {
    pin.reset();
    munmap(mapping.data(), mapping.size());
  }

  const std::span<std::byte> mapping;
  std::shared_ptr<void> pin;
  std::mutex mutex;
  Arena arena;
};

PinnedPool::PinnedPool(int64_t bytes, std::span<const std::unique_ptr<Device>> devices) {
  if (bytes == 0) return;
  auto memory = std::make_shared<Memory>(bytes);
  absl::StatusOr<std::shared_ptr<void>> pin = PinForAll(devices, memory->mapping);
  if (!pin.ok()) {
    ABSL_LOG(WARNING) << "requests and replies will take one more copy: " << pin.status().message();
  } else if (*pin != nullptr) {
    memory->pin = *std::move(pin);
    memory_ = std::move(memory);
  }
}

std::optional<PinnedPool::Buffer> PinnedPool::Take(int64_t size) const {
  if (memory_ == nullptr) return std::nullopt;
  auto lock = SpinThenLock(memory_->mutex);
  const std::span<std::byte> block =
      memory_->arena.AllocateBestFit(RoundUp(size, kDeviceAlignment));
  lock.unlock();
  if (block.empty()) return std::nullopt;
  const auto release = [memory = memory_, block] {
    const auto releasing = SpinThenLock(memory->mutex);
    memory->arena.Free(block);
  };
  const std::span<std::byte> bytes = block.first(size);
  return Buffer{absl::MakeCordFromExternal(
                    {reinterpret_cast<const char*>(bytes.data()), bytes.size()}, release),
                bytes};
}

std::span<const std::byte> PinnedPool::bytes() const {
  return memory_ != nullptr ? memory_->mapping : std::span<std::byte>();
}

}  // namespace attnd::engine
