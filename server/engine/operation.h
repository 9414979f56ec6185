// All that the engine knows of an operation.
#ifndef ATTND_SERVER_ENGINE_OPERATION_H_
#define ATTND_SERVER_ENGINE_OPERATION_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "server/device/device.h"
#include "server/engine/batch/byte_source.h"
#include "server/engine/batch/parcels.h"
#include "server/engine/outcome.h"
#include "server/engine/request/tensor.h"
#include "server/engine/request/verification.h"

namespace attnd::engine {

class Transaction;

// Blocks of device memory start and end on multiples of this.
inline constexpr int64_t kDeviceAlignment = 256;

struct Cost {
  // Device memory for a batch of this job alone. A multiple of kDeviceAlignment, as is the next.
  int64_t device_bytes = 0;
  // What it may take on top of that in company, for outputs that only the others want.
  int64_t batching_bytes = 0;
  // Estimated time in kernels.
  double seconds = 0;
};

// How one batch runs: one copy in, launches, and one copy out.
struct BatchPlan {
  using Kernel = absl::AnyInvocable<absl::Status(StreamHandle) const>;

  // How each job is computed, for its Stats.
  std::vector<std::string_view> kernels;

  std::span<std::byte> input;
  // Reads `sources`, of which the first are the jobs' payloads in order.
  ParcelList uploads;
  std::vector<ByteSource> sources;
  // Keeps alive what the other sources read.
  std::shared_ptr<const void> tables;

  // The kernels of one launch are queued together. Between launches, a batch can stop. None if
  // there is nothing to compute.
  std::vector<std::vector<Kernel>> launches;

  std::span<std::byte> output;
  // Writes the jobs' replies, in order.
  ParcelList downloads;

  // To the last launch.
  void AddKernel(Kernel kernel) {
    if (launches.empty()) launches.emplace_back();
    launches.back().push_back(std::move(kernel));
  }
};

// A valid request, without its payload. Immutable but for its transaction, and no larger than a few
// times its header.
class Operation {
 public:
  virtual ~Operation() = default;

  // What the request's payload and the reply's hold.
  virtual std::span<const PayloadPart> inputs() const = 0;
  virtual std::span<const PayloadPart> outputs() const = 0;
  // The memory that lengths and other lists in the header take.
  virtual int64_t header_bytes() const = 0;

  // Refuses values that a header cannot show to be wrong. One quick pass at most.
  virtual absl::Status CheckPayload(const absl::Cord& /*payload*/) const {
    return absl::OkStatus();
  }

  // Null if it names no caches. Otherwise it runs on each device that holds some of them, and the
  // cost and the plan are for the sequences there.
  virtual Transaction* transaction() const { return nullptr; }
  // Set if it needs no device. It is then never planned.
  virtual std::optional<Outcome> AnswerAtOnce() const { return std::nullopt; }

  virtual Cost CostOn(const Device& device) const = 0;
  // Jobs share a batch only if they have the same kernel, and their operations agree to it.
  virtual const void* KernelOn(const Device& device) const = 0;
  virtual bool CanShareBatchWith(const Operation& other) const = 0;

  // Lays `batch` out in `memory`, which is as large as their costs call for. This operation is one
  // of them, and can share a batch with the rest. `payloads` must outlive the plan.
  virtual BatchPlan Plan(std::span<const Operation* const> batch,
                         std::span<const absl::Cord* const> payloads, const Device& device,
                         std::span<std::byte> memory) const = 0;

  // Writes the bytes of a new reply that the plan's downloads will not.
  virtual void FillPadding(std::span<std::byte> /*reply*/) const {}

  virtual bool wants_verification() const { return false; }
  virtual double VerificationSeconds() const { return 0; }
  // The host memory that it works in.
  virtual int64_t VerificationBytes() const { return 0; }
  // What verification needs from caches. The plan downloads it into the reply, after the outputs.
  virtual int64_t evidence_bytes() const { return 0; }
  // Only if it is wanted. Asks `still_wanted` now and then, and gives up with its error.
  virtual absl::StatusOr<Verification> Verify(
      const absl::Cord& /*payload*/, const absl::Cord& /*reply*/,
      absl::FunctionRef<absl::Status()> /*still_wanted*/) const {
    return absl::UnimplementedError("this operation has nothing to verify");
  }
};

}  // namespace attnd::engine

#endif  // ATTND_SERVER_ENGINE_OPERATION_H_
