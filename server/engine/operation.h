// All that the engine knows of an operation.
#ifndef ATTND_SERVER_ENGINE_OPERATION_H_
#define ATTND_SERVER_ENGINE_OPERATION_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "server/device/device.h"
#include "server/engine/batch/plan_builder.h"
#include "server/engine/outcome.h"
#include "server/engine/request/tensor.h"
#include "server/engine/request/verification.h"

namespace attnd::engine {

class Transaction;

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

  // Jobs share a batch only if they have the same kernel, and their operations agree to it.
  virtual const void* KernelOn(const Device& device) const = 0;
  virtual bool CanShareBatchWith(const Operation& other) const = 0;

  // Lays `batch` out. This operation is one of them, and can share a batch with the rest. Together
  // they take no more memory than their costs call for.
  virtual absl::Status Plan(std::span<const Operation* const> batch, const Device& device,
                            PlanBuilder& builder) const = 0;
  // From a dry run of Plan, in time linear in the sequences.
  absl::StatusOr<Cost> CostOn(const Device& device) const {
    PlanBuilder dry_run;
    if (absl::Status status = Plan(std::array{this}, device, dry_run); !status.ok()) return status;
    return dry_run.cost();
  }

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
