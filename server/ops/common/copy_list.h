#ifndef ATTND_SERVER_OPS_COMMON_COPY_LIST_H_
#define ATTND_SERVER_OPS_COMMON_COPY_LIST_H_

#include <array>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "server/device/device.h"
#include "server/engine/plan_builder.h"
#include "server/ops/common/layer_tensors.h"
#include "server/store/transaction.h"

namespace attnd::ops {

// A batch's way to the pool: where the pages lie that its calls have pinned, and one launch of the
// store kernel. A dry run comes before a call has its pages, and so names none.
class CopyList {
 public:
  // Keys and then values in a batch's memory, each as [tokens, heads, pitch].
  struct Rows {
    std::byte* k;
    std::byte* v;
    // As StoreProblem::Tokens has it.
    std::array<bool, 2> as_codes{};
  };

  // `place(tensor)` puts those that have tokens in the batch's memory.
  Rows Place(const LayerTensors& tensors, auto place) {
    const auto one = [&](const TokenTensor& tensor) {
      std::byte* start = builder_->Align(kRowAlignment);
      return tensor.tokens == 0 ? start : place(tensor);
    };
    return {one(tensors.k), one(tensors.v), {!IsFloat(tensors.k.dtype), !IsFloat(tensors.v.dtype)}};
  }

  explicit CopyList(engine::PlanBuilder& builder) : builder_(&builder) {}

  // Null for no page, and in a dry run.
  std::byte* Address(const store::PageRef& page) const {
    if (builder_->dry_run() || !page) return nullptr;
    return &page.pool().device().cache_memory()[page.unit() * kPoolUnit];
  }
  // Appends the layer's page table.
  void AddTable(const store::KeyLayer& layer, std::vector<int32_t>& tables) {
    if (builder_->dry_run() || !layer.last) return;
    if (layer.earlier != nullptr) {
      const std::span<const int32_t> earlier = layer.earlier->table;
      tables.insert(tables.end(), earlier.begin(), earlier.end());
    }
    tables.push_back(layer.last.unit());
  }

  // Writes the tokens that `use` takes in, and fills a page that replaces a shared one.
  void Append(const store::CacheUse& use, Rows rows) {
    const store::KeyLayer& old = use.old_keys();
    if (use.stored || use.keys().length == old.length) return;
    problem_.appends.push_back({TokensOf(use.keys(), {old.length, use.keys().length}, rows)});
    if (use.owns_last_page || !old.last || old.length % kPageTokens == 0) return;
    problem_.appends.back().copy_from = builder_->dry_run() ? 0 : old.last.unit();
  }
  // Reads `positions` into a job's reply.
  void Download(const store::KeyLayer& layer, KeyRange positions, int32_t job,
                const LayerTensors& tensors) {
    const Rows rows = Place(tensors, [&](const TokenTensor& tensor) {
      return builder_->Download(tensor.Rows({.count = tensor.tokens}, job, tensor.device_pitch()));
    });
    problem_.reads.push_back(TokensOf(layer, positions, rows));
  }
  void Move(const store::LayerCut& cut) {
    const auto place = [&](const store::KeyLayer& layer, int32_t position) {
      return KeyPlace{builder_->dry_run() ? 0 : layer.PageOf(position).unit(),
                      position % kPageTokens};
    };
    cut.ForEachMove([&](int32_t from, int32_t to, int32_t count) {
      problem_.moves.push_back(
          {cut.before->format.layout(), place(*cut.before, from), place(cut.after, to), count});
    });
  }
  // Both sides have room for `bytes` rounded up to kRowAlignment.
  void Contiguous(std::byte* from, std::byte* to, int64_t bytes) {
    problem_.state_copies.push_back({from, to, bytes / int64_t{sizeof(float)}});
  }

  // Plans the list once it is whole, and puts its tables among the inputs.
  absl::Status Upload(const Device& device) {
    problem_.pool = device.cache_memory();
    ABSL_ASSIGN_OR_RETURN(plan_, device.kernels().Plan(problem_, builder_->planning()));
    workspace_ = builder_->AddWorkspace(plan_);
    return absl::OkStatus();
  }
  // After that. It adds no launch if there is nothing to move.
  void AddLaunch() { builder_->AddLaunches(std::move(plan_), workspace_); }

 private:
  StoreProblem::Tokens TokensOf(const store::KeyLayer& layer, KeyRange positions, Rows rows) {
    std::vector<int32_t> pages;
    for (int32_t i = 0; !builder_->dry_run() && i < positions.pages(); ++i) {
      pages.push_back(layer.PageOf(positions.begin + i * kPageTokens).unit());
    }
    return {layer.format.layout(), positions, std::move(pages), layer.format.dtype, rows.k, rows.v,
            rows.as_codes};
  }

  engine::PlanBuilder* builder_;
  StoreProblem problem_;
  KernelPlan plan_;
  std::byte* workspace_ = nullptr;
};

}  // namespace attnd::ops

#endif  // ATTND_SERVER_OPS_COMMON_COPY_LIST_H_
