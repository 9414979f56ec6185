#include "server/ops/attention/plan.h"

#include <algorithm>
#include <iterator>
#include <optional>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "server/ops/attention/query_order.h"
#include "server/ops/common/copy_list.h"
#include "server/ops/common/row_packer.h"

namespace attnd::ops {
namespace {

using RangeVisitor = absl::FunctionRef<void(const TokenRange&)>;

// The rows of k and v that go to the device: those that are needed, and shared ones once.
void ForEachKeyRange(const ValidAttention& job, const Device& device, RangeVisitor visit) {
  TokenRange shared;
  job.ForEachSequenceOn(device, [&](const RequestSequence& sequence) {
    if (job.shares_keys()) {
      shared.count = std::max(shared.count, sequence.keys.count);
    } else {
      visit(sequence.keys);
    }
  });
  if (shared.count > 0) visit(shared);
}

// Only the store kernel reads the rows of a batch whose caches have codes.
AttentionProblem AsStored(AttentionProblem tensors, const KvFormat& format) {
  if (format.has_codes()) tensors.k.rows = tensors.v.rows = 0;
  tensors.k.dtype = format.key_dtype;
  tensors.v.dtype = format.value_dtype;
  return tensors;
}

// As many keys as the sequence's mask hides, if it hides only the first.
std::optional<int32_t> LeftPadding(const ValidAttention& job, const RequestSequence& request) {
  return job.left_padding.empty() ? std::nullopt : job.left_padding[request.index];
}

bool NeedsMask(const ValidAttention& job, const RequestSequence& request) {
  return request.mask != kNoMask && !LeftPadding(job, request);
}

// The keys that the kernels get.
KeyRange UnpaddedKeys(const ValidAttention& job, const RequestSequence& request) {
  const auto [begin, end] = request.context();
  return {std::max(begin, LeftPadding(job, request).value_or(0)), end};
}

class AttentionLayout {
 public:
  AttentionLayout(std::span<const ValidAttention* const> jobs, const Device& device,
                  engine::PlanBuilder& builder)
      : jobs_(jobs), device_(&device), builder_(&builder), copies_(builder), places_(jobs.size()) {}

  absl::Status Build() && {
    AttentionProblem tensors;
    if (std::ranges::any_of(jobs_, [](const auto* job) { return job->caches != nullptr; })) {
      tensors.pool = device_->cache_memory();
    }
    OrderQueries();
    tensors.out = AddQueryRows<OutputView>(&ValidAttention::out);
    tensors.lse = AddLse(tensors.out);
    for (int32_t job = 0; job < std::ssize(jobs_); ++job) AddSnapshots(job);

    builder_->BeginInputs();
    tensors.q = AddQueryRows<InputView>(&ValidAttention::q);
    tensors.k = AddKeyRows(&ValidAttention::k);
    const AttentionShape& shape = jobs_.front()->shape;
    tensors.values_alias_keys = shape.format.values_alias_keys;
    tensors.v = tensors.values_alias_keys ? InputView{tensors.k.data, tensors.k.rows,
                                                      shape.kv_heads, shape.value_size, shape.dtype}
                                          : AddKeyRows(&ValidAttention::v);
    std::vector problems(jobs_.size(), AsStored(tensors, shape.format));
    for (int32_t job = 0; job < std::ssize(jobs_); ++job) {
      AddOptions(job);
      if (jobs_[job]->caches != nullptr) AddCaches(job, tensors);
      problems[job].pages_on_host = places_[job].tables;
      problems[job].extent = jobs_[job]->extent;
      problems[job].sequences =
          Sequences<AttentionSequence>([this, job](Visit visit) { MakeSequences(job, visit); });
    }
    ABSL_RETURN_IF_ERROR(copies_.Upload(*device_));
    copies_.AddLaunch();
    ABSL_ASSIGN_OR_RETURN(KernelPlan plan, device_->kernels().Plan(problems, builder_->planning()));
    builder_->AddKernels(std::move(plan));
    return absl::OkStatus();
  }

 private:
  using Visit = Sequences<AttentionSequence>::Visit;

  // Where one request is on the device.
  struct Place {
    // Its first in `order_`, or else its first row of q.
    std::optional<size_t> first_step;
    int64_t q_row = 0;
    int64_t kv_row = 0;
    const float* alibi_slopes = nullptr;
    const float* sinks = nullptr;
    std::vector<Mask> masks;
    // The page tables of its caches on this device, end to end: on the host, and there.
    std::span<const int32_t> tables;
    const int32_t* pages = nullptr;
  };

