#include <utility>

#include "absl/status/status_macros.h"
#include "server/engine/cache/copy_list.h"
#include "server/engine/cache/operations.h"
#include "server/engine/errors.h"
#include "server/engine/request/problem_operation.h"

namespace attnd::engine {
namespace {

struct ReadProblem {
  std::shared_ptr<Transaction> caches;
  std::vector<PayloadPart> inputs;
  std::vector<PayloadPart> outputs;
  // Unused for a state.
  KeyRange positions;
  TokenTensor k;
  TokenTensor v;

  const Layer& layer() const { return caches->uses().front().before; }
};

class ReadOperation final : public ProblemOperation<ReadProblem> {
 public:
  using ProblemOperation::ProblemOperation;

  int64_t header_bytes() const override { return 0; }

  const void* KernelOn(const Device& device) const override {
    return &device.kernels().copy_kernel();
  }
  bool CanShareBatchWith(const Operation& /*other*/) const override { return false; }

  absl::Status Plan(std::span<const Operation* const> /*batch*/, const Device& device,
                    PlanBuilder& builder) const override {
    const Layer& layer = problem().layer();
    CopyList copies(builder);
    if (layer.shape.recurrent) {
      const int64_t bytes = layer.shape.state_bytes();
      copies.Contiguous(layer.state.get(), builder.Download(Parcel::Contiguous(0, 0, bytes)),
                        bytes);
    } else {
      const auto download = [&](const TokenTensor& tensor) {
        return builder.Download(tensor.Rows({.count = tensor.tokens}, 0, tensor.device_pitch()));
      };
      copies.Gather(layer, problem().positions, {download(problem().k), download(problem().v)});
    }
    builder.BeginInputs();
    copies.Upload();
    copies.AddLaunch(device);
    builder.NameKernels(1, "copy");
    return absl::OkStatus();
  }
};

absl::StatusOr<KeyRange> CheckPositions(const ReadHeader& header, const Layer& layer) {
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

absl::StatusOr<std::unique_ptr<const Operation>> MakeRead(const ReadHeader& header,
                                                          CacheStore& store) {
  ReadProblem problem;
  ABSL_ASSIGN_OR_RETURN(problem.caches, store.BeginRead(header.caches));
  if (problem.caches->uses().size() != 1) {
    return Invalid("caches names ", problem.caches->uses().size(), " caches, but a read takes one");
  }
  ABSL_ASSIGN_OR_RETURN(const LayerShape shape, problem.caches->Read(/*keys_only=*/false));
  if (shape.recurrent) {
    const TensorSpec spec{shape.dtype, {1, shape.heads, shape.key_size, shape.value_size}};
    problem.outputs = {{"state", spec, shape.state_bytes()}};
  } else {
    ABSL_ASSIGN_OR_RETURN(problem.positions, CheckPositions(header, problem.layer()));
    problem.k = problem.v = {.dtype = shape.dtype,
                             .tokens = problem.positions.size(),
                             .heads = shape.heads,
                             .size = shape.key_size};
    problem.v.size = shape.value_size;
    problem.v.start = problem.k.end();
    problem.outputs = {{"k", problem.k.spec(), problem.k.bytes()},
                       {"v", problem.v.spec(), problem.v.bytes()}};
  }
  return std::make_unique<ReadOperation>(std::move(problem));
}

}  // namespace attnd::engine
