#ifndef ATTND_TESTS_CONTRACT_GATED_DEVICE_H_
#define ATTND_TESTS_CONTRACT_GATED_DEVICE_H_

#include <atomic>
#include <deque>
#include <memory>
#include <string>
#include <utility>

#include "server/device/device.h"

namespace attnd::testing {

// Any device, with a gate before its uploads. While the gate is shut, requests fill the slots and
// then queue, so a test decides which of them share a batch.
class GatedDevice final : public Device {
 public:
  GatedDevice(std::unique_ptr<Device> device, const AttentionExtent& prefill)
      : device_(std::move(device)) {
    kernels_.prefill = prefill;
    for (int i = 0; i < device_->slot_count(); ++i) slots_.emplace_back(*this, device_->slot(i));
  }

  void Shut() { shut_ = true; }
  void Open() {
    shut_ = false;
    shut_.notify_all();
  }
  // Slots that stand at the gate.
  int waiting() const { return waiting_; }

  // Gives even a single query the kernel of the constructor's `prefill`.
  void TreatAsPrefill(bool on) { kernels_.as_prefill = on; }

  std::string name() const override { return device_->name(); }
  std::string description() const override { return device_->description(); }
  bool uses_host_memory() const override { return device_->uses_host_memory(); }
  bool leaves_cores_idle() const override { return device_->leaves_cores_idle(); }
  void Wake() override { device_->Wake(); }
  absl::Status CheckUsable() override { return device_->CheckUsable(); }
  std::span<std::byte> memory() override { return device_->memory(); }
  std::span<std::byte> cache_memory() const override { return device_->cache_memory(); }
  absl::StatusOr<std::shared_ptr<void>> Pin(std::span<std::byte> host) override {
    return device_->Pin(host);
  }
  absl::Status Copy(Direction direction, std::span<const HostCopy> copies) override {
    return device_->Copy(direction, copies);
  }
  int slot_count() const override { return device_->slot_count(); }
  Slot& slot(int index) override { return slots_[index]; }
  const Kernels& kernels() const override { return kernels_; }

 private:
  struct SteeredKernels final : Kernels {
    explicit SteeredKernels(const Kernels& real) : real(&real) {}

    const AttentionKernel& AttentionKernelFor(const AttentionShape& shape,
                                              const AttentionExtent& extent) const override {
      return real->AttentionKernelFor(shape, as_prefill ? prefill : extent);
    }
    const SoftmaxKernel& softmax_kernel() const override { return real->softmax_kernel(); }
    const GatedDeltaKernel& GatedDeltaKernelFor(const GatedDeltaShape& shape,
                                                std::span<const int32_t> lengths) const override {
      return real->GatedDeltaKernelFor(shape, lengths);
    }
    double StoreSecondsPerByte() const override { return real->StoreSecondsPerByte(); }
    absl::Status RunStore(std::span<const StoreTile> tiles, StreamHandle stream) const override {
      return real->RunStore(tiles, stream);
    }
    absl::Status Upload(std::span<const std::byte> from, std::byte* to,
                        StreamHandle stream) const override {
      return real->Upload(from, to, stream);
    }

    const Kernels* real;
    AttentionExtent prefill;
    std::atomic<bool> as_prefill = false;
  };

  class GatedSlot final : public Slot {
   public:
    GatedSlot(GatedDevice& gate, Slot& slot) : gate_(gate), slot_(slot) {}

    absl::Status Upload(std::span<std::byte> target, Fill fill) override {
      ++gate_.waiting_;
      gate_.shut_.wait(true);
      --gate_.waiting_;
      return slot_.Upload(target, fill);
    }
    absl::Status Launch(absl::FunctionRef<absl::Status(StreamHandle)> launch) override {
      return slot_.Launch(launch);
    }
    absl::Status Download(std::span<const std::byte> source, Drain drain) override {
      return slot_.Download(source, drain);
    }
    absl::Status UploadPinned(std::span<std::byte> target, const std::byte* from) override {
      return slot_.UploadPinned(target, from);
    }
    absl::Status DownloadPinned(std::span<const std::byte> source, std::byte* to) override {
      return slot_.DownloadPinned(source, to);
    }
    absl::StatusOr<double> Finish() override { return slot_.Finish(); }

   private:
    GatedDevice& gate_;
    Slot& slot_;
  };

  std::unique_ptr<Device> device_;
  SteeredKernels kernels_{device_->kernels()};
  std::deque<GatedSlot> slots_;
  std::atomic<bool> shut_ = false;
  std::atomic<int> waiting_ = 0;
};

}  // namespace attnd::testing

#endif  // ATTND_TESTS_CONTRACT_GATED_DEVICE_H_
