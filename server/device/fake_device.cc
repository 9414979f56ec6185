#include "server/device/fake_device.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <map>
#include <mutex>
#include <optional>
#include <random>
#include <thread>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "server/device/fake_kernels.h"

namespace attnd {
namespace {

using Step = FakeDevice::Step;

struct alignas(256) Block {
  std::byte bytes[256];
};

struct PoisonedMemory {
  explicit PoisonedMemory(size_t size)
      : blocks(std::make_unique_for_overwrite<Block[]>(size / sizeof(Block))),
        bytes(std::as_writable_bytes(std::span(blocks.get(), size / sizeof(Block)))) {
    std::ranges::fill(bytes, kPoison);
  }

  std::unique_ptr<Block[]> blocks;
  std::span<std::byte> bytes;
};

// What a test has asked of the device.
class Controls {
 public:
  void SetHeld(bool held) {
    const std::scoped_lock lock(mutex_);
    held_ = held;
    changed_.notify_all();
  }

  void PassGate() {
    std::unique_lock lock(mutex_);
    ++holding_;
    changed_.notify_all();
    changed_.wait(lock, [&] { return !held_; });
    --holding_;
  }

  void WaitUntilHolding(int count) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return holding_ >= count; });
  }

  void FailNext(Step step, absl::Status error) {
    const std::scoped_lock lock(mutex_);
    failures_[step] = std::move(error);
  }

  absl::Status TakeFailure(Step step) {
    const std::scoped_lock lock(mutex_);
    return breakage_.ok() ? std::exchange(failures_[step], absl::OkStatus()) : breakage_;
  }

  void Break(absl::Status error) {
    const std::scoped_lock lock(mutex_);
    breakage_ = std::move(error);
  }

  absl::Status Breakage() {
    const std::scoped_lock lock(mutex_);
    return breakage_;
  }

  std::optional<float> ExchangeCorruption(std::optional<float> value) {
    const std::scoped_lock lock(mutex_);
    return std::exchange(corruption_, value);
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  bool held_ = false;
  int holding_ = 0;
  std::map<Step, absl::Status> failures_;
  absl::Status breakage_;
  std::optional<float> corruption_;
};

class FakeSlot final : public Slot, public FakeStream {
 public:
  FakeSlot(Controls& controls, uint32_t seed) : controls_(&controls), random_(seed) {}

  absl::Status Upload(std::span<std::byte> target, Fill fill) override {
    ++uploads_;
    used_.push_back(target);
    std::vector<std::byte> staging(target.size(), kPoison);
    // Each piece is an allocation of its own, so that a sanitizer sees a write past its end.
    ForEachPiece(target.size(), [&](size_t offset, size_t size) {
      std::vector<std::byte> piece(size, kPoison);
      fill(static_cast<int64_t>(offset), piece);
      std::ranges::copy(piece, &staging[offset]);
    });
    Queue([target, staging = std::move(staging)] { std::ranges::copy(staging, target.begin()); });
    return controls_->TakeFailure(Step::kUpload);
  }

  absl::Status Launch(absl::FunctionRef<absl::Status(StreamHandle)> launch) override {
    ++launches_;
    ABSL_RETURN_IF_ERROR(controls_->TakeFailure(Step::kLaunch));
    const std::shared_future<void> earlier = last_;
    absl::Status status = launch(static_cast<FakeStream*>(this));
    if (earlier.valid()) earlier.wait();
    return status;
  }

  absl::Status Download(std::span<const std::byte> source, Drain drain) override {
    used_.emplace_back(const_cast<std::byte*>(source.data()), source.size());
    ABSL_RETURN_IF_ERROR(controls_->TakeFailure(Step::kDownload));
    Wait();
    ForEachPiece(source.size(), [&](size_t offset, size_t size) {
      const std::span<const std::byte> bytes = source.subspan(offset, size);
      drain(static_cast<int64_t>(offset), std::vector(bytes.begin(), bytes.end()));
    });
    return absl::OkStatus();
  }

  absl::Status DownloadPinned(std::span<const std::byte> source, std::byte* to) override {
    ++pinned_downloads_;
    used_.emplace_back(const_cast<std::byte*>(source.data()), source.size());
    ABSL_RETURN_IF_ERROR(controls_->TakeFailure(Step::kDownload));
    Queue([source, to] { std::ranges::copy(source, to); });
    return absl::OkStatus();
  }

  absl::StatusOr<double> Finish() override {
    Wait();
    for (const std::span<std::byte> block : std::exchange(used_, {})) {
      std::ranges::fill(block, kPoison);
    }
    const double seconds = std::exchange(computing_, {}).count();
    ABSL_RETURN_IF_ERROR(controls_->TakeFailure(Step::kFinish));
    ABSL_RETURN_IF_ERROR(std::exchange(kernel_status_, absl::OkStatus()));
    return seconds;
  }

  void QueueKernel(std::function<absl::Status()> run, DType dtype, void* out) override {
    Queue([this, run = std::move(run), dtype, out] {
      controls_->PassGate();
      const auto start = std::chrono::steady_clock::now();
      kernel_status_.Update(run());
      computing_ += std::chrono::steady_clock::now() - start;
      if (out == nullptr) return;
      if (!corruption_) corruption_ = controls_->ExchangeCorruption(std::nullopt);
      if (corruption_) StoreFloat(dtype, out, 0, *corruption_);
    });
  }

