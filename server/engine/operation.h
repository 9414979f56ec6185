// All that the engine knows of a request.
#ifndef ATTND_SERVER_ENGINE_OPERATION_H_
#define ATTND_SERVER_ENGINE_OPERATION_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status_macros.h"
#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "server/base/side_effect.h"
#include "server/device/device.h"
#include "server/engine/plan_builder.h"

namespace attnd::engine {

// Jobs share a batch only if theirs are equal.
struct BatchKey {
  // A literal. Jobs with the same one have the same type of Work.
  std::string_view kind;
  std::array<int32_t, 8> shape{};
  // The engine adds the one that each device would use.
  std::vector<std::string_view> kernel_families;

  bool operator==(const BatchKey&) const = default;
};

// What a request needs a device for.
class Work {
 public:
  virtual ~Work() = default;

  // Lays out `batch`, whose members have this one's BatchKey. Together they take no more memory
  // than their costs call for.
  virtual absl::Status Plan(std::span<const Work* const> batch, const Device& device,
                            PlanBuilder& builder) const = 0;

  // From a dry run of Plan, in time linear in the sequences.
  absl::StatusOr<Cost> CostOn(const Device& device) const {
    PlanBuilder dry_run;
    ABSL_RETURN_IF_ERROR(Plan(std::array{this}, device, dry_run));
    return dry_run.cost();
  }
};

// Checks a reply against the reference.
struct Verifier {
  // It is asked now and then, and an error ends the check.
  using StillWanted = absl::FunctionRef<absl::Status()>;

  double seconds = 0;
  // The host memory that it works in.
  int64_t host_bytes = 0;
  // What it needs from caches. The plan downloads that into the reply, after the outputs.
  int64_t snapshot_bytes = 0;
  std::function<absl::StatusOr<Verification>(const absl::Cord& payload, const absl::Cord& reply,
                                             StillWanted still_wanted)>
      run;
};

// A valid request, without its payload, and no larger than a few times its header. Its spans and
// functions may point into `work` and `side_effect`.
struct Operation {
  // What the request's payload and the reply's hold.
  PayloadParts inputs;
  PayloadParts outputs;
  // The memory that lengths and other lists in the header take.
  int64_t header_bytes = 0;

  // If it is null, no device is needed, and the outcome is `answer`.
  std::shared_ptr<const Work> work;
  BatchKey batch_key;
  // Jobs with the same one begin by reading the same memory, which a batch then reads once.
  std::optional<uint64_t> prefix;
  Outcome answer;

  // Each of the rest may be unset.
  std::shared_ptr<SideEffect> side_effect;
  // Refuses values that a header cannot show to be wrong. One quick pass at most.
  std::function<absl::Status(const absl::Cord& payload)> check_payload;
  // Writes the bytes of a new reply that the plan's downloads will not.
  std::function<void(std::span<std::byte> reply)> fill_padding;
  std::optional<Verifier> verifier;

  int64_t snapshot_bytes() const { return verifier ? verifier->snapshot_bytes : 0; }
};

}  // namespace attnd::engine

#endif  // ATTND_SERVER_ENGINE_OPERATION_H_
