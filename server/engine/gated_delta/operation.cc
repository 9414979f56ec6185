#include "server/engine/gated_delta/operation.h"

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "server/engine/cache/operations.h"
#include "server/engine/gated_delta/plan.h"
#include "server/engine/gated_delta/verification.h"
#include "server/engine/request/problem_operation.h"

namespace attnd::engine {
namespace {

class GatedDeltaOperation final : public ProblemOperation<ValidGatedDelta> {
 public:
  using ProblemOperation::ProblemOperation;

  int64_t header_bytes() const override {
    return ListBytes(problem().options.lens) +
           (problem().caches != nullptr ? ListBytes(problem().caches->uses()) : 0);
  }

  absl::Status CheckPayload(const absl::Cord& payload) const override {
    return CheckDecay(problem(), payload);
  }

  const void* KernelOn(const Device& device) const override {
    return &device.kernels().GatedDeltaKernelFor(problem().shape, problem().Lengths());
  }

  bool CanShareBatchWith(const Operation& other) const override {
    const ValidGatedDelta* theirs = ProblemOf(other);
    return theirs != nullptr && theirs->shape == problem().shape;
  }

  absl::Status Plan(std::span<const Operation* const> batch, const Device& device,
                    PlanBuilder& builder) const override {
    return PlanGatedDelta(ProblemsOf(batch), device, builder);
  }

  void FillPadding(std::span<std::byte> reply) const override {
    const TokenTensor& out = problem().out;
    int64_t padding = int64_t{out.batches} * out.tokens;
    problem().ForEachSequence(
        [&](int32_t /*index*/, const TokenRange& tokens) { padding -= tokens.count; });
    if (padding > 0) std::ranges::fill(reply.first(out.bytes()), std::byte{0});
  }

  double VerificationSeconds() const override { return GatedDeltaVerificationSeconds(problem()); }
  int64_t VerificationBytes() const override { return GatedDeltaVerificationBytes(problem()); }
  int64_t evidence_bytes() const override {
    return problem().has_evidence() ? 2 * problem().state_bytes() : 0;
  }
  absl::StatusOr<Verification> Verify(
      const absl::Cord& payload, const absl::Cord& reply,
      absl::FunctionRef<absl::Status()> still_wanted) const override {
    return VerifyGatedDelta(problem(), payload, reply, still_wanted);
  }
};

}  // namespace

absl::StatusOr<std::unique_ptr<const Operation>> MakeGatedDelta(GatedDeltaHeader header,
                                                                const Limits& limits,
                                                                CacheStore* store) {
  std::shared_ptr<Transaction> caches;
  if (header.caches) {
    ABSL_ASSIGN_OR_RETURN(caches, store->BeginChange(*header.caches));
    if (caches->kept() != nullptr) return MakeRepeat(std::move(caches));
  }
  ABSL_ASSIGN_OR_RETURN(ValidGatedDelta problem,
                        ValidateGatedDelta(std::move(header), limits, std::move(caches)));
  return std::make_unique<GatedDeltaOperation>(std::move(problem));
}

}  // namespace attnd::engine
