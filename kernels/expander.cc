#include "kernels/expander.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <iterator>
#include <memory>
#include <span>
#include <utility>

#include "absl/status/status_macros.h"
#include "kernels/attention_schedule.h"
#include "kernels/launch_cutter.h"

namespace attnd {

// A round takes `layout.heads` heads of a group of sequences. Its launches share this.
struct Expander::Rounds {
  struct Launch {
    int32_t round = 0;
    bool expands = false;
  };

  int32_t RoundOf(const AttentionTile& tile) const {
    return group_of[tile.sequence] * per_group + tile.first_head / group_size / layout.heads;
  }

  // Sorts the tiles that attend by round, and cuts them into launches anew.
  void Arrange(AttentionSchedule& schedule, const AttentionTraits& traits,
               std::span<const AttentionSequence> sequences) {
    using enum AttentionPhase;
    std::vector<AttentionSchedule::Launch> others;
    auto first = schedule.tiles.begin();
    auto end = schedule.tiles.end();
    for (const AttentionSchedule::Launch& launch : schedule.launches) {
      if (launch.phase == kAttend) continue;
      others.push_back(launch);
      launch.phase == kMerge ? end -= launch.tile_count : first += launch.tile_count;
    }
    const auto round_of = [&](const AttentionTile& tile) { return RoundOf(tile); };
    std::ranges::stable_sort(first, end, {}, round_of);
    const auto merges = std::ranges::find(others, kMerge, &AttentionSchedule::Launch::phase);
    schedule.launches.assign(others.begin(), merges);
    launches.resize(schedule.launches.size());
    while (first != end) {
      const int32_t round = RoundOf(*first);
      LaunchCutter cutter(traits.concurrent_tiles);
      for (; first != end && RoundOf(*first) == round; ++first) {
        cutter.AddTile(EstimateTileSeconds(traits, sequences[first->sequence], *first));
      }
      for (bool expands = true; const int32_t size : cutter.sizes()) {
        schedule.launches.push_back({kAttend, size});
        launches.push_back({round, std::exchange(expands, false)});
      }
    }
    schedule.launches.insert(schedule.launches.end(), merges, others.end());
  }

  absl::Status Prepare(size_t index, std::byte* workspace, AttentionBatch& batch,
                       StreamHandle stream) const {
    // That phase would read all heads at once. Without it, faint tiles are computed like any other.
    if (batch.phase == AttentionPhase::kBound) batch.tile_count = 0;
    if (batch.phase != AttentionPhase::kAttend) return absl::OkStatus();
    const auto [round, expands] = launches[index];
    const int32_t first_head = round % per_group * layout.heads;
    // A kernel finds each head as if the pages had those before it too.
    batch.kv = layout.Views(nullptr, nullptr, workspace + pool_at);
    for (KvView* view : {&batch.kv.keys, &batch.kv.values}) {
      view->pages -= int64_t{first_head} * kPageTokens * view->head_bytes;
    }
    batch.pool_bytes = pool_bytes + batch.shape.page().bytes();
    // That hint is to the coded pages.
    batch.page_count = 0;
    const int32_t first_page = group_starts[round / per_group];
    const int32_t page_count = group_starts[round / per_group + 1] - first_page;
    if (!expands || page_count == 0) return absl::OkStatus();
    return kernel->Expand(
        {.from = coded,
         .to = batch.kv,
         .page_units = static_cast<int32_t>(layout.bytes() / kPoolUnit),
         .pages = reinterpret_cast<const Expansion::Page*>(workspace + pages_at) + first_page,
         .page_count = page_count,
         .first_head = first_head,
         .heads = std::min(layout.heads, coded.keys.heads - first_head),
         .halves = layout.format.values_alias_keys ? 1 : 2},
        stream);
  }

