#include "server/device/cpu_device.h"

#include <sys/mman.h>

#include <cerrno>
#include <chrono>
#include <memory>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/thread_pool.h"
#include "server/device/machine.h"
#include "server/device/spread.h"

namespace attnd {
namespace {

// A transfer this large gives its pages back afterwards. Smaller ones keep theirs for the next
// batch, which then takes no page faults.
constexpr size_t kReturnedBytes = size_t{128} << 20;
// A multiple of any page size.
constexpr size_t kPageMultiple = size_t{2} << 20;

// Does everything before it returns, straight in the device's memory.
class CpuSlot final : public Slot {
 public:
  explicit CpuSlot(cpu::ThreadPool& pool) : pool_(&pool) {}

  absl::Status Upload(std::span<std::byte> target, Fill fill) override {
    Note(target);
    Spread(*pool_, 0, target, fill);
    return absl::OkStatus();
  }

  absl::Status Launch(absl::FunctionRef<absl::Status(StreamHandle)> launch) override {
    const auto start = std::chrono::steady_clock::now();
    absl::Status status = launch(nullptr);
    computing_ += std::chrono::steady_clock::now() - start;
    return status;
  }

  absl::Status Download(std::span<const std::byte> source, Drain drain) override {
    Note(source);
    Spread(*pool_, 0, source, drain);
    return absl::OkStatus();
  }

  absl::StatusOr<double> Finish() override {
    for (const std::span<const std::byte> block : std::exchange(large_blocks_, {})) {
      void* first_page = const_cast<std::byte*>(block.data());
      size_t bytes = block.size();
      std::align(kPageMultiple, kPageMultiple, first_page, bytes);
      madvise(first_page, bytes - bytes % kPageMultiple, MADV_DONTNEED);
    }
    return std::exchange(computing_, {}).count();
  }

 private:
  void Note(std::span<const std::byte> block) {
    if (block.size() >= kReturnedBytes) large_blocks_.push_back(block);
  }

  cpu::ThreadPool* pool_;
  std::chrono::duration<double> computing_{};
  std::vector<std::span<const std::byte>> large_blocks_;
};

class CpuDevice final : public Device {
 public:
  // Owns `mapping`, whose first `batch_bytes` are for batches and whose last `cache_bytes` for
  // caches.
  CpuDevice(int threads, int slots, std::span<std::byte> mapping, size_t batch_bytes,
            size_t cache_bytes)
      : mapping_(mapping),
        memory_(mapping.first(batch_bytes)),
        cache_memory_(mapping.last(cache_bytes)),
        pool_(threads),
        slots_(slots, CpuSlot(pool_)) {}
  ~CpuDevice() override { munmap(mapping_.data(), mapping_.size()); }

  std::string name() const override { return "cpu"; }
  std::string description() const override {
    return absl::StrCat("CPU, ", pool_.threads(), pool_.threads() == 1 ? " thread" : " threads");
  }
  std::span<std::byte> memory() override { return memory_; }
  std::span<std::byte> cache_memory() const override { return cache_memory_; }
  int slot_count() const override { return static_cast<int>(slots_.size()); }
  Slot& slot(int index) override { return slots_[index]; }
  const Kernels& kernels() const override { return *kernels_; }

 private:
  std::span<std::byte> mapping_;
  std::span<std::byte> memory_;
  std::span<std::byte> cache_memory_;
  cpu::ThreadPool pool_;
  std::unique_ptr<const Kernels> kernels_ = cpu::MakeKernels(pool_);
  std::vector<CpuSlot> slots_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Device>> OpenCpuDevice(const CpuDeviceOptions& options) {
  const size_t batch_bytes = options.memory_bytes;
  const size_t cache_bytes = options.cache_bytes;
  const size_t bytes = RoundUp(batch_bytes, kPageMultiple) + cache_bytes;
  void* mapping = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) {
    return absl::ErrnoToStatus(
        errno, absl::StrCat("cannot map ", bytes, " bytes (--device-memory and --cache-memory)"));
  }
  // A hint. Filling the pool otherwise takes a fault for every 4 KiB.
  madvise(static_cast<std::byte*>(mapping) + (bytes - cache_bytes), cache_bytes, MADV_HUGEPAGE);
  return std::make_unique<CpuDevice>(
      options.threads > 0 ? options.threads : ThisMachine().processors, options.slots,
      std::span(static_cast<std::byte*>(mapping), bytes), batch_bytes, cache_bytes);
}

}  // namespace attnd
