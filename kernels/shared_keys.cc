#include "kernels/shared_keys.h"

#include <algorithm>
#include <bit>

namespace attnd {
namespace {

int32_t FirstSharedSplit(const AttentionSequence& sequence) {
  const int32_t first_key = sequence.Window(sequence.q_len - 1).begin;
  return CeilDiv(first_key - sequence.first_split_key, sequence.split_keys);
}

// The end of the keys, from the group's first shared one, that lie in the same memory and that all
// queries of both see.
int32_t EndOfCommonKeys(const SharingGroup& group, const PlannedSequence& first,
                        const PlannedSequence& second) {
  const AttentionSequence& a = first.sequence;
  const AttentionSequence& b = second.sequence;
  int32_t end = std::min(a.Window(0).end, b.Window(0).end);
  if (a.alibi_slopes != nullptr) end = std::min(end, group.alibi_key + 1);
  if (a.pages == nullptr && b.pages == nullptr) return a.kv_row == b.kv_row ? end : 0;
  const auto common =
      static_cast<int64_t>(CommonPages(group.SharedPages(first), group.SharedPages(second)));
  const int32_t first_page = group.first_shared_key() / kPageTokens;
  return static_cast<int32_t>(std::min<int64_t>(end, (first_page + common) * kPageTokens));
}

// The end of the splits that two neighbours share, or 0.
int32_t EndOfCommonSplits(const PlannedSequence& first, const PlannedSequence& second,
                          TileShape tile) {
  if (first.sequence.q_row + first.sequence.q_len != second.sequence.q_row) return 0;
  const std::optional group = SharingGroup::Of(first.sequence, tile);
  if (!group || group != SharingGroup::Of(second.sequence, tile)) return 0;
  const int32_t end =
      (EndOfCommonKeys(*group, first, second) - group->first_split_key) / group->split_keys;
  return end > group->first_shared_split ? end : 0;
}

// Sequences [first, end), which all share the splits up to `end_split`.
struct Run {
  int32_t first;
  int32_t end;
  int32_t end_split;
};

// For the splits of `run` from `first_split`.
AttentionSequence StandIn(const AttentionSequence& first, const Run& run, int32_t first_split) {
  // ALiBi counts from the last key for every query that lies past it.
  const int32_t keys = first.alibi_slopes != nullptr
                           ? first.NearestKey(0) + 1
                           : first.first_split_key + run.end_split * first.split_keys;
  return {.q_row = first.q_row,
          .kv_row = first.kv_row,
          .q_len = (run.end - run.first) * first.q_len,
          .kv_len = keys,
          .q_offset = keys - 1,
          .scale = first.scale,
          .softcap = first.softcap,
          .first_kept = first.first_kept,
          .split_keys = first.split_keys,
          .first_split_key = first.first_split_key,
          .split_count = run.end_split,
          .first_own_split = std::max(first_split, FirstSharedSplit(first)),
          .first_member = run.first,
          .alibi_slopes = first.alibi_slopes,
          .pages = first.pages};
}

}  // namespace

std::optional<SharingGroup> SharingGroup::Of(const AttentionSequence& sequence, TileShape tile) {
  if (!HasRoomToShare(sequence, tile) || sequence.mask.data != nullptr) return std::nullopt;
  SharingGroup group = {.q_len = sequence.q_len,
                        .split_keys = sequence.split_keys,
                        .first_split_key = sequence.first_split_key,
                        .first_shared_split = FirstSharedSplit(sequence),
                        .scale_bits = std::bit_cast<uint32_t>(sequence.scale),
                        .softcap_bits = std::bit_cast<uint32_t>(sequence.softcap)};
  if (group.first_shared_split >= sequence.splits()) return std::nullopt;
  if (sequence.alibi_slopes == nullptr) return group;
  group.alibi_slopes = reinterpret_cast<uintptr_t>(sequence.alibi_slopes);
  group.alibi_key = sequence.NearestKey(0);
  if (group.alibi_key != sequence.NearestKey(sequence.q_len - 1)) return std::nullopt;
  return group;
}

std::span<const int32_t> SharingGroup::SharedPages(const PlannedSequence& member) const {
  const size_t before = first_shared_key() / kPageTokens - member.sequence.first_kept / kPageTokens;
  return member.pages_on_host.subspan(std::min(before, member.pages_on_host.size()));
}

SharingGrouper::SharingGrouper(const Kernels& kernels, const AttentionShape& shape,
                               const AttentionExtent& extent) {
  const AttentionKernel& kernel = kernels.AttentionKernelFor(shape, extent);
  if (!kernel.Takes(shape)) return;
  const AttentionTraits traits = kernel.Traits(shape);
  splitter_.emplace(shape, traits, extent);
  tile_ = traits.tile;
}

std::optional<SharingGroup> SharingGrouper::GroupOf(AttentionSequence sequence) const {
  if (!splitter_) return std::nullopt;
  splitter_->Split(sequence);
  return SharingGroup::Of(sequence, tile_);
}

size_t CommonPages(std::span<const int32_t> a, std::span<const int32_t> b) {
  // Comparing blocks is a memcmp, which is several times as fast as the search.
  constexpr size_t kBlock = 64;
  const size_t size = std::min(a.size(), b.size());
  for (size_t common = 0; common < size; common += kBlock) {
    const size_t count = std::min(kBlock, size - common);
    const std::span block = a.subspan(common, count);
    if (std::ranges::equal(block, b.subspan(common, count))) continue;
    return common + (std::ranges::mismatch(block, b.subspan(common)).in1 - block.begin());
  }
  return size;
}

bool HasRoomToShare(const AttentionSequence& sequence, TileShape tile) {
  return sequence.split_keys != 0 && sequence.q_len <= tile.queries / 2;
}

int32_t LeadingOwnSplits(const AttentionSequence& sequence) {
  return sequence.first_own_split == 0 || sequence.stands_in() ? 0 : FirstSharedSplit(sequence);
}

void ShareKeys(std::vector<PlannedSequence>& sequences, TileShape tile) {
  const auto q_row = [](const PlannedSequence& planned) { return planned.sequence.q_row; };
  if (!std::ranges::is_sorted(sequences, {}, q_row)) std::ranges::stable_sort(sequences, {}, q_row);
  const auto count = static_cast<int32_t>(sequences.size());

  // A run ends where fewer splits are in common. So those that are open nest, the deepest last.
  std::vector<Run> open;
  for (int32_t next = 1; next <= count; ++next) {
    const int32_t common =
        next < count ? EndOfCommonSplits(sequences[next - 1], sequences[next], tile) : 0;
    const auto deepest = [&] { return open.empty() ? 0 : open.back().end_split; };
    int32_t first = next - 1;
    sequences[first].sequence.first_own_split = std::max(common, deepest());
    while (common < deepest()) {
      const Run run = {open.back().first, next, open.back().end_split};
      open.pop_back();
      first = run.first;
      sequences.push_back({StandIn(sequences[first].sequence, run, std::max(common, deepest()))});
    }
    if (common > deepest()) open.push_back({first, 0, common});
  }
}

}  // namespace attnd