  const AttentionKernel* kernel;
  KvViews coded;
  PageLayout layout;
  int32_t group_size;
  int32_t per_group;
  int64_t pool_bytes;
  // In the workspace.
  int64_t pages_at = 0;
  int64_t pool_at = 0;
  // For each sequence; the first page of each group, and then the end; and for each launch.
  std::vector<int32_t> group_of;
  std::vector<int32_t> group_starts = {0};
  std::vector<Launch> launches;
};

Expander::Expander(const AttentionBatch& coded, const AttentionTraits& traits, Planning planning)
    : coded_(coded.kv),
      layout_(Expanded(coded.shape).page()),
      traits_(traits),
      full_(planning == Planning::kFull) {}

AttentionTraits Expander::TraitsFor(const AttentionExtent& extent) const {
  const double bytes = extent.total_keys * layout_.heads * layout_.token_bytes();
  const double rounds =
      std::min({std::ceil(bytes / static_cast<double>(traits_.max_expanded_bytes)),
                extent.sequences * layout_.heads, double{UINT16_MAX}});
  AttentionTraits traits = traits_;
  traits.concurrent_tiles *= std::max(static_cast<int32_t>(rounds), 1);
  traits.pace.lone_seconds_per_key *= std::max(rounds, 1.0);
  return traits;
}

void Expander::Add(AttentionSequence& sequence) {
  // A plain sequence has to keep its first keys, seen or not.
  const int32_t first_needed = traits_.needs_plain ? 0 : sequence.Window(0).begin;
  const int32_t first = sequence.q_len == 0 ? sequence.kv_len : first_needed;
  const KeyRange keys = {first, sequence.kv_len};
  for (int32_t i = 0; full_ && i < keys.pages(); ++i) {
    const int32_t page = first / kPageTokens + i;
    pages_.push_back(
        {sequence.pages + (page - sequence.first_kept / kPageTokens),
         {i == 0 ? first % kPageTokens : 0, std::min(keys.end - page * kPageTokens, kPageTokens)}});
  }
  if (full_) starts_.push_back(static_cast<int32_t>(pages_.size()));
  page_count_ += keys.pages();
  max_pages_ = std::max<int64_t>(max_pages_, keys.pages());
  sequence.first_kept = first;
  if (keys.size() == 0) sequence.pages = nullptr;
}

absl::StatusOr<KernelPlan> Expander::Finish(TilePlanner<AttentionSequence, AttentionTile> planner,
                                            const Kernels& owner, const AttentionKernel& kernel,
                                            const AttentionBatch& batch) && {
  const int64_t all_bytes = page_count_ * layout_.bytes();
  const int64_t longest_head = std::max<int64_t>(max_pages_, 1) * head_bytes();
  const int64_t pool_bytes =
      std::max(std::min(all_bytes, traits_.max_expanded_bytes), longest_head);
  const auto per_group =
      static_cast<int32_t>(CeilDiv<int64_t>(layout_.heads, pool_bytes / longest_head));
  const auto rounds = std::make_shared<Rounds>(
      Rounds{&kernel, coded_, layout_, batch.shape.group_size(), per_group, pool_bytes});
  rounds->layout.heads = CeilDiv(layout_.heads, per_group);

  // The page tables that the kernel reads.
  std::vector<int32_t> tables;
  const int64_t page_bytes = rounds->layout.bytes();
  for (size_t i = 0; i + 1 < starts_.size(); ++i) {
    std::vector<int32_t>& groups = rounds->group_starts;
    if ((starts_[i + 1] - groups.back()) * page_bytes > pool_bytes) groups.push_back(starts_[i]);
    rounds->group_of.push_back(static_cast<int32_t>(groups.size() - 1));
    for (int32_t page = starts_[i]; page < starts_[i + 1]; ++page) {
      tables.push_back(static_cast<int32_t>((page - groups.back()) * page_bytes / kPoolUnit));
    }
  }
  rounds->group_starts.push_back(starts_.back());

  const auto schedule = [&](std::span<const AttentionSequence> sequences) {
    AttentionSchedule made = ScheduleAttention(batch.shape, traits_, sequences);
    rounds->Arrange(made, traits_, sequences);
    return made;
  };
  const auto prepare = [rounds](size_t index, std::byte* workspace, AttentionBatch& launch,
                                StreamHandle stream) {
    return rounds->Prepare(index, workspace, launch, stream);
  };
  ABSL_ASSIGN_OR_RETURN(KernelPlan plan,
                        std::move(planner).Finish(owner, kernel, batch, schedule, prepare));

  // Two more tables follow the others, ahead of the scratch memory. The pool comes last.
  const auto more_bytes = RoundUp<int64_t>(
      kRowAlignment + page_count_ * int64_t{sizeof(Expansion::Page) + sizeof(int32_t)}, kPoolUnit);
  rounds->pool_at = RoundUp(plan.workspace_bytes + more_bytes, kPoolUnit);
  plan.workspace_bytes = rounds->pool_at + pool_bytes;
  plan.seconds += static_cast<double>(all_bytes) * owner.StoreSecondsPerByte();
  if (!full_) return plan;
  for (KernelPlan::Pointer& pointer : plan.pointers) pointer.in_workspace += more_bytes;
  const auto append = [&](std::span<const std::byte> table) {
    plan.tables.insert(plan.tables.end(), table.begin(), table.end());
    return std::ssize(plan.tables) - std::ssize(table);
  };
  plan.tables.resize(RoundUp(plan.tables.size(), kRowAlignment));
  rounds->pages_at = append(std::as_bytes(std::span(pages_)));
  const int64_t tables_at = append(std::as_bytes(std::span(tables)));
  for (size_t i = 0; i + 1 < starts_.size(); ++i) {
    if (starts_[i] == starts_[i + 1]) continue;
    plan.pointers.push_back(
        {static_cast<int64_t>(i * sizeof(AttentionSequence) + offsetof(AttentionSequence, pages)),
         tables_at + starts_[i] * int64_t{sizeof(int32_t)}});
  }
  return plan;
}

}  // namespace attnd
