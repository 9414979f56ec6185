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

class SoftmaxOperation final : public ProblemOperation<ValidSoftmax> {
 public:
  using ProblemOperation::ProblemOperation;

  int64_t header_bytes() const override { return ListBytes(problem().options.sinks); }

  const void* KernelOn(const Device& device) const override {
    return &device.kernels().softmax_kernel();
  }

  bool CanShareBatchWith(const Operation& other) const override {
    return ProblemOf(other) != nullptr;
  }

  // Each tensor stays as it was sent and starts on kRowAlignment, so a kernel sees the same strides
  // and alignment in any batch.
  absl::Status Plan(std::span<const Operation* const> batch, const Device& device,
                    PlanBuilder& builder) const override {
    const std::vector<const ValidSoftmax*> jobs = ProblemsOf(batch);
    std::vector<SoftmaxProblem> problems;
    for (int32_t job = 0; job < std::ssize(jobs); ++job) {
      problems.emplace_back(jobs[job]->ForKernel()).out = builder.Align(kRowAlignment);
      builder.Download(Parcel::Contiguous(job, 0, jobs[job]->bytes()));
    }
    builder.BeginInputs();
    for (int32_t job = 0; job < std::ssize(jobs); ++job) {
      const auto upload = [&](int64_t start, int64_t bytes) {
        builder.Align(kRowAlignment);
        return builder.Upload(Parcel::Contiguous(job, start, bytes));
      };
      const auto& mask = jobs[job]->mask;
      const std::vector<float>& sinks = jobs[job]->options.sinks;
      problems[job].x = upload(0, jobs[job]->bytes());
      if (mask) problems[job].mask.data = upload(mask->start, mask->bytes());
      problems[job].sinks = builder.UploadTable(sinks.data(), sinks.size());
    }
    ABSL_ASSIGN_OR_RETURN(KernelPlan plan, device.kernels().Plan(problems, builder.planning()));
    builder.AddKernels(std::move(plan));
    return absl::OkStatus();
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
