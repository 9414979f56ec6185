#include "server/ops/gated_delta/plan.h"

#include <iterator>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "server/ops/common/copy_list.h"
#include "server/ops/common/row_packer.h"

namespace attnd::ops {
namespace {

// A request's gate, from one of its rows on.
Gate GateFrom(const std::optional<TokenTensor>& tensor, const std::byte* data, int64_t row) {
  if (!tensor) return {};
  return {.data = data + row * tensor->heads * tensor->head_bytes(),
          .dtype = tensor->dtype,
          .token_stride = tensor->heads * tensor->size,
          .head_stride = tensor->heads == 1 ? 0 : tensor->size};
}

class GatedDeltaLayout {
 public:
  GatedDeltaLayout(std::span<const ValidGatedDelta* const> jobs, const Device& device,
                   engine::PlanBuilder& builder)
      : jobs_(jobs), device_(&device), builder_(&builder), copies_(builder), places_(jobs.size()) {}

  absl::Status Build() && {
    GatedDeltaProblem tensors = {.out = AddRows<OutputView>(&ValidGatedDelta::out),
                                 .gate_per_channel = jobs_.front()->shape.gate_per_channel};
    for (int32_t job = 0; job < std::ssize(jobs_); ++job) AddFinalStates(job);

    builder_->BeginInputs();
    tensors.q = AddRows<InputView>(&ValidGatedDelta::q);
    tensors.k = AddRows<InputView>(&ValidGatedDelta::k);
    tensors.v = AddRows<InputView>(&ValidGatedDelta::v);
    std::vector problems(jobs_.size(), tensors);
    for (int32_t job = 0; job < std::ssize(jobs_); ++job) {
      AddOptions(job);
      problems[job].lengths = jobs_[job]->Lengths();
      problems[job].sequences =
          Sequences<GatedDeltaSequence>([this, job](Visit visit) { MakeSequences(job, visit); });
    }
    ABSL_RETURN_IF_ERROR(copies_.Upload(*device_));
    ABSL_ASSIGN_OR_RETURN(KernelPlan plan, device_->kernels().Plan(problems, builder_->planning()));
    builder_->AddKernels(std::move(plan));
    copies_.AddLaunch();
    return absl::OkStatus();
  }

 private:
  using Visit = Sequences<GatedDeltaSequence>::Visit;

  // Where one request is on the device.
  struct Place {
    int64_t row = 0;
    std::byte* final_states = nullptr;
    const std::byte* initial_states = nullptr;
    const std::byte* token_mask = nullptr;
    const std::byte* g = nullptr;
    const std::byte* beta = nullptr;
  };

  template <typename View>
  View AddRows(TokenTensor ValidGatedDelta::* member) {
    RowPacker<View> rows(*builder_, jobs_.front()->*member);
    for (int32_t job = 0; job < std::ssize(jobs_); ++job) {
      places_[job].row = rows.BeginJob(job, jobs_[job]->*member);
      jobs_[job]->ForEachSequenceOn(
          *device_, [&](int32_t /*index*/, const TokenRange& tokens) { rows.Add(tokens); });
    }
    return std::move(rows).Finish();
  }

  // With caches, they are downloaded only for verification, and the initial ones after them.
  void AddFinalStates(int32_t job) {
    const ValidGatedDelta& request = *jobs_[job];
    const auto download = [&](int64_t start, int64_t bytes) {
      builder_->Align(kRowAlignment);
      return builder_->Download(StridedCopy::Contiguous(job, request.out.end() + start, bytes));
    };
    if (request.caches == nullptr) places_[job].final_states = download(0, request.state_bytes());
    if (!request.has_snapshots()) return;
    const int64_t bytes = request.sequence_state_bytes();
    request.ForEachSequenceOn(*device_, [&](int32_t index, const TokenRange& /*tokens*/) {
      const store::CacheUse& use = request.caches->uses()[index];
      copies_.Contiguous(copies_.Address(use.state().page), download(index * bytes, bytes), bytes);
      if (!use.old_state().page) return;
      copies_.Contiguous(copies_.Address(use.old_state().page),
                         download(request.state_bytes() + index * bytes, bytes), bytes);
    });
  }

  void AddOptions(int32_t job) {
    const ValidGatedDelta& request = *jobs_[job];
    const auto upload = [&](int64_t start, int64_t bytes) {
      builder_->Align(kRowAlignment);
      return builder_->Upload(StridedCopy::Contiguous(job, start, bytes));
    };
    const auto upload_gate = [&](const TokenTensor& gate) {
      const std::byte* data = builder_->Align(kRowAlignment);
      request.ForEachSequenceOn(*device_, [&](int32_t /*index*/, const TokenRange& tokens) {
        builder_->Upload(gate.Rows(tokens, job, gate.head_bytes()));
      });
      return data;
    };
    Place& place = places_[job];
    if (const auto& mask = request.token_mask)
      place.token_mask = upload(mask->start, mask->bytes());
    if (const auto start = request.initial_state_start) {
      place.initial_states = upload(*start, request.state_bytes());
    }
    if (request.g) place.g = upload_gate(*request.g);
    if (request.beta) place.beta = upload_gate(*request.beta);
  }

  void MakeSequences(int32_t job, Visit visit) {
    const ValidGatedDelta& request = *jobs_[job];
    const Place& place = places_[job];
    int64_t row = 0;
    request.ForEachSequenceOn(*device_, [&](int32_t index, const TokenRange& tokens) {
      GatedDeltaSequence sequence = request.ForKernel(tokens, place.token_mask);
      sequence.row = static_cast<int32_t>(place.row + row);
      sequence.g = GateFrom(request.g, place.g, row);
      sequence.beta = GateFrom(request.beta, place.beta, row);
      if (request.caches != nullptr) {
        const store::CacheUse& use = request.caches->uses()[index];
        sequence.initial_state =
            reinterpret_cast<const float*>(copies_.Address(use.old_state().page));
        sequence.final_state = reinterpret_cast<float*>(copies_.Address(use.state().page));
      } else {
        const int64_t start = index * request.sequence_state_bytes();
        if (place.initial_states != nullptr) {
          sequence.initial_state = reinterpret_cast<const float*>(place.initial_states + start);
        }
        sequence.final_state = reinterpret_cast<float*>(place.final_states + start);
      }
      visit(sequence);
      row += tokens.count;
    });
  }

  std::span<const ValidGatedDelta* const> jobs_;
  const Device* device_;
  engine::PlanBuilder* builder_;
  CopyList copies_;
  std::vector<Place> places_;
};

}  // namespace

absl::Status PlanGatedDelta(std::span<const ValidGatedDelta* const> jobs, const Device& device,
                            engine::PlanBuilder& builder) {
  return GatedDeltaLayout(jobs, device, builder).Build();
}

}  // namespace attnd::ops
