#include "server/device/cuda_device.h"

#include <cuda_runtime_api.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <mutex>
#include <thread>
#include <type_traits>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "kernels/cuda/copy/launch.h"
#include "kernels/cuda/kernels.h"
#include "server/device/machine.h"
#include "server/device/spread.h"

// Returns from the enclosing function if a CUDA call fails, naming the call.
#define ATTND_RETURN_IF_CUDA_FAILS(function, ...)                              \
  if (const cudaError_t error = (function)(__VA_ARGS__); error != cudaSuccess) \
  return cuda::ToStatus(error, #function)

namespace attnd {
namespace {

// Waiting for this much copying is done asleep. Waking is slow beside less, which is polled for.
constexpr size_t kMinBytesToSleepFor = size_t{8} << 20;

template <auto kDestroy>
struct Destroyer {
  void operator()(auto* handle) const { kDestroy(handle); }
};

template <typename Handle, auto kDestroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroyer<kDestroy>>;

using Stream = Owned<cudaStream_t, cudaStreamDestroy>;
using Event = Owned<cudaEvent_t, cudaEventDestroy>;
using DeviceMemory = Owned<void*, cudaFree>;
using PinnedMemory = Owned<void*, cudaFreeHost>;

absl::Status CreateEvent(unsigned flags, Event& event) {
  cudaEvent_t handle = nullptr;
  ATTND_RETURN_IF_CUDA_FAILS(cudaEventCreateWithFlags, &handle, flags);
  event.reset(handle);
  return absl::OkStatus();
}

absl::Status CreateStream(int priority, Stream& stream) {
  cudaStream_t handle = nullptr;
  ATTND_RETURN_IF_CUDA_FAILS(cudaStreamCreateWithPriority, &handle, cudaStreamNonBlocking,
                             priority);
  stream.reset(handle);
  return absl::OkStatus();
}

// As one batch, scattered pages fill PCIe. One by one, those of 256 KiB reach half of that, but a
// driver before CUDA 12.8 has no other way.
absl::Status QueueCopies(bool in, std::span<const Device::HostCopy> copies, cudaStream_t stream) {
  std::vector<void*> to;
  std::vector<void*> from;
  std::vector<size_t> sizes;
  for (const auto& [device, host] : copies) {
    to.push_back(in ? device.data() : host);
    from.push_back(in ? host : device.data());
    sizes.push_back(device.size());
  }
  int driver = 0;
  ATTND_RETURN_IF_CUDA_FAILS(cudaDriverGetVersion, &driver);
  if (driver < 12080) {
    for (size_t i = 0; i < sizes.size(); ++i) {
      ATTND_RETURN_IF_CUDA_FAILS(cudaMemcpyAsync, to[i], from[i], sizes[i], cudaMemcpyDefault,
                                 stream);
    }
    return absl::OkStatus();
  }
  cudaMemcpyAttributes attributes = {.srcAccessOrder = cudaMemcpySrcAccessOrderStream,
                                     .flags = cudaMemcpyFlagPreferOverlapWithCompute};
  size_t first = 0;
  size_t failed = 0;
  ATTND_RETURN_IF_CUDA_FAILS(cudaMemcpyBatchAsync, to.data(), from.data(), sizes.data(),
                             sizes.size(), &attributes, &first, 1, &failed, stream);
  return absl::OkStatus();
}

// What all of a GPU's copies have to share.
class Traffic {
 public:
  std::atomic<int> busy_slots = 0;

  void BeginPageCopy() {
    if (++page_copies_ > 2) backlog_at_ = Clock::now();
  }
  void EndPageCopy() { --page_copies_; }
  // A DMA engine serves one stream for as long as that has copies queued, whatever the priorities.
  // So while pages stream, a slot's DMA would wait until they end.
  bool pages_fill_dma() const { return Clock::now() < backlog_at_.load() + kBacklogLasts; }

  // Pinning holds up every other call to the driver, and a step makes several. So pins go one at a
  // time, and each first lets the steps that are under way end.
  std::unique_lock<std::mutex> TakeTurnToPin() {
    std::unique_lock lock(pinning_);
    const Clock::time_point end = Clock::now() + kMaxWaitToPin;
    while (busy_slots > 0 && Clock::now() < end) std::this_thread::yield();
    return lock;
  }

 private:
  using Clock = std::chrono::steady_clock;
  // Longer than any pause between a context's layers.
  static constexpr std::chrono::milliseconds kBacklogLasts{10};
  static constexpr std::chrono::microseconds kMaxWaitToPin{300};

  std::atomic<int> page_copies_ = 0;
  std::atomic<Clock::time_point> backlog_at_;
  std::mutex pinning_;
};

// A stream and two pinned buffers. The host fills or drains one while the other is being copied.
class CudaSlot final : public Slot {
 public:
  CudaSlot(int ordinal, Traffic& traffic, cpu::ThreadPool& packers)
      : ordinal_(ordinal), traffic_(&traffic), packers_(&packers) {}

  absl::Status Open(int priority, std::span<std::byte> staging) {
    ABSL_RETURN_IF_ERROR(CreateStream(priority, stream_));
    piece_bytes_ = staging.size() / 2;
    buffers_[0].data = staging.data();
    buffers_[1].data = staging.data() + piece_bytes_;
    absl::Status status = CreateEvent(cudaEventDefault, first_launch_began_);
    status.Update(CreateEvent(cudaEventBlockingSync | cudaEventDisableTiming, wakes_host_));
    for (Event& event : launch_ended_) status.Update(CreateEvent(cudaEventDefault, event));
    for (Buffer& buffer : buffers_)
      status.Update(CreateEvent(cudaEventDisableTiming, buffer.copied));
    return status;
  }

  absl::Status Upload(std::span<std::byte> target, Fill fill) override {
    ABSL_RETURN_IF_ERROR(WaitUntilIdle());
    ABSL_RETURN_IF_ERROR(BeginQueueing());
    for (size_t offset = 0; offset < target.size(); offset += piece_bytes_) {
      const Buffer& buffer = BufferAt(offset);
      const size_t size = std::min(piece_bytes_, target.size() - offset);
      if (offset >= 2 * piece_bytes_) {
        ATTND_RETURN_IF_CUDA_FAILS(cudaEventSynchronize, buffer.copied.get());
      }
      Spread(*packers_, offset, std::span(buffer.data, size), fill);
      ABSL_RETURN_IF_ERROR(QueueCopy(kToDevice, &target[offset], buffer.data, size));
      if (offset + 2 * piece_bytes_ < target.size()) {
        ATTND_RETURN_IF_CUDA_FAILS(cudaEventRecord, buffer.copied.get(), stream_.get());
      }
    }
    return absl::OkStatus();
  }

  absl::Status Launch(absl::FunctionRef<absl::Status(StreamHandle)> launch) override {
    ABSL_RETURN_IF_ERROR(BeginQueueing());
    if (launches_ == 0) {
      ATTND_RETURN_IF_CUDA_FAILS(cudaEventRecord, first_launch_began_.get(), stream_.get());
    }
    if (absl::Status status = launch(stream_.get()); !status.ok()) return status;
    ATTND_RETURN_IF_CUDA_FAILS(cudaEventRecord, LaunchEnded(++launches_), stream_.get());
    if (launches_ > 1) {
      ATTND_RETURN_IF_CUDA_FAILS(cudaEventSynchronize, LaunchEnded(launches_ - 1));
    }
    return absl::OkStatus();
  }

  absl::Status Download(std::span<const std::byte> source, Drain drain) override {
    ABSL_RETURN_IF_ERROR(BeginQueueing());
    const auto size_at = [&](size_t offset) {
      return std::min(piece_bytes_, source.size() - offset);
    };
    const auto is_last = [&](size_t offset) { return offset + piece_bytes_ >= source.size(); };
    // Each round queues one piece and drains the one before.
    for (size_t offset = 0; offset < source.size() + piece_bytes_; offset += piece_bytes_) {
      if (offset < source.size()) {
        const Buffer& buffer = BufferAt(offset);
        ABSL_RETURN_IF_ERROR(QueueCopy(kToHost, buffer.data, &source[offset], size_at(offset)));
        if (!is_last(offset)) {
          ATTND_RETURN_IF_CUDA_FAILS(cudaEventRecord, buffer.copied.get(), stream_.get());
        }
      }
      if (offset > 0) {
        const size_t previous = offset - piece_bytes_;
        const Buffer& buffer = BufferAt(previous);
        if (is_last(previous)) {
          ABSL_RETURN_IF_ERROR(WaitUntilIdle());
        } else {
          ATTND_RETURN_IF_CUDA_FAILS(cudaEventSynchronize, buffer.copied.get());
        }
        Spread(*packers_, previous, std::span<const std::byte>(buffer.data, size_at(previous)),
               drain);
      }
    }
    return absl::OkStatus();
  }

  absl::Status UploadPinned(std::span<std::byte> target, const std::byte* from) override {
    return QueuePinned(kToDevice, target.data(), from, target.size());
  }
  absl::Status DownloadPinned(std::span<const std::byte> source, std::byte* to) override {
    return QueuePinned(kToHost, to, source.data(), source.size());
  }

  absl::StatusOr<double> Finish() override {
    const int64_t launches = std::exchange(launches_, 0);
    ABSL_RETURN_IF_ERROR(WaitUntilIdle());
    if (launches == 0) return 0.0;
    float milliseconds = 0;
    ATTND_RETURN_IF_CUDA_FAILS(cudaEventElapsedTime, &milliseconds, first_launch_began_.get(),
                               LaunchEnded(launches));
    return milliseconds / 1e3;
  }

 private:
  using enum Device::Direction;

  struct Buffer {
    std::byte* data = nullptr;
    // Follows a copy from or to it that the host must wait for while later ones run.
    Event copied;
  };

  absl::Status BeginQueueing() {
    if (std::exchange(idle_, false)) ++traffic_->busy_slots;
    ATTND_RETURN_IF_CUDA_FAILS(cudaSetDevice, ordinal_);
    return absl::OkStatus();
  }

  absl::Status WaitUntilIdle() {
    if (idle_) return absl::OkStatus();
    if (std::exchange(pinned_bytes_, 0) >= kMinBytesToSleepFor) {
      ATTND_RETURN_IF_CUDA_FAILS(cudaEventRecord, wakes_host_.get(), stream_.get());
      ATTND_RETURN_IF_CUDA_FAILS(cudaEventSynchronize, wakes_host_.get());
    } else {
      ATTND_RETURN_IF_CUDA_FAILS(cudaStreamSynchronize, stream_.get());
    }
    idle_ = true;
    --traffic_->busy_slots;
    return absl::OkStatus();
  }

  // A kernel follows another sooner than DMA does, unless other slots' kernels fill the GPU.
  absl::Status QueueCopy(Device::Direction direction, std::byte* to, const std::byte* from,
                         size_t bytes) {
    const bool aligned =
        (reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from)) % 16 == 0;
    if (!aligned || bytes > cuda::kMaxSmallCopyBytes || traffic_->busy_slots > 1) {
      return QueuePiece(direction, to, from, bytes);
    }
    ATTND_RETURN_IF_CUDA_FAILS(cuda::LaunchSmallCopy, to, from, bytes, stream_.get());
    return absl::OkStatus();
  }

  // In pieces, between which other slots' small copies get their turn at DMA.
  absl::Status QueuePinned(Device::Direction direction, std::byte* to, const std::byte* from,
                           size_t bytes) {
    ABSL_RETURN_IF_ERROR(BeginQueueing());
    pinned_bytes_ += bytes;
    for (size_t offset = 0; offset < bytes; offset += piece_bytes_) {
      ABSL_RETURN_IF_ERROR(QueuePiece(direction, to + offset, from + offset,
                                      std::min(piece_bytes_, bytes - offset)));
    }
    return absl::OkStatus();
  }

  absl::Status QueuePiece(Device::Direction direction, std::byte* to, const std::byte* from,
                          size_t bytes) {
    if (!traffic_->pages_fill_dma()) {
      ATTND_RETURN_IF_CUDA_FAILS(cudaMemcpyAsync, to, from, bytes, cudaMemcpyDefault,
                                 stream_.get());
      return absl::OkStatus();
    }
    const bool in = direction == kToDevice;
    void* mapped = nullptr;
    ATTND_RETURN_IF_CUDA_FAILS(cudaHostGetDevicePointer, &mapped,
                               in ? const_cast<std::byte*>(from) : to, 0);
    auto* host = static_cast<std::byte*>(mapped);
    ATTND_RETURN_IF_CUDA_FAILS(cuda::LaunchMappedCopy, in ? to : host, in ? host : from, bytes, in,
                               stream_.get());
    return absl::OkStatus();
  }

  const Buffer& BufferAt(size_t offset) const { return buffers_[offset / piece_bytes_ % 2]; }
  cudaEvent_t LaunchEnded(int64_t launch) const { return launch_ended_[launch % 2].get(); }

  int ordinal_;
  Traffic* traffic_;
  cpu::ThreadPool* packers_;
  Stream stream_;
  size_t piece_bytes_ = 0;
  std::array<Buffer, 2> buffers_;
  // Each call to the driver takes microseconds, which a decode step cannot spare.
  bool idle_ = true;
  int64_t launches_ = 0;
  // Queued by QueuePinned since the stream was last idle.
  size_t pinned_bytes_ = 0;
  Event wakes_host_;
  Event first_launch_began_;
  std::array<Event, 2> launch_ended_;
};

class CudaDevice final : public Device {
 public:
  CudaDevice(int ordinal, const cuda::Gpu& gpu)
      : ordinal_(ordinal), gpu_(gpu), kernels_(cuda::MakeKernels(gpu)) {}

  absl::Status Open(const CudaDeviceOptions& options) {
    if (absl::Status status = ReserveMemory(options); !status.ok()) return status;

    const auto staging_bytes = static_cast<size_t>(options.staging_bytes);
    void* pinned = nullptr;
    ATTND_RETURN_IF_CUDA_FAILS(cudaMallocHost, &pinned, staging_bytes * options.slots);
    pinned_.reset(pinned);
    int lowest = 0;
    int highest = 0;
    ATTND_RETURN_IF_CUDA_FAILS(cudaDeviceGetStreamPriorityRange, &lowest, &highest);
    for (int index = 0; index < options.slots; ++index) {
      const std::span staging(static_cast<std::byte*>(pinned) + index * staging_bytes,
                              staging_bytes);
      absl::Status status =
          slots_.emplace_back(std::make_unique<CudaSlot>(ordinal_, traffic_, packers_))
              ->Open(index == 0 ? highest : lowest, staging);
      if (!status.ok()) return status;
    }
    ABSL_RETURN_IF_ERROR(CreateStream(highest, wakes_));
    ABSL_RETURN_IF_ERROR(CreateStream(lowest, copies_in_));
    return CreateStream(lowest, copies_out_);
  }

  std::string name() const override { return absl::StrCat("cuda:", ordinal_); }
  std::string description() const override {
    return absl::StrCat(gpu_.name, ", sm_", gpu_.capability);
  }
  bool uses_host_memory() const override { return false; }
  bool leaves_cores_idle() const override { return true; }
  // A GPU that has last run another process's kernels takes about 0.17 ms to switch to ours. An
  // empty launch starts that.
  void Wake() override {
    if (traffic_.busy_slots == 0 && cudaSetDevice(ordinal_) == cudaSuccess) {
      cuda::LaunchSmallCopy(nullptr, nullptr, 0, wakes_.get());
    }
  }
  // An error that has spoiled the context, such as an illegal address, comes back from every call.
  absl::Status CheckUsable() override {
    ATTND_RETURN_IF_CUDA_FAILS(cudaSetDevice, ordinal_);
    // Any other is dropped, or this thread's next launch would report it as its own.
    cudaGetLastError();
    return cuda::ToStatus(cudaDeviceSynchronize(), "cudaDeviceSynchronize");
  }
  std::span<std::byte> memory() override { return memory_.bytes; }
  std::span<std::byte> cache_memory() const override { return cache_memory_.bytes; }
  absl::StatusOr<std::shared_ptr<void>> Pin(std::span<std::byte> host) override {
    ATTND_RETURN_IF_CUDA_FAILS(cudaSetDevice, ordinal_);
    const auto turn = traffic_.TakeTurnToPin();
    if (cudaHostRegister(host.data(), host.size(),
                         cudaHostRegisterPortable | cudaHostRegisterMapped) != cudaSuccess) {
      return absl::ResourceExhaustedError(absl::StrCat(
          "cannot pin ", host.size(), " bytes: ", cudaGetErrorString(cudaGetLastError())));
    }
    return std::shared_ptr<void>(host.data(), [ordinal = ordinal_](void* start) {
      // Or a thread that has never used CUDA would open a context on GPU 0.
      cudaSetDevice(ordinal);
      cudaHostUnregister(start);
    });
  }
  absl::Status Copy(Direction direction, std::span<const HostCopy> copies) override {
    const bool in = direction == Direction::kToDevice;
    cudaStream_t stream = in ? copies_in_.get() : copies_out_.get();
    ATTND_RETURN_IF_CUDA_FAILS(cudaSetDevice, ordinal_);
    // Other threads share the stream, so this waits for an event of its own, and asleep.
    Event copied;
    ABSL_RETURN_IF_ERROR(CreateEvent(cudaEventBlockingSync | cudaEventDisableTiming, copied));
    traffic_.BeginPageCopy();
    const absl::Cleanup ending = [this] { traffic_.EndPageCopy(); };
    absl::Status queued = QueueCopies(in, copies, stream);
    ATTND_RETURN_IF_CUDA_FAILS(cudaEventRecord, copied.get(), stream);
    ATTND_RETURN_IF_CUDA_FAILS(cudaEventSynchronize, copied.get());
    return queued;
  }
  int slot_count() const override { return static_cast<int>(slots_.size()); }
  Slot& slot(int index) override { return *slots_[index]; }
  const Kernels& kernels() const override { return *kernels_; }

 private:
  struct Reserved {
    DeviceMemory owner;
    std::span<std::byte> bytes;
  };

  absl::Status ReserveMemory(const CudaDeviceOptions& options) {
    constexpr size_t kDefaultBytes = size_t{8} << 30;
    size_t free = 0;
    size_t total = 0;
    ATTND_RETURN_IF_CUDA_FAILS(cudaMemGetInfo, &free, &total);
    const auto reserve = [&](int64_t wanted, size_t fallback, const char* flag,
                             Reserved& reserved) {
      const size_t bytes = wanted != 0 ? wanted : fallback;
      void* memory = nullptr;
      if (cudaMalloc(&memory, bytes) != cudaSuccess) {
        return absl::ResourceExhaustedError(
            absl::StrCat("cannot reserve ", bytes, " bytes (", flag, ") on ", name(),
                         ", which has ", free, " free: ", cudaGetErrorString(cudaGetLastError())));
      }
      reserved = {DeviceMemory(memory), {static_cast<std::byte*>(memory), bytes}};
      free -= std::min(free, bytes);
      return absl::OkStatus();
    };
    ABSL_RETURN_IF_ERROR(reserve(options.memory_bytes, std::min(kDefaultBytes, free / 2),
                                 "--device-memory", memory_));
    // The driver needs some later, for kernels' code and stacks.
    const size_t spared = std::min(std::max(free / 10, size_t{1} << 30), free / 2);
    const size_t share = options.shared ? free / 4 : free - spared;
    const size_t pool_bytes = std::min<size_t>(share, kMaxPoolBytes) >> 20 << 20;
    return reserve(options.cache_bytes, pool_bytes, "--cache-memory", cache_memory_);
  }

  int ordinal_;
  cuda::Gpu gpu_;
  std::unique_ptr<const Kernels> kernels_;
  Reserved memory_;
  Reserved cache_memory_;
  PinnedMemory pinned_;
  // One for each way, so that PCIe carries both at once.
  Stream copies_in_;
  Stream copies_out_;
  Stream wakes_;
  Traffic traffic_;
  // Enough to keep up with PCIe, and few beside gRPC's threads.
  cpu::ThreadPool packers_{std::clamp(ThisMachine().processors / 2, 1, 6)};
  std::vector<std::unique_ptr<CudaSlot>> slots_;
};

cuda::Gpu AsSm80(cuda::Gpu gpu) {
  gpu.capability = 80;
  // What sm_86 and sm_89 have.
  gpu.shared_bytes = 99 << 10;
  gpu.cluster_blocks = 1;
  return gpu;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Device>> OpenCudaDevice(const CudaDeviceOptions& options) {
  if (options.slots < 1 || options.memory_bytes < 0 || options.cache_bytes < 0 ||
      options.staging_bytes < 2) {
    return absl::InvalidArgumentError(
        "a CUDA device needs a slot, memory and two bytes of staging");
  }
  const absl::StatusOr<cuda::Gpu> gpu = cuda::SelectGpu(options.ordinal);
  if (!gpu.ok()) return gpu.status();
  auto device = std::make_unique<CudaDevice>(options.ordinal, options.sm80 ? AsSm80(*gpu) : *gpu);
  if (absl::Status status = device->Open(options); !status.ok()) return status;
  return device;
}

}  // namespace attnd
