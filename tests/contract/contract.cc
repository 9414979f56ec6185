#include "tests/contract/contract.h"

#include <unistd.h>

#include <cmath>
#include <map>
#include <string>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "server/device/cpu_device.h"
#include "server/device/cuda_device.h"
#include "tests/contract/gated_device.h"
#include "tests/support/gpu.h"

namespace attnd::testing {
namespace {

using ::testing::AnyOf;
using ::testing::Not;
using OpenedDevice = absl::StatusOr<std::unique_ptr<Device>>;

constexpr Backend kFake = {
    .open = [](int64_t bytes, int64_t pool) -> OpenedDevice {
      return FakeDevice::Create({.memory_bytes = bytes, .cache_bytes = pool});
    },
    .memory_bytes = 64 << 20,
    .long_length = 300,
    .random_cases = 80,
    .random_work = 3e6};
constexpr Backend kCpu = {.open =
                              [](int64_t bytes, int64_t pool) {
                                return OpenCpuDevice({.memory_bytes = bytes, .cache_bytes = pool});
                              },
                          .memory_bytes = 1 << 30,
                          .long_length = 2100,
                          .random_cases = 100,
                          .random_work = 2e7};
constexpr Backend kCuda = {
    .open =
        [](int64_t bytes, int64_t pool) {
          return OpenCudaDevice({.memory_bytes = bytes, .cache_bytes = pool});
        },
    .memory_bytes = int64_t{2} << 30,
    .long_length = 4200,
    .random_cases = 150,
    .random_work = 1e8};
constexpr Backend kCudaPrefill = [] {
  Backend backend = kCuda;
  backend.as_prefill = true;
  return backend;
}();
// The same, as the prefill of many short sequences.
constexpr Backend kCudaShort = kCudaPrefill;
constexpr Backend kCudaSm80 = [] {
  Backend backend = kCuda;
  backend.open = [](int64_t bytes, int64_t pool) {
    return OpenCudaDevice({.memory_bytes = bytes, .cache_bytes = pool, .sm80 = true});
  };
  return backend;
}();
// Pieces of a transfer end inside elements, rows and descriptors.
constexpr Backend kCudaOddStaging = {
    .open =
        [](int64_t bytes, int64_t pool) {
          return OpenCudaDevice(
              {.memory_bytes = bytes, .cache_bytes = pool, .staging_bytes = 10007});
        },
    .memory_bytes = 256 << 20,
    .long_length = 1000,
    .random_cases = 40,
    .random_work = 1e7};

AttentionExtent PrefillOf(const Backend& backend) {
  AttentionExtent extent;
  if (&backend == &kCudaShort) {
    for (int i = 0; i < 1000; ++i) extent.Add({.q_len = 17, .kv_len = 600});
  } else {
    extent.Add({.q_len = 4096, .kv_len = 4096});
  }
  return extent;
}

// One server for each back end, started at first use and stopped before the CUDA runtime is.
class Servers final : public ::testing::Environment {
 public:
  struct Entry {
    absl::Status status;
    GatedDevice* device = nullptr;
    std::string socket;
    std::unique_ptr<TestServer> server;
  };

  const Entry& For(const Backend& backend) {
    const auto [position, is_new] = entries_.try_emplace(&backend);
    Entry& entry = position->second;
    if (!is_new) return entry;
    OpenedDevice device = backend.open(backend.memory_bytes, /*cache_bytes=*/8 << 20);
    entry.status = device.status();
    if (!device.ok()) return entry;
    auto gated = std::make_unique<GatedDevice>(*std::move(device), PrefillOf(backend));
    entry.device = gated.get();
    gated->TreatAsPrefill(backend.as_prefill);
    entry.socket = absl::StrCat(::testing::TempDir(), "attnd-", getpid(), "-", entries_.size());
    // Roomy batches, so that what CallTogether joins does not depend on the device's speed.
    entry.server = std::make_unique<TestServer>(
        std::move(gated), ServerOptions{.batch = {.bytes = 256 << 20, .seconds = 10},
                                        .shared_memory_socket = entry.socket});
    return entry;
  }

  void TearDown() override { entries_.clear(); }

