// Truncating and selecting.
#include <algorithm>
#include <iterator>
#include <numeric>
#include <string_view>
#include <utility>

#include "absl/status/status_macros.h"
#include "server/base/errors.h"
#include "server/ops/cache/operations.h"
#include "server/ops/common/copy_list.h"
#include "server/ops/common/work.h"

namespace attnd::ops {
namespace {

struct ValidCut {
  std::shared_ptr<store::Transaction> caches;
  std::vector<PayloadPart> inputs;
  std::vector<PayloadPart> outputs;
};

absl::Status PlanCuts(std::span<const ValidCut* const> jobs, const Device& device,
                      engine::PlanBuilder& builder) {
  CopyList copies(builder);
  builder.BeginInputs();
  for (const ValidCut* job : jobs) {
    for (const store::LayerCut& cut : job->caches->cuts()) {
      if (&cut.use->device() == &device) copies.Move(cut);
    }
  }
  ABSL_RETURN_IF_ERROR(copies.Upload(device));
  copies.AddLaunch();
  builder.NameKernels(jobs.size(), "copy");
  return absl::OkStatus();
}

absl::Status CheckNotNegative(std::string_view name, std::span<const int32_t> values) {
  const auto found = std::ranges::find_if(values, [](int32_t value) { return value < 0; });
  if (found == values.end()) return absl::OkStatus();
  return Invalid(name, "[", found - values.begin(), "] is ", *found, ", but cannot be negative");
}

// Of entries [first, end).
absl::Status CheckRising(std::string_view name, std::span<const int32_t> values, size_t first,
                         size_t end) {
  for (size_t i = first + 1; i < end; ++i) {
    if (values[i] > values[i - 1]) continue;
    return Invalid(name, "[", i, "] is ", values[i], " and follows ", values[i - 1],
                   ", but they must rise");
  }
  return absl::OkStatus();
}

// Takes the request's `layers`.
absl::StatusOr<std::vector<int32_t>> LayersOf(CutHeader& header) {
  if (header.caches.layer) {
    if (!header.layers.empty()) return Invalid("caches.layer and layers are both set; give one");
    return std::vector{*header.caches.layer};
  }
  ABSL_RETURN_IF_ERROR(CheckNotNegative("layers", header.layers));
  ABSL_RETURN_IF_ERROR(CheckRising("layers", header.layers, 0, header.layers.size()));
  return std::move(header.layers);
}

absl::StatusOr<std::vector<std::vector<int32_t>>> PositionsOf(CutHeader& header, size_t caches) {
  if (header.counts.empty() && (caches == 1 || header.positions.empty())) {
    header.counts.assign(caches, static_cast<int32_t>(header.positions.size()));
  }
  ABSL_RETURN_IF_ERROR(CheckNotNegative("counts", header.counts));
  const int64_t sum = std::reduce(header.counts.begin(), header.counts.end(), int64_t{0});
  if (header.counts.size() != caches || sum != std::ssize(header.positions)) {
    return Invalid("counts has ", header.counts.size(), " entries that add up to ", sum,
                   ", but needs ", caches, ", one for each cache, that add up to the ",
                   header.positions.size(), " of positions");
  }
  std::vector<std::vector<int32_t>> positions;
  for (size_t first = 0; const int32_t count : header.counts) {
    const int32_t start = header.starts[header.starts.size() == 1 ? 0 : positions.size()];
    if (count > 0 && header.positions[first] < start) {
      return Invalid("positions[", first, "] is ", header.positions[first],
                     ", which is before the start, ", start,
                     "; positions count from the layer's first token, and not from the start");
    }
    ABSL_RETURN_IF_ERROR(CheckRising("positions", header.positions, first, first + count));
    const std::span own = std::span(header.positions).subspan(first, count);
    positions.emplace_back(own.begin(), own.end());
    first += count;
  }
  return positions;
}

}  // namespace

absl::StatusOr<engine::Operation> MakeCut(CutHeader header, store::CacheStore& store) {
  const std::string_view name = header.selects ? "starts" : "lengths";
  ABSL_RETURN_IF_ERROR(CheckNotNegative(name, header.starts));
  ValidCut valid;
  ABSL_ASSIGN_OR_RETURN(valid.caches,
                        store::Transaction::Begin(store, header.caches, store::Access::kChange));
  if (valid.caches->answered() != nullptr) return KeptReply(std::move(valid.caches));
  engine::Operation operation = {.header_bytes =
                                     ListBytes(header.layers, header.starts, header.positions)};
  const size_t caches = valid.caches->uses().size();
  const size_t max_count =
      header.selects ? caches : caches * std::max<size_t>(header.layers.size(), 1);
  if (const size_t count = header.starts.size();
      count != 1 && count != caches && count != max_count) {
    return Invalid(
        name, " has ", count, " entries, but needs 1, or ", caches, " for one a cache",
        max_count == caches ? "" : absl::StrCat(", or ", max_count, " for one a cache and layer"));
  }
  store::CutRequest request;
  ABSL_ASSIGN_OR_RETURN(request.layers, LayersOf(header));
  if (header.selects) {
    ABSL_ASSIGN_OR_RETURN(request.positions, PositionsOf(header, caches));
  }
  request.starts = std::move(header.starts);
  ABSL_RETURN_IF_ERROR(valid.caches->Cut(std::move(request)));

  const std::span<const store::LayerCut> cuts = valid.caches->cuts();
  operation.header_bytes += ListBytes(cuts);
  if (std::ranges::all_of(cuts, [](const store::LayerCut& cut) { return cut.moved.empty(); })) {
    operation.header_bytes += ListBytes(valid.caches->uses());
    operation.side_effect = std::move(valid.caches);
  } else {
    operation.batch_key = {"select"};
    RequestWork<ValidCut>::AddTo(operation, std::move(valid), PlanCuts);
  }
  return operation;
}

}  // namespace attnd::ops
