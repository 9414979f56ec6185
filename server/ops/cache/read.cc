#include <iterator>
#include <utility>

#include "absl/status/status_macros.h"
#include "server/base/errors.h"
#include "server/ops/cache/operations.h"
#include "server/ops/common/copy_list.h"
#include "server/ops/common/work.h"

namespace attnd::ops {
namespace {

struct ValidRead {
  std::shared_ptr<store::Transaction> caches;
  std::vector<PayloadPart> inputs;
  std::vector<PayloadPart> outputs;
  // Unused for a state.
  KeyRange positions;
  LayerTensors tensors;
};

absl::Status PlanReads(std::span<const ValidRead* const> jobs, const Device& device,
                       engine::PlanBuilder& builder) {
  CopyList copies(builder);
  for (int32_t job = 0; job < std::ssize(jobs); ++job) {
    const ValidRead& read = *jobs[job];
    const store::CacheUse& use = read.caches->uses().front();
    if (const auto* state = std::get_if<store::StateLayer>(&use.before)) {
      const int64_t bytes = state->format.bytes();
      copies.Contiguous(copies.Address(state->page),
                        builder.Download(StridedCopy::Contiguous(job, 0, bytes)), bytes);
    } else {
      copies.Download(use.old_keys(), read.positions, job, read.tensors);
    }
    builder.Align(kRowAlignment);
  }
  builder.BeginInputs();
  ABSL_RETURN_IF_ERROR(copies.Upload(device));
  copies.AddLaunch();
  builder.NameKernels(jobs.size(), "copy");
  return absl::OkStatus();
}

absl::StatusOr<KeyRange> CheckPositions(const ReadHeader& header, const store::KeyLayer& layer) {
  const int64_t first = header.first.value_or(layer.first_kept);
  const int64_t count = header.count.value_or(std::max<int64_t>(0, layer.length - first));
  if (first < 0 || count < 0) {
    return Invalid("first is ", first, " and count is ", count, ", but neither can be negative");
  }
  if (first < layer.first_kept || first + count > layer.length) {
    return absl::FailedPreconditionError(
        absl::StrCat("first and count ask for positions [", first, ", ", first + count,
                     "), but the layer holds [", layer.first_kept, ", ", layer.length, ")"));
  }
  return KeyRange{static_cast<int32_t>(first), static_cast<int32_t>(first + count)};
}

}  // namespace

absl::StatusOr<engine::Operation> MakeRead(const ReadHeader& header, store::CacheStore& store) {
  ValidRead problem;
  ABSL_ASSIGN_OR_RETURN(problem.caches,
                        store::Transaction::Begin(store, header.caches, store::Access::kRead));
  if (problem.caches->uses().size() != 1) {
    return Invalid("caches names ", problem.caches->uses().size(), " caches, but a read takes one");
  }
  ABSL_ASSIGN_OR_RETURN(const store::PageFormat format, problem.caches->Read());
  if (const auto* state = std::get_if<store::StateFormat>(&format)) {
    const TensorSpec spec{DType::kFloat32, {1, state->heads, state->key_size, state->value_size}};
    problem.outputs = {{"state", spec, state->bytes()}};
  } else {
    const store::KeyLayer& layer = problem.caches->uses().front().old_keys();
    ABSL_ASSIGN_OR_RETURN(problem.positions, CheckPositions(header, layer));
    problem.caches->LimitReading(problem.positions);
    problem.tensors = LayerTensors::Of(layer.format, problem.positions.size(), header.codes);
    const auto& [k, v] = problem.tensors;
    problem.outputs = {{"k", k.spec(), k.bytes()}};
    if (!layer.format.latent) problem.outputs.push_back({"v", v.spec(), v.bytes()});
  }
  engine::Operation operation = {.batch_key = {"read"}};
  RequestWork<ValidRead>::AddTo(operation, std::move(problem), PlanReads);
  return operation;
}

}  // namespace attnd::ops
