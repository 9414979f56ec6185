#include "kernels/launch_hints.h"

#include <algorithm>
#include <functional>

namespace attnd {
namespace {

void AddSizes(std::span<const PlannedSequence> sequences, AttentionBatch& batch) {
  batch.sequence_count = static_cast<int32_t>(sequences.size());
  batch.max_queries = 0;
  batch.max_keys = 0;
  batch.max_splits = 1;
  for (const auto& [sequence, table] : sequences) {
    batch.max_queries = std::max(batch.max_queries, sequence.q_len);
    batch.max_keys =
        std::max(batch.max_keys, sequence.kv_len - sequence.first_kept / kPageTokens * kPageTokens);
    batch.max_splits = std::max(batch.max_splits, sequence.splits());
  }
}

void AddTables(std::span<const PlannedSequence> sequences, AttentionBatch& batch) {
  const int32_t* first = nullptr;
  const int32_t* end = nullptr;
  // Each table may be aligned to a cache line.
  int64_t most = int64_t{32} * std::ssize(sequences);
  for (const auto& [sequence, table] : sequences) {
    if (sequence.pages == nullptr) continue;
    const int32_t pages = KeyRange{sequence.first_kept, sequence.kv_len}.pages();
    first = first == nullptr ? sequence.pages : std::min(first, sequence.pages, std::less());
    end = std::max(end, sequence.pages + pages, std::less());
    most += pages;
  }
  if (end - first > std::min<int64_t>(most, INT32_MAX)) return;
  batch.page_tables = first;
  batch.page_count = static_cast<int32_t>(end - first);
}

void AddMask(std::span<const PlannedSequence> sequences, AttentionBatch& batch) {
  const void* bits = nullptr;
  int64_t bytes = 0;
  for (const auto& [sequence, table] : sequences) {
    const Mask& mask = sequence.mask;
    if (!mask.IsBool() || mask.column_stride == 0) continue;
    // Under a window, much of a mask is never read.
    if (sequence.q_len == 0 || sequence.window_left != kUnbounded) continue;
    if (bits == nullptr) bits = mask.data;
    if (mask.data != bits) continue;
    const int64_t last_row = mask.RowStart(sequence.mask_batch, mask.heads - 1, sequence.q_len - 1);
    bytes = std::max(bytes, (last_row + sequence.kv_len) / 8);
  }
  if (bytes > AttentionBatch::kMaxPrefetchBytes) return;
  batch.mask_bits = bits;
  batch.mask_pieces = static_cast<uint32_t>(bytes / kRowAlignment);
}

// Up to `per_split` pages from the start of each split, or none if they come to over `most`.
std::vector<int32_t> ListPages(std::span<const PlannedSequence> sequences, int32_t per_split,
                               int64_t most) {
  std::vector<int32_t> pages;
  for (const auto& [sequence, table] : sequences) {
    if (table.empty() || sequence.q_len == 0) continue;
    const KeyRange window = sequence.Window(0, sequence.q_len - 1);
    for (int32_t split = 0; split < sequence.splits(); ++split) {
      const KeyRange keys = sequence.InSplit(window, split);
      const int64_t first = keys.begin / kPageTokens - sequence.first_kept / kPageTokens;
      const int64_t count = std::min(keys.pages(), per_split);
      if (std::ssize(pages) + count > most || first + count > std::ssize(table)) return {};
      pages.insert(pages.end(), table.begin() + first, table.begin() + first + count);
    }
  }
  return pages;
}

}  // namespace

void AddLaunchHints(std::span<const PlannedSequence> sequences, AttentionBatch& batch) {
  AddSizes(sequences, batch);
  AddTables(sequences, batch);
  AddMask(sequences, batch);
}

std::vector<int32_t> ListFirstPages(std::span<const PlannedSequence> sequences,
                                    const AttentionBatch& batch) {
  const int64_t page_bytes = int64_t{std::clamp(batch.max_keys, 1, kPageTokens)} *
                             batch.shape.kv_heads * batch.shape.page().token_bytes();
  const int64_t most = std::min<int64_t>(AttentionBatch::kMaxPrefetchBytes / page_bytes,
                                         AttentionBatch::kMaxFirstPages);
  std::vector<int32_t> all = ListPages(sequences, INT32_MAX, most);
  return all.empty() ? ListPages(sequences, 1, most) : all;
}

}  // namespace attnd