  // A dry run has no page tables, and the order changes no cost.
  void OrderQueries() {
    for (int32_t job = 0; job < std::ssize(jobs_) && !builder_->dry_run(); ++job) {
      if (jobs_[job]->caches == nullptr) continue;
      ListPages(job);
      AddSteps(job);
    }
    order_.Arrange();
  }

  void ListPages(int32_t job) {
    size_t pages = 0;
    jobs_[job]->ForEachSequenceOn(
        *device_, [&](const RequestSequence& request) { pages += request.context().pages(); });
    std::vector<int32_t> tables;
    tables.reserve(pages);
    jobs_[job]->ForEachSequenceOn(*device_, [&](const RequestSequence& request) {
      const auto start = std::ssize(tables);
      copies_.AddTable(request.cache->keys(), tables);
      tables.erase(tables.begin() + start,
                   tables.end() - UnpaddedKeys(*jobs_[job], request).pages());
    });
    const size_t size = tables.size();
    places_[job].tables = {builder_->Keep(std::move(tables)), size};
  }

  void AddSteps(int32_t index) {
    const ValidAttention& job = *jobs_[index];
    std::optional<SharingGrouper> grouper;
    if (jobs_.size() > 1 || job.sequence_count > 1) {
      grouper.emplace(device_->kernels(), job.shape, job.extent);
    }
    const std::vector<float>& slopes = jobs_[FirstWithSameSlopes(index)]->options.alibi_slopes;
    std::span rest = places_[index].tables;
    places_[index].first_step = order_.steps().size();
    job.ForEachSequenceOn(*device_, [&](const RequestSequence& request) {
      const KeyRange keys = UnpaddedKeys(job, request);
      PlannedSequence planned = {job.ForKernel(request), rest.first(keys.pages())};
      rest = rest.subspan(keys.pages());
      planned.sequence.first_kept = keys.begin;
      if (!slopes.empty()) planned.sequence.alibi_slopes = slopes.data();
      QueryOrder::Step step = {index, request.queries};
      if (grouper && !NeedsMask(job, request)) {
        if (const std::optional group = grouper->GroupOf(planned.sequence)) {
          step.pages = group->SharedPages(planned);
          step.group = *group;
        }
      }
      order_.Add(step);
    });
  }

  // In the order of their rows on the device.
  void ForEachQueryRange(absl::FunctionRef<void(int32_t job, const TokenRange&)> visit) {
    int64_t row = 0;
    for (const QueryOrder::Step* step : order_.by_row()) {
      visit(step->job, step->queries);
      row += step->queries.count;
    }
    for (int32_t job = 0; job < std::ssize(jobs_); ++job) {
      if (places_[job].first_step) continue;
      places_[job].q_row = row;
      jobs_[job]->ForEachSequenceOn(*device_, [&](const RequestSequence& request) {
        visit(job, request.queries);
        row += request.queries.count;
      });
    }
  }

  template <typename View>
  View AddQueryRows(TokenTensor ValidAttention::* member) {
    RowPacker<View> rows(*builder_, jobs_.front()->*member);
    int32_t begun = -1;
    ForEachQueryRange([&](int32_t job, const TokenRange& range) {
      if (std::exchange(begun, job) != job) rows.BeginJob(job, jobs_[job]->*member);
      rows.Add(range);
    });
    return std::move(rows).Finish();
  }

  InputView AddKeyRows(TokenTensor ValidAttention::* member) {
    RowPacker<InputView> rows(*builder_, jobs_.front()->*member);
    for (int32_t job = 0; job < std::ssize(jobs_); ++job) {
      places_[job].kv_row = rows.BeginJob(job, jobs_[job]->*member);
      ForEachKeyRange(*jobs_[job], *device_, [&](const TokenRange& range) { rows.Add(range); });
    }
    return std::move(rows).Finish();
  }

  float* AddLse(const OutputView& out) {
    if (std::ranges::none_of(jobs_, [](const auto* job) { return job->options.return_lse; })) {
      builder_->AllowForBatching(ByteCount(DType::kFloat32, out.rows * out.heads));
      return nullptr;
    }
    std::byte* lse = builder_->Align(kDeviceAlignment);
    ForEachQueryRange([&](int32_t job, const TokenRange& range) {
      const StridedCopy copy = jobs_[job]->lse.Rows(range, job, sizeof(float));
      if (jobs_[job]->options.return_lse) {
        builder_->Download(copy);
      } else {
        builder_->Reserve(copy.end());
      }
    });
    return reinterpret_cast<float*>(lse);
  }

