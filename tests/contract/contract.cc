#include "tests/contract/contract.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <string>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "server/device/cpu_device.h"
#include "server/device/cuda_device.h"
#include "tests/contract/gated_device.h"
#include "tests/support/gpu.h"

namespace attnd::testing {
namespace {

using ::testing::AnyOf;
using ::testing::Combine;
using ::testing::Values;
using OpenedDevice = absl::StatusOr<std::unique_ptr<Device>>;

constexpr Backend kFake = {.open = [](int64_t bytes) -> OpenedDevice {
                             return FakeDevice::Create({.memory_bytes = bytes});
                           },
                           .memory_bytes = 64 << 20,
                           .long_length = 300,
                           .random_cases = 80,
                           .random_work = 3e6};
constexpr Backend kCpu = {
    .open = [](int64_t bytes) { return OpenCpuDevice({.memory_bytes = bytes}); },
    .memory_bytes = 1 << 30,
    .long_length = 2100,
    .random_cases = 100,
    .random_work = 2e7};
constexpr Backend kCuda = {
    .open = [](int64_t bytes) { return OpenCudaDevice({.memory_bytes = bytes}); },
    .memory_bytes = int64_t{2} << 30,
    .long_length = 4200,
    .random_cases = 150,
    .random_work = 1e8};
// Pieces of a transfer end inside elements, rows and descriptors.
constexpr Backend kCudaOddStaging = {
    .open =
        [](int64_t bytes) {
          return OpenCudaDevice({.memory_bytes = bytes, .staging_bytes = 10007});
        },
    .memory_bytes = 256 << 20,
    .long_length = 1000,
    .random_cases = 40,
    .random_work = 1e7};

// One server for each back end, started at first use and stopped before the CUDA runtime is.
class Servers final : public ::testing::Environment {
 public:
  struct Entry {
    absl::Status status;
    GatedDevice* device = nullptr;
    std::unique_ptr<TestServer> server;
  };

  const Entry& For(const Backend& backend) {
    const auto [position, is_new] = entries_.try_emplace(&backend);
    Entry& entry = position->second;
    if (!is_new) return entry;
    OpenedDevice device = backend.open(backend.memory_bytes);
    entry.status = device.status();
    if (!device.ok()) return entry;
    auto gated = std::make_unique<GatedDevice>(*std::move(device));
    entry.device = gated.get();
    // Roomy batches, so that what AttendTogether joins does not depend on the device's speed.
    entry.server = std::make_unique<TestServer>(
        std::move(gated), ServerOptions{.batch = {.bytes = 256 << 20, .seconds = 10}});
    return entry;
  }

  void TearDown() override { entries_.clear(); }

 private:
  std::map<const Backend*, Entry> entries_;
};

Servers& servers = *static_cast<Servers*>(::testing::AddGlobalTestEnvironment(new Servers));

void ExpectRightKernel(const Device& device, const Request& request, const v1::Stats& stats) {
  EXPECT_EQ(stats.device(), device.name());
  if (!absl::StartsWith(device.name(), "cuda")) return;
  const int64_t size = std::max(*request.k().shape().rbegin(), *request.v().shape().rbegin());
  if (request.q().dtype() == v1::DTYPE_FLOAT32 || size > 256) {
    EXPECT_EQ(stats.kernel(), "general");
  } else if (absl::StrContains(device.description(), "H100") ||
             absl::StrContains(device.description(), "H200")) {
    EXPECT_EQ(stats.kernel(), "hopper");
  } else {
    EXPECT_THAT(stats.kernel(), AnyOf("hopper", "general"));
  }
}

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

std::string NameOfDType(const ::testing::TestParamInfo<AttentionContract::ParamType>& info) {
  return absl::AsciiStrToLower(
      absl::StripPrefix(v1::DType_Name(std::get<1>(info.param)), "DTYPE_"));
}

auto EveryDType(const Backend& backend) {
  return Combine(Values(&backend),
                 Values(v1::DTYPE_FLOAT32, v1::DTYPE_FLOAT16, v1::DTYPE_BFLOAT16));
}

INSTANTIATE_TEST_SUITE_P(Fake, AttentionContract, EveryDType(kFake), NameOfDType);
INSTANTIATE_TEST_SUITE_P(Cpu, AttentionContract, EveryDType(kCpu), NameOfDType);
INSTANTIATE_TEST_SUITE_P(Cuda, AttentionContract, EveryDType(kCuda), NameOfDType);
INSTANTIATE_TEST_SUITE_P(CudaOddStaging, AttentionContract,
                         Combine(Values(&kCudaOddStaging), Values(v1::DTYPE_BFLOAT16)),
                         NameOfDType);

}  // namespace

void AttentionContract::SetUp() {
  const Servers::Entry& entry = servers.For(backend());
  server_ = entry.server.get();
  device_ = entry.device;
  if (entry.status.ok()) return;
  ASSERT_THAT(&backend(), AnyOf(&kCuda, &kCudaOddStaging)) << entry.status;
  SkipForLackOfGpu(entry.status);
}

Request AttentionContract::Normal(RequestSpec spec) {
  spec.dtype = dtype();
  return NormalRequest(spec);
}

Answer AttentionContract::Attend(const Request& request) {
  Answer answer = server_->Attend(request);
  if (answer.ok()) ExpectRightKernel(*device_, request, answer->stats());
  return answer;
}

std::vector<Answer> AttentionContract::AttendTogether(const std::vector<Request>& requests) {
  std::vector<Pending> blockers;
  std::vector<Pending> calls;
  EXPECT_TRUE(server_->WaitUntilIdle());
  device_->Shut();
  while (std::ssize(blockers) < device_->slot_count()) {
    blockers.push_back(Send(client(), Flat(1, 1)));
    EXPECT_TRUE(Eventually([&] { return device_->waiting() == std::ssize(blockers); }));
  }
  for (const Request& request : requests) {
    calls.push_back(Send(client(), request));
    EXPECT_TRUE(server_->WaitUntilQueued(std::ssize(calls)));
  }
  device_->Open();

  for (Pending& blocker : blockers) EXPECT_EQ(blocker.answer.get().status(), absl::OkStatus());
  std::vector<Answer> answers;
  for (Pending& call : calls) {
    const Answer& answer = answers.emplace_back(call.answer.get());
    EXPECT_EQ(answer.ok() ? answer->stats().batch_size() : 0, requests.size()) << answer.status();
  }
  return answers;
}

void AttentionContract::ExpectResult(const Request& request, const std::vector<double>& out,
                                     const std::vector<double>& lse) {
  const Answer answer = Attend(request);
  ASSERT_EQ(answer.status(), absl::OkStatus());
  ExpectNear("out", answer->out(), out, Tolerance(dtype()));
  ExpectNear("lse", answer->lse(), lse, Tolerance(dtype()));
}

}  // namespace attnd::testing