  int64_t uploads() const { return uploads_; }
  int64_t launches() const { return launches_; }
  int64_t pinned_downloads() const { return pinned_downloads_; }

 private:
  // Runs `work` on another thread, a little while after all that was queued before.
  void Queue(std::function<void()> work) {
    const std::chrono::microseconds delay(random_() % 4 == 0 ? random_() % 400 : 0);
    last_ =
        std::async(std::launch::async, [earlier = last_, delay, work = std::move(work)]() mutable {
          if (earlier.valid()) std::exchange(earlier, {}).wait();
          std::this_thread::sleep_for(delay);
          work();
        });
  }

  void Wait() {
    if (last_.valid()) std::exchange(last_, {}).wait();
    corruption_.reset();
  }

  void ForEachPiece(size_t total, absl::FunctionRef<void(size_t offset, size_t size)> visit) {
    const size_t most = std::max<size_t>(200, total / 64);
    for (size_t offset = 0; offset < total;) {
      const size_t size = std::min((random_() % most) | 1, total - offset);
      visit(offset, size);
      offset += size;
    }
  }

  Controls* controls_;
  std::minstd_rand random_;
  std::atomic<int64_t> uploads_ = 0;
  std::atomic<int64_t> launches_ = 0;
  std::atomic<int64_t> pinned_downloads_ = 0;
  std::vector<std::span<std::byte>> used_;
  // The queued work writes these, and the slot's own thread touches them only after waiting.
  std::chrono::duration<double> computing_{};
  absl::Status kernel_status_;
  std::optional<float> corruption_;
  std::shared_future<void> last_;
};

class FakeDeviceImpl final : public FakeDevice {
 public:
  explicit FakeDeviceImpl(const FakeDeviceOptions& options)
      : name_(options.name), memory_(options.memory_bytes), cache_memory_(options.cache_bytes) {
    for (int i = 0; i < options.slots; ++i) slots_.emplace_back(controls_, 1 + i);
  }

  std::string name() const override { return name_; }
  std::string description() const override { return "a fake for tests"; }
  bool uses_host_memory() const override { return false; }
  bool leaves_cores_idle() const override { return true; }
  absl::Status CheckUsable() override { return controls_.Breakage(); }
  std::span<std::byte> memory() override { return memory_.bytes; }
  std::span<std::byte> cache_memory() const override { return cache_memory_.bytes; }
  absl::StatusOr<std::shared_ptr<void>> Pin(std::span<std::byte> host) override {
    ABSL_RETURN_IF_ERROR(controls_.TakeFailure(Step::kPin));
    pinned_bytes_ += std::ssize(host);
    return std::shared_ptr<void>(host.data(), [](void*) {});
  }
  absl::Status Copy(Direction direction, std::span<const HostCopy> copies) override {
    const bool in = direction == Direction::kToDevice;
    // So that whatever reads the target too soon, or after a failure, is wrong.
    for (const auto& [device, host] : copies) {
      std::fill_n(in ? device.data() : host, device.size(), kPoison);
    }
    std::this_thread::sleep_for(std::chrono::microseconds(++copies_ * 37 % 100));
    ABSL_RETURN_IF_ERROR(controls_.TakeFailure(in ? Step::kCopyToDevice : Step::kCopyToHost));
    return Device::Copy(direction, copies);
  }
  int slot_count() const override { return static_cast<int>(slots_.size()); }
  Slot& slot(int index) override { return slots_[index]; }
  const Kernels& kernels() const override { return *kernels_; }

  void Hold() override { controls_.SetHeld(true); }
  void Release() override { controls_.SetHeld(false); }
  void WaitUntilHolding(int count) override { controls_.WaitUntilHolding(count); }
  void FailNext(Step step, absl::Status error) override {
    controls_.FailNext(step, std::move(error));
  }
  void Break(absl::Status error) override { controls_.Break(std::move(error)); }
  void CorruptNextLaunch(float value) override { controls_.ExchangeCorruption(value); }

  int64_t uploads() const override { return Sum(&FakeSlot::uploads); }
  int64_t launches() const override { return Sum(&FakeSlot::launches); }
  int64_t pinned_downloads() const override { return Sum(&FakeSlot::pinned_downloads); }
  int64_t uploads_on_slot(int index) const override { return slots_[index].uploads(); }
  int64_t pinned_bytes() const override { return pinned_bytes_; }

 private:
  int64_t Sum(int64_t (FakeSlot::*count)() const) const {
    int64_t sum = 0;
    for (const FakeSlot& slot : slots_) sum += (slot.*count)();
    return sum;
  }

  std::string name_;
  PoisonedMemory memory_;
  PoisonedMemory cache_memory_;
  Controls controls_;
  std::atomic<int64_t> copies_ = 0;
  std::atomic<int64_t> pinned_bytes_ = 0;
  std::unique_ptr<const Kernels> kernels_ = MakeFakeKernels();
  std::deque<FakeSlot> slots_;
};

}  // namespace

std::unique_ptr<FakeDevice> FakeDevice::Create(const FakeDeviceOptions& options) {
  return std::make_unique<FakeDeviceImpl>(options);
}

}  // namespace attnd
