#include "server/engine/attention/operation.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "absl/status/status_macros.h"
#include "server/engine/attention/plan.h"
#include "server/engine/attention/verification.h"
#include "server/engine/cache/operations.h"
#include "server/engine/request/problem_operation.h"

namespace attnd::engine {
namespace {

class AttentionOperation final : public ProblemOperation<ValidAttention> {
 public:
  using ProblemOperation::ProblemOperation;

  int64_t header_bytes() const override {
    const AttentionOptions& options = problem().options;
    return ListBytes(options.q_lens, options.kv_lens, options.q_offsets, options.alibi_slopes,
                     options.sinks, problem().masks, problem().mask_indices) +
           (problem().caches != nullptr ? ListBytes(problem().caches->uses()) : 0);
  }

  absl::Status CheckPayload(const absl::Cord& payload) const override {
    return CheckFreedKeysAreHidden(problem(), payload);
  }

  const void* KernelOn(const Device& device) const override {
    return &device.kernels().AttentionKernelFor(problem().shape, problem().extent);
  }

  bool CanShareBatchWith(const Operation& other) const override {
    const ValidAttention* theirs = ProblemOf(other);
    return theirs != nullptr && theirs->shape == problem().shape;
  }

  absl::Status Plan(std::span<const Operation* const> batch, const Device& device,
                    PlanBuilder& builder) const override {
    return PlanAttention(ProblemsOf(batch), device, builder);
  }

  void FillPadding(std::span<std::byte> reply) const override {
    int64_t padding = int64_t{problem().q.batches} * problem().q.tokens;
    problem().ForEachSequence(
        [&](const RequestSequence& sequence) { padding -= sequence.queries.count; });
    if (padding == 0) return;
    std::ranges::fill(reply.first(problem().out.bytes()), std::byte{0});
    constexpr float kEmptyRow = -INFINITY;
    for (size_t at = problem().lse.start; at < reply.size(); at += sizeof(kEmptyRow)) {
      std::memcpy(&reply[at], &kEmptyRow, sizeof(kEmptyRow));
    }
  }

  double VerificationSeconds() const override { return AttentionVerificationSeconds(problem()); }
  int64_t VerificationBytes() const override { return AttentionVerificationBytes(problem()); }
  int64_t evidence_bytes() const override {
    const std::vector<Evidence> evidence = problem().ListEvidence();
    return evidence.empty() ? 0 : evidence.back().v.end() - evidence.front().k.start;
  }
  absl::StatusOr<Verification> Verify(
      const absl::Cord& payload, const absl::Cord& reply,
      absl::FunctionRef<absl::Status()> still_wanted) const override {
    return VerifyAttention(problem(), payload, reply, still_wanted);
  }
};

}  // namespace

absl::StatusOr<std::unique_ptr<const Operation>> MakeAttention(AttentionHeader header,
                                                               const Limits& limits,
                                                               CacheStore* store) {
  std::shared_ptr<Transaction> caches;
  if (header.caches) {
    ABSL_ASSIGN_OR_RETURN(caches, header.k || header.v ? store->BeginChange(*header.caches)
                                                       : store->BeginRead(*header.caches));
    if (caches->kept() != nullptr) return MakeRepeat(std::move(caches));
  }
  ABSL_ASSIGN_OR_RETURN(ValidAttention problem,
                        ValidateAttention(std::move(header), limits, std::move(caches)));
  return std::make_unique<AttentionOperation>(std::move(problem));
}

}  // namespace attnd::engine
