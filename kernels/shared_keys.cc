#include "kernels/shared_keys.h"

#include <algorithm>
#include <tuple>

namespace attnd {
namespace {

// The first keys of both that all their queries see, and that lie in the same memory.
int32_t CommonKeys(const PlannedSequence& first, const PlannedSequence& second) {
  const AttentionSequence& a = first.sequence;
  const AttentionSequence& b = second.sequence;
  const int32_t seen = std::min(a.Window(0).end, b.Window(0).end);
  if (a.pages == nullptr && b.pages == nullptr) return a.kv_row == b.kv_row ? seen : 0;
  const int32_t* pages = first.pages_on_host;
  if (pages == nullptr || second.pages_on_host == nullptr) return 0;
  const int32_t* end = std::mismatch(pages, pages + seen / kPageTokens, second.pages_on_host).first;
  return static_cast<int32_t>(end - pages) * kPageTokens;
}

int32_t CommonSplits(const PlannedSequence& first, const PlannedSequence& second, TileShape tile) {
  const AttentionSequence& a = first.sequence;
  const AttentionSequence& b = second.sequence;
  const auto options = [](const AttentionSequence& sequence) {
    return std::tuple(sequence.q_len, sequence.split_keys, sequence.scale, sequence.softcap);
  };
  const bool alike = MayShareKeys(a, tile) && MayShareKeys(b, tile) && options(a) == options(b);
  return alike && a.q_row + a.q_len == b.q_row ? CommonKeys(first, second) / a.split_keys : 0;
}

// Sequences [first, end), which all have their first `splits` in common.
struct Run {
  int32_t first;
  int32_t end;
  int32_t splits;
};

// For the splits of `run` from `first_split`.
AttentionSequence StandIn(const AttentionSequence& first, const Run& run, int32_t first_split) {
  return {.q_row = first.q_row,
          .kv_row = first.kv_row,
          .q_len = (run.end - run.first) * first.q_len,
          .kv_len = run.splits * first.split_keys,
          .scale = first.scale,
          .softcap = first.softcap,
          .split_keys = first.split_keys,
          .split_count = run.splits,
          .first_own_split = first_split,
          .first_member = run.first,
          .pages = first.pages};
}

}  // namespace

bool MayShareKeys(const AttentionSequence& sequence, TileShape tile) {
  return sequence.split_keys != 0 && sequence.q_len <= tile.queries / 2 &&
         sequence.mask.data == nullptr && sequence.alibi_slopes == nullptr &&
         sequence.Window(sequence.q_len - 1).begin == 0;
}

void ShareKeys(std::vector<PlannedSequence>& sequences, TileShape tile) {
  const auto q_row = [](const PlannedSequence& planned) { return planned.sequence.q_row; };
  if (!std::ranges::is_sorted(sequences, {}, q_row)) std::ranges::stable_sort(sequences, {}, q_row);
  const auto count = static_cast<int32_t>(sequences.size());

  // A run ends where fewer splits are in common. So those that are open nest, the deepest last.
  std::vector<Run> open;
  for (int32_t next = 1; next <= count; ++next) {
    const int32_t common =
        next < count ? CommonSplits(sequences[next - 1], sequences[next], tile) : 0;
    const auto deepest = [&] { return open.empty() ? 0 : open.back().splits; };
    int32_t first = next - 1;
    sequences[first].sequence.first_own_split = std::max(common, deepest());
    while (common < deepest()) {
      const Run run = {open.back().first, next, open.back().splits};
      open.pop_back();
      first = run.first;
      sequences.push_back({StandIn(sequences[first].sequence, run, std::max(common, deepest()))});
    }
    if (common > deepest()) open.push_back({first, 0, common});
  }
}

}  // namespace attnd