 private:
  std::map<const Backend*, Entry> entries_;
};

Servers& servers = *static_cast<Servers*>(::testing::AddGlobalTestEnvironment(new Servers));

ATTND_INSTANTIATE_CONTRACT(AttentionContract);
ATTND_INSTANTIATE_ON(CudaPrefill, AttentionContract);
ATTND_INSTANTIATE_ON(CudaShort, AttentionContract);

}  // namespace

void ExpectNear(const char* name, const v1::Tensor& tensor, const std::vector<double>& expected,
                double tolerance) {
  const std::vector<float> values = Floats(tensor);
  ASSERT_EQ(values.size(), expected.size()) << name;
  for (size_t i = 0; i < values.size(); ++i) {
    if (std::isinf(expected[i])) {
      EXPECT_EQ(values[i], expected[i]) << name << "[" << i << "]";
    } else {
      // The second term is float16's step among its smallest numbers.
      EXPECT_NEAR(values[i], expected[i], tolerance * std::abs(expected[i]) + 0x1p-24)
          << name << "[" << i << "]";
    }
  }
}

std::vector<Contract::ParamType> OnBackend(std::string_view name) {
  if (name == "CudaOddStaging") return {{&kCudaOddStaging, v1::DTYPE_BFLOAT16}};
  const Backend* backend =
      std::map<std::string_view, const Backend*>{
          {"Fake", &kFake},           {"Cpu", &kCpu},
          {"Cuda", &kCuda},           {"CudaPrefill", &kCudaPrefill},
          {"CudaShort", &kCudaShort}, {"CudaSm80", &kCudaSm80}}
          .at(name);
  // These change nothing in float32.
  if (backend->as_prefill || backend == &kCudaSm80) {
    return {{backend, v1::DTYPE_FLOAT16}, {backend, v1::DTYPE_BFLOAT16}};
  }
  return {
      {backend, v1::DTYPE_FLOAT32}, {backend, v1::DTYPE_FLOAT16}, {backend, v1::DTYPE_BFLOAT16}};
}

std::string NameOfDType(const ::testing::TestParamInfo<Contract::ParamType>& info) {
  return absl::AsciiStrToLower(
      absl::StripPrefix(v1::DType_Name(std::get<1>(info.param)), "DTYPE_"));
}

void Contract::SetUp() {
  const Servers::Entry& entry = servers.For(backend());
  server_ = entry.server.get();
  device_ = entry.device;
  if (entry.status.ok()) return;
  ASSERT_THAT(&backend(), Not(AnyOf(&kFake, &kCpu))) << entry.status;
  SkipForLackOfGpu(entry.status);
}

Region Contract::OpenRegion(size_t bytes) {
  return client().OpenRegion(servers.For(backend()).socket, bytes).value();
}

const Device& Contract::device() const { return *device_; }
bool Contract::OnGpu() const { return absl::StartsWith(device_->name(), "cuda"); }
bool Contract::OnHopper() const { return absl::EndsWith(device_->description(), "sm_90"); }

void Contract::TreatAsPrefill(bool on) { device_->TreatAsPrefill(on || backend().as_prefill); }

void Contract::ExpectRightKernel(const Request& request, const std::string& kernel) const {
  if (!OnGpu()) return;
  const bool floats = request.q().dtype() == v1::DTYPE_FLOAT32;
  if (*request.v().shape().rbegin() > (floats ? 256 : 512) ||
      (floats && *request.q().shape().rbegin() > 256)) {
    EXPECT_EQ(kernel, "general");
  } else if (OnHopper() && !floats) {
    EXPECT_THAT(kernel, AnyOf("decode", "few-keys", "hopper", "hopper-pair", "hopper-ungrouped",
                              "hopper-pair-grouped", "hopper-short"));
  } else {
    EXPECT_THAT(kernel, AnyOf("decode", "ampere"));
  }
}

void Contract::ExpectRightKernel(const v1::SoftmaxRequest& request, const std::string& kernel) {
  EXPECT_NE(kernel, "");
  EXPECT_EQ(kernel == "none", request.x().data().empty()) << kernel;
}

void Contract::ExpectRightKernel(const v1::GatedDeltaRequest& request,
                                 const std::string& kernel) const {
  if (!OnGpu()) return;
  if (request.q().dtype() != v1::DTYPE_FLOAT32) {
    EXPECT_THAT(kernel, AnyOf("recurrent", "chunked", "context-parallel"));
  } else {
    EXPECT_EQ(kernel, "recurrent");
  }
}

void Contract::WhileSlotsAreBusy(absl::FunctionRef<void()> queue) {
  std::vector<Pending> blockers;
  EXPECT_TRUE(server_->WaitUntilIdle());
  device_->Shut();
  while (std::ssize(blockers) < device_->slot_count()) {
    blockers.push_back(Send(client(), FlatRequest(dtype(), 1, 1)));
    EXPECT_TRUE(Eventually([&] { return device_->waiting() == std::ssize(blockers); }));
  }
  queue();
  device_->Open();
  for (Pending& blocker : blockers) EXPECT_EQ(blocker.answer.get().status(), absl::OkStatus());
}

Request AttentionContract::Normal(RequestSpec spec) {
  spec.dtype = dtype();
  return NormalRequest(spec);
}

void AttentionContract::ExpectResult(const Request& request, const std::vector<double>& out,
                                     const std::vector<double>& lse) {
  TreatAsPrefill(true);
  const Answer as_prefill = Attend(request);
  TreatAsPrefill(false);
  for (const Answer& answer : {as_prefill, Attend(request)}) {
    ASSERT_EQ(answer.status(), absl::OkStatus());
    SCOPED_TRACE(answer->stats().kernel());
    ExpectNear("out", answer->out(), out, Tolerance(dtype()));
    ExpectNear("lse", answer->lse(), lse, Tolerance(dtype()));
  }
}

}  // namespace attnd::testing
