#include "server/engine/softmax/operation.h"

#include <iterator>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "server/engine/batch/plan_builder.h"
#include "server/engine/request/problem_operation.h"
#include "server/engine/softmax/verification.h"

namespace attnd::engine {
namespace {

// An empty x never reaches a kernel.
SoftmaxTraits TraitsOf(const ValidSoftmax& softmax, const SoftmaxKernel& kernel) {
  if (softmax.bytes() == 0) return {.strategy = "none"};
  return kernel.Traits(softmax.ForKernel());
}

// Each tensor stays as it was sent and starts on kRowAlignment, so a kernel sees the same strides
// and alignment in any batch.
SoftmaxProblem AddInputs(const ValidSoftmax& softmax, int32_t job, PlanBuilder& builder) {
  SoftmaxProblem problem = softmax.ForKernel();
  problem.x = builder.Align(kRowAlignment);
  builder.Upload(Parcel::Contiguous(job, 0, softmax.bytes()));
  if (softmax.mask) {
    problem.mask.data = builder.Align(kRowAlignment);
    builder.Upload(Parcel::Contiguous(job, softmax.mask->start, softmax.mask->bytes()));
  }
  problem.sinks = builder.UploadTable<float>(softmax.options.sinks);
  return problem;
}

class SoftmaxOperation final : public ProblemOperation<ValidSoftmax> {
 public:
  using ProblemOperation::ProblemOperation;

  int64_t header_bytes() const override { return ListBytes(problem().options.sinks); }

  Cost CostOn(const Device& device) const override {
    const SoftmaxTraits traits = TraitsOf(problem(), device.softmax_kernel());
    // x, the mask, the sinks and out are each aligned, and the outputs begin a block.
    const int64_t bytes = TotalBytes(inputs()) + header_bytes() + problem().bytes() +
                          traits.scratch_bytes + 4 * kRowAlignment + kDeviceAlignment;
    return {.device_bytes = RoundUp(bytes, kDeviceAlignment), .seconds = traits.seconds};
  }
  const void* KernelOn(const Device& device) const override { return &device.softmax_kernel(); }

  bool CanShareBatchWith(const Operation& other) const override {
    return ProblemOf(other) != nullptr;
  }

  // The inputs of each job in turn, then each out, then the scratch memory of them all.
  BatchPlan Plan(std::span<const Operation* const> batch,
                 std::span<const absl::Cord* const> payloads, const Device& device,
                 std::span<std::byte> memory) const override {
    const SoftmaxKernel& kernel = device.softmax_kernel();
    const std::vector<const ValidSoftmax*> jobs = ProblemsOf(batch);
    PlanBuilder builder(payloads, memory);
    std::vector<SoftmaxProblem> problems;
    for (int32_t job = 0; job < std::ssize(jobs); ++job) {
      if (jobs[job]->bytes() > 0) problems.push_back(AddInputs(*jobs[job], job, builder));
    }

    builder.BeginOutputs();
    std::vector<std::string_view> strategies;
    int64_t scratch_bytes = 0;
    auto next = problems.begin();
    for (int32_t job = 0; job < std::ssize(jobs); ++job) {
      const SoftmaxTraits traits = TraitsOf(*jobs[job], kernel);
      strategies.push_back(traits.strategy);
      scratch_bytes += traits.scratch_bytes;
      if (jobs[job]->bytes() == 0) continue;
      (next++)->out = builder.Download(Parcel::Contiguous(job, 0, jobs[job]->bytes()));
      builder.Align(kRowAlignment);
    }
    void* scratch = builder.Reserve(scratch_bytes);

    BatchPlan plan = std::move(builder).Finish();
    plan.kernels = std::move(strategies);
    if (problems.empty()) return plan;
    plan.AddKernel([&kernel, problems = std::move(problems), scratch](StreamHandle stream) {
      return kernel.Run(problems, scratch, stream);
    });
    return plan;
  }

  double VerificationSeconds() const override { return SoftmaxVerificationSeconds(problem()); }
  int64_t VerificationBytes() const override { return SoftmaxVerificationBytes(problem()); }
  absl::StatusOr<Verification> Verify(
      const absl::Cord& payload, const absl::Cord& reply,
      absl::FunctionRef<absl::Status()> still_wanted) const override {
    return VerifySoftmax(problem(), payload, reply, still_wanted);
  }
};

}  // namespace

absl::StatusOr<std::unique_ptr<const Operation>> MakeSoftmax(SoftmaxHeader header,
                                                             const Limits& limits) {
  ABSL_ASSIGN_OR_RETURN(ValidSoftmax softmax, ValidateSoftmax(std::move(header), limits));
  return std::make_unique<SoftmaxOperation>(std::move(softmax));
}

}  // namespace attnd::engine