  void AddSnapshots(int32_t job) {
    const std::vector<LayerTensors> snapshots = jobs_[job]->ListSnapshots();
    if (snapshots.empty()) return;
    builder_->Align(kDeviceAlignment);
    jobs_[job]->ForEachSequenceOn(*device_, [&](const RequestSequence& request) {
      const store::KeyLayer& layer = request.cache->old_keys();
      copies_.Download(layer, layer.kept(), job, snapshots[request.index]);
    });
  }

  // Steps share keys only if their ALiBi slopes have one address.
  int32_t FirstWithSameSlopes(int32_t job) const {
    const auto slopes_of = [](const ValidAttention* other) {
      return std::as_bytes(std::span(other->options.alibi_slopes));
    };
    if (slopes_of(jobs_[job]).empty()) return job;
    const auto same = [&](const ValidAttention* other) {
      return std::ranges::equal(slopes_of(other), slopes_of(jobs_[job]));
    };
    return static_cast<int32_t>(std::ranges::find_if(jobs_, same) - jobs_.begin());
  }

  void AddOptions(int32_t job) {
    const AttentionOptions& options = jobs_[job]->options;
    Place& place = places_[job];
    const int32_t first = FirstWithSameSlopes(job);
    place.alibi_slopes = first < job ? places_[first].alibi_slopes
                                     : builder_->UploadTable(options.alibi_slopes.data(),
                                                             options.alibi_slopes.size());
    place.sinks = builder_->UploadTable(options.sinks.data(), options.sinks.size());
    for (const MaskTensor& mask : jobs_[job]->masks) {
      place.masks.push_back(mask.OnDevice(builder_->Align(kRowAlignment), mask.aligned_pitch()));
      builder_->Upload(mask.Rows(job, mask.aligned_pitch()));
    }
  }

  void AddCaches(int32_t job, const AttentionProblem& tensors) {
    int64_t kv_row = places_[job].kv_row;
    const auto row_of = [&](const InputView& view) {
      return static_cast<std::byte*>(const_cast<void*>(view.data)) +
             kv_row * view.heads * HeadBytes(view.dtype, view.size);
    };
    size_t pages = 0;
    jobs_[job]->ForEachSequenceOn(*device_, [&](const RequestSequence& request) {
      pages += UnpaddedKeys(*jobs_[job], request).pages();
      copies_.Append(*request.cache, {row_of(tensors.k), row_of(tensors.v)});
      if (!jobs_[job]->shares_keys()) kv_row += request.keys.count;
    });
    places_[job].pages = builder_->UploadTable(places_[job].tables.data(), pages);
  }

  void MakeSequences(int32_t index, Visit visit) const {
    const ValidAttention& job = *jobs_[index];
    const Place& place = places_[index];
    int64_t q_row = place.q_row;
    int64_t kv_row = place.kv_row;
    const int32_t* pages = place.pages;
    size_t step = place.first_step.value_or(0);
    job.ForEachSequenceOn(*device_, [&](const RequestSequence& request) {
      AttentionSequence sequence = job.ForKernel(request);
      sequence.q_row = place.first_step ? order_.steps()[step++].row : static_cast<int32_t>(q_row);
      sequence.alibi_slopes = place.alibi_slopes;
      sequence.sinks = place.sinks;
      if (NeedsMask(job, request)) sequence.mask = place.masks[request.mask];
      const KeyRange keys = UnpaddedKeys(job, request);
      sequence.first_kept = keys.begin;
      if (request.cache == nullptr) {
        sequence.kv_row = static_cast<int32_t>(kv_row);
      } else if (keys.pages() > 0) {
        sequence.pages = pages;
        if (!builder_->dry_run()) pages += keys.pages();
      }
      visit(sequence);
      q_row += sequence.q_len;
      if (!job.shares_keys()) kv_row += request.keys.count;
    });
  }

  std::span<const ValidAttention* const> jobs_;
  const Device* device_;
  engine::PlanBuilder* builder_;
  CopyList copies_;
  std::vector<Place> places_;
  QueryOrder order_;
};

}  // namespace

absl::Status PlanAttention(std::span<const ValidAttention* const> jobs, const Device& device,
                           engine::PlanBuilder& builder) {
  return AttentionLayout(jobs, device, builder).Build();
}

}  // namespace attnd::ops
