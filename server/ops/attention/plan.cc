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
      std::vector<int32_t> tables;
      jobs_[job]->ForEachSequenceOn(*device_, [&](const RequestSequence& request) {
        copies_.AddTable(request.cache->keys(), tables);
      });
      const size_t size = tables.size();
      std::span rest = places_[job].tables = {builder_->Keep(std::move(tables)), size};
      places_[job].first_step = order_.steps().size();
      jobs_[job]->ForEachSequenceOn(*device_, [&](const RequestSequence& request) {
        order_.Add({job, request.queries, rest.first(request.context().pages())});
        rest = rest.subspan(request.context().pages());
      });
    }
    order_.Arrange();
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

  void AddOptions(int32_t job) {
    const AttentionOptions& options = jobs_[job]->options;
    Place& place = places_[job];
    place.alibi_slopes =
        builder_->UploadTable(options.alibi_slopes.data(), options.alibi_slopes.size());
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
      pages += request.context().pages();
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
      if (request.mask != kNoMask) sequence.mask = place.masks[request.mask];
      if (request.cache == nullptr) {
        sequence.kv_row = static_cast<int32_t>(kv_row);
      } else if (const int32_t count = request.context().pages(); count > 0) {
        sequence.pages = pages;
        if (!builder_->dry_run()) pages += count;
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
