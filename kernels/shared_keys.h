// Finds the keys that several sequences have in common, so that a launch reads them once for all.
#ifndef ATTND_KERNELS_SHARED_KEYS_H_
#define ATTND_KERNELS_SHARED_KEYS_H_

#include <compare>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "kernels/attention.h"
#include "kernels/attention_splits.h"
#include "kernels/kernels.h"

namespace attnd {

struct PlannedSequence {
  AttentionSequence sequence;
  // A copy of its page table, or empty.
  std::span<const int32_t> pages_on_host;
};

// Sequences in one group can be the rows of one tile: their keys are split in the same places, and
// their options treat the scores of a split alike.
struct SharingGroup {
  int32_t q_len = 0;
  int32_t split_keys = 0;
  int32_t first_split_key = 0;
  // The splits before this one have keys that some query does not see.
  int32_t first_shared_split = 0;
  uint32_t scale_bits = 0;
  uint32_t softcap_bits = 0;
  // With ALiBi, the address of the slopes and the key from which distances count.
  uintptr_t alibi_slopes = 0;
  int32_t alibi_key = 0;

  // For a sequence that has been split. There is none if it can share no keys.
  static std::optional<SharingGroup> Of(const AttentionSequence& sequence, TileShape tile);

  std::strong_ordering operator<=>(const SharingGroup&) const = default;

  int32_t first_shared_key() const { return first_split_key + first_shared_split * split_keys; }
  // Those from first_shared_key, of a member's table.
  std::span<const int32_t> SharedPages(const PlannedSequence& member) const;
};

// Tells a caller which group Plan will find for each sequence of a request, so that it can put the
// rows of those that may share keys side by side.
class SharingGrouper {
 public:
  SharingGrouper(const Kernels& kernels, const AttentionShape& shape,
                 const AttentionExtent& extent);

  std::optional<SharingGroup> GroupOf(AttentionSequence sequence) const;

 private:
  // None for codes that must be decoded first.
  std::optional<Splitter> splitter_;
  TileShape tile_;
};

// How many pages two tables both start with.
size_t CommonPages(std::span<const int32_t> a, std::span<const int32_t> b);

// Whether a sequence is split, and leaves room in a tile for another. Only those have a group.
bool HasRoomToShare(const AttentionSequence& sequence, TileShape tile);

// The splits before first_own_split that a sequence computes itself all the same, as its window or
// first_kept cuts into them.
int32_t LeadingOwnSplits(const AttentionSequence& sequence);

// Sorts the sequences by q_row, and adds a stand-in wherever neighbours in one group have whole
// splits in common: fewer than there are sequences with a group. A row's part of a split has the
// same bits in a stand-in's tile as in its own.
void ShareKeys(std::vector<PlannedSequence>& sequences, TileShape tile);

}  // namespace attnd

#endif  // ATTND_KERNELS_SHARED_KEYS_H_
