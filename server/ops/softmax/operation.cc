#include "server/ops/softmax/operation.h"

#include <iterator>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "server/engine/plan_builder.h"
#include "server/ops/common/work.h"

namespace attnd::ops {
namespace {

// Each tensor stays as it was sent and starts on kRowAlignment, so a kernel sees the same strides
// and alignment in any batch.
absl::Status PlanSoftmax(std::span<const ValidSoftmax* const> jobs, const Device& device,
                         engine::PlanBuilder& builder) {
  std::vector<SoftmaxProblem> problems;
  for (int32_t job = 0; job < std::ssize(jobs); ++job) {
    problems.emplace_back(jobs[job]->ForKernel()).out = builder.Align(kRowAlignment);
    builder.Download(StridedCopy::Contiguous(job, 0, jobs[job]->bytes()));
  }
  builder.BeginInputs();
  for (int32_t job = 0; job < std::ssize(jobs); ++job) {
    const auto upload = [&](int64_t start, int64_t bytes) {
      builder.Align(kRowAlignment);
      return builder.Upload(StridedCopy::Contiguous(job, start, bytes));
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

}  // namespace

absl::StatusOr<engine::Operation> MakeSoftmax(SoftmaxHeader header, const Limits& limits) {
  ABSL_ASSIGN_OR_RETURN(ValidSoftmax valid, ValidateSoftmax(std::move(header), limits));
  engine::Operation operation = {.header_bytes = ListBytes(valid.options.sinks),
                                 .batch_key = {"softmax"}};
  const auto* request = RequestWork<ValidSoftmax>::AddTo(operation, std::move(valid), PlanSoftmax);
  if (request->options.verify) operation.verifier = SoftmaxVerifier(*request);
  return operation;
}

}  // namespace attnd::ops
