#include "server/engine/attention_operation.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "absl/status/status_macros.h"
#include "server/engine/attention_plan.h"
#include "server/engine/attention_verification.h"

namespace attnd::engine {
namespace {

template <typename... Lists>
int64_t ListBytes(const Lists&... lists) {
  return static_cast<int64_t>((std::span(lists).size_bytes() + ...));
}

class AttentionOperation final : public Operation {
 public:
  explicit AttentionOperation(AttentionProblem problem) : problem_(std::move(problem)) {}

  std::span<const PayloadPart> inputs() const override { return problem_.inputs; }
  std::span<const PayloadPart> outputs() const override { return problem_.outputs; }

  int64_t header_bytes() const override {
    const AttentionOptions& options = problem_.options;
    return ListBytes(options.q_lens, options.kv_lens, options.q_offsets, options.alibi_slopes,
                     options.sinks, problem_.masks, problem_.mask_indices);
  }

  Cost CostOn(const Device& device) const override {
    return AttentionCost(problem_, device.AttentionKernelFor(problem_.shape));
  }

  bool CanShareBatchWith(const Operation& other) const override {
    const auto* attention = dynamic_cast<const AttentionOperation*>(&other);
    return attention != nullptr && attention->problem_.shape == problem_.shape;
  }

  BatchPlan Plan(std::span<const Operation* const> batch,
                 std::span<const absl::Cord* const> payloads, const Device& device,
                 std::span<std::byte> memory) const override {
    std::vector<const AttentionProblem*> problems;
    for (const Operation* operation : batch) {
      problems.push_back(&static_cast<const AttentionOperation*>(operation)->problem_);
    }
    return PlanAttention(problems, payloads, device.AttentionKernelFor(problem_.shape), memory);
  }

  void FillPadding(std::span<std::byte> reply) const override {
    int64_t padding = int64_t{problem_.q.batches} * problem_.q.tokens;
    problem_.ForEachSequence(
        [&](const RequestSequence& sequence) { padding -= sequence.queries.count; });
    if (padding == 0) return;
    std::ranges::fill(reply.first(problem_.out.bytes()), std::byte{0});
    constexpr float kEmptyRow = -INFINITY;
    for (size_t at = problem_.lse.start; at < reply.size(); at += sizeof(kEmptyRow)) {
      std::memcpy(&reply[at], &kEmptyRow, sizeof(kEmptyRow));
    }
  }

  bool wants_verification() const override { return problem_.options.verify; }
  double VerificationSeconds() const override { return AttentionVerificationSeconds(problem_); }
  absl::StatusOr<Verification> Verify(
      const absl::Cord& payload, const absl::Cord& reply,
      absl::FunctionRef<absl::Status()> still_wanted) const override {
    return VerifyAttention(problem_, payload, reply, still_wanted);
  }

 private:
  AttentionProblem problem_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<const Operation>> MakeAttention(AttentionHeader header,
                                                               const Limits& limits) {
  ABSL_ASSIGN_OR_RETURN(AttentionProblem problem, ValidateAttention(std::move(header), limits));
  return std::make_unique<AttentionOperation>(std::move(problem));
}

}  // namespace attnd::engine
