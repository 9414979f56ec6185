// The description of an attention launch that every back end reads.
#ifndef ATTND_KERNELS_ATTENTION_H_
#define ATTND_KERNELS_ATTENTION_H_

#include <algorithm>
#include <cstdint>

#include "kernels/dtype.h"
#include "kernels/host_device.h"
#include "kernels/integer_math.h"
#include "kernels/mask.h"
#include "kernels/pages.h"

namespace attnd {

inline constexpr int32_t kMaxHeadSize = 576;
inline constexpr int32_t kUnbounded = -1;

// What the sequences of one launch have in common. With the kernel, it chooses the tiles.
struct AttentionShape {
  // Of q and out.
  DType dtype = DType::kFloat32;
  int32_t q_heads = 0;
  int32_t kv_heads = 0;
  int32_t key_size = 0;
  int32_t value_size = 0;
  KvFormat format = {dtype};

  bool operator==(const AttentionShape&) const = default;

  PageLayout page() const { return {format, kv_heads, key_size, value_size}; }
  // Query heads to a key/value head.
  ATTND_HOST_DEVICE int32_t group_size() const { return q_heads / kv_heads; }
  // Elements from one head to the next: key_pitch in q, and value_pitch in out.
  ATTND_HOST_DEVICE int32_t key_pitch() const { return HeadPitch(dtype, key_size); }
  ATTND_HOST_DEVICE int32_t value_pitch() const { return HeadPitch(dtype, value_size); }
  // The floats that one split leaves for one row: value_pitch weighted values, the score that has
  // weight 1, and the sum of the weights. With no key, they are zeros, -inf and 0. Padding makes
  // it whole sectors of 32 bytes, as a GPU's L2 is slow to write a part of one.
  ATTND_HOST_DEVICE int32_t part_size() const { return value_pitch() + PartTail(value_pitch()); }
  // What follows the values.
  ATTND_HOST_DEVICE static int32_t PartTail(uint32_t pitch) {
    return static_cast<int32_t>(RoundUp(pitch + 2, 8U) - pitch);
  }
};

// The extent of a kernel's unit of work. `heads` divides the group size, so a tile reads one
// key/value head.
struct TileShape {
  int32_t queries = 1;
  int32_t heads = 1;
};

// One unit of work. It is cut short where its sequence ends.
struct AttentionTile {
  int32_t sequence = 0;
  int32_t first_query = 0;
  int32_t first_head = 0;
  int32_t split = 0;
};

enum class AttentionPhase : uint8_t {
  // Writes out and lse, or for a sequence that is split, its parts.
  kAttend,
  // Merges those parts. A tile is then one row.
  kMerge,
  // Comes first, and fills in mask_classes. A tile is then one word of them, numbered by `split`.
  kClassify,
  // Follows that, and fills in input_bounds. A tile is then share `split` of `first_query`.
  kBound,
};

// What a mask does to 32 consecutive key tiles of one query tile, a bit for each.
struct alignas(16) MaskClasses {
  static constexpr int32_t kTiles = 32;
  // Many callers hide keys with a large finite value: finfo.min, -1e9 or -10,000.
  static constexpr float kMaxFaint = -8192;
  static constexpr float kMinLoud = -1024;

  // It lets some query see some key.
  uint32_t visible;
  // It hides some key, or adds something to some score.
  uint32_t masked;
  // It is visible, but has no value over kMaxFaint, and each row has one of kMinLoud or more
  // elsewhere. So the weights are 0, unless the scores are huge.
  uint32_t faint;
  // The bits of the highest value in those tiles.
  uint32_t highest_faint;
};

// What proves that a sequence's faint tiles weigh exactly nothing. All are the bits of floats,
// which order magnitudes as integers do, with NaN last.
struct alignas(16) InputBounds {
  // The largest magnitudes.
  uint32_t q = 0;
  uint32_t k = 0;
  uint32_t v = 0;
  // NaN if those were not worth finding.
  uint32_t highest_faint = UINT32_MAX;
};

// Keys [begin, end), with 0 <= begin <= end <= kv_len.
struct KeyRange {
  int32_t begin = 0;
  int32_t end = 0;

  ATTND_HOST_DEVICE int32_t size() const { return end - begin; }
  // The pages that hold some of them.
  int32_t pages() const {
    return size() == 0 ? 0 : (end - 1) / kPageTokens - begin / kPageTokens + 1;
  }
};

// One sequence and all of its options, so that any requests of one shape can share a launch.
struct AttentionSequence {
  static constexpr int32_t kMaxPlainKeys = 128;

  // The first row in q, out and lse, and in k and v. Sequences may share key rows.
  int32_t q_row = 0;
  int32_t kv_row = 0;
  int32_t q_len = 0;
  int32_t kv_len = 0;
  // Query i is at position i + q_offset.
  int32_t q_offset = 0;
  // How far a query sees from its position. Causal attention is window_right = 0.
  int32_t window_left = kUnbounded;
  int32_t window_right = kUnbounded;
  float scale = 1;
  // 0 turns these off.
  float softcap = 0;
  float max_bias = 0;
  // The batch index at which this sequence reads `mask`.
  int32_t mask_batch = 0;
  // The keys before this one are gone, and no query sees them.
  int32_t first_kept = 0;
  // Set by Plan. Unless split_keys is 0, the keys are cut at its multiples, and each piece that a
  // query can see has tiles of its own.
  int32_t split_keys = 0;
  int32_t first_split_key = 0;
  int32_t split_count = 1;
  // Set by Plan. A stand-in computes the splits before this one for all that share their keys,
  // except for the LeadingOwnSplits, which a window or first_kept cuts into.
  int32_t first_own_split = 0;
  // In such a stand-in, the index of the first of those sequences. Its queries are theirs in order,
  // and it leaves its parts among theirs.
  int32_t first_member = -1;
  // Set by Plan: whether its mask_classes are those of the sequence before it.
  bool shares_mask_classes = false;
  // [q_heads] each, or null.
  const float* alibi_slopes = nullptr;
  const float* sinks = nullptr;
  // Rows are queries and columns keys. The column stride is 0 or 1. Each row is aligned to
  // kRowAlignment and may be read, to no effect, up to the next multiple of it.
  Mask mask;
  // Null if the keys and values are rows of k and v. Otherwise the pages that hold positions
  // [first_kept, kv_len), in order. Their other slots may hold anything.
  const int32_t* pages = nullptr;
  // Set by Plan, in the workspace and 16-byte aligned: [q_len, q_heads, splits(), part_size].
  float* parts = nullptr;
  // Likewise, as MaskGrid lays it out, or null if the mask is not classified.
  MaskClasses* mask_classes = nullptr;
  // Likewise, or null if no faint tile is to be skipped.
  InputBounds* input_bounds = nullptr;

  ATTND_HOST_DEVICE int64_t Position(int32_t query) const { return int64_t{query} + q_offset; }

  // The keys that the window lets at least one of queries [first, last] see.
  ATTND_HOST_DEVICE KeyRange Window(int32_t first, int32_t last) const {
    // Read as unsigned, kUnbounded reaches every key from any position.
    return {Kept(Position(first) - static_cast<uint32_t>(window_left)),
            Kept(Position(last) + static_cast<uint32_t>(window_right) + 1)};
  }
  ATTND_HOST_DEVICE KeyRange Window(int32_t query) const { return Window(query, query); }
  // Of the first, middle and last queries.
  int32_t WidestWindow() const {
    return std::max({Window(0).size(), Window(q_len / 2).size(), Window(q_len - 1).size()});
  }

  // The key nearest to a query's position. Kernels measure ALiBi distances from here and leave the
  // rest, which is the same for the whole row, to FinishRow: far from the keys, float32 could not
  // hold the scores beside it.
  ATTND_HOST_DEVICE int32_t NearestKey(int32_t query) const {
    return Clamp(Position(query), 0, kv_len > 0 ? kv_len - 1 : 0);
  }

  // In a sequence with pages.
  ATTND_HOST_DEVICE int32_t PageOf(int32_t key) const {
    const auto number = [](uint32_t position) {
      return static_cast<int32_t>(position / kPageTokens);
    };
    const int32_t index = number(key) - number(first_kept);
    return index < 0 || key >= kv_len ? kNoPage : pages[index];
  }

  // `key` lies in a page that the sequence has, if it has pages.
  ATTND_HOST_DEVICE KeyPlace PlaceOf(int32_t key) const {
    return pages == nullptr ? KeyPlace{0, key} : KeyPlace{PageOf(key), key & (kPageTokens - 1)};
  }
  // From key 0, or with pages, from the first slot of the page that would start the pool.
  ATTND_HOST_DEVICE HeadRows HeadOrigin(const KvView& view, int32_t kv_head) const {
    const int32_t bytes = view.head_bytes;
    if (pages != nullptr) return {view.pages + int64_t{kv_head} * kPageTokens * bytes, bytes};
    return {view.rows + (int64_t{kv_row} * view.heads + kv_head) * bytes, view.heads * bytes};
  }
  ATTND_HOST_DEVICE HeadRows RowsOf(const KvView& view, int32_t kv_head, int32_t key) const {
    return HeadOrigin(view, kv_head).From(PlaceOf(key));
  }

  // With 0, or if its queries see only one piece, it is not split.
  void SplitEvery(int32_t length) {
    const KeyRange keys = length == 0 ? KeyRange{} : Window(0, q_len - 1);
    split_count = keys.size() == 0 ? 1 : (keys.end - 1) / length - keys.begin / length + 1;
    split_keys = split_count > 1 ? length : 0;
    first_split_key = split_count > 1 ? keys.begin / length * length : 0;
  }
  ATTND_HOST_DEVICE int32_t splits() const { return split_count; }

  // Those of `keys` that belong to a split.
  ATTND_HOST_DEVICE KeyRange InSplit(KeyRange keys, int32_t split) const {
    if (split_keys == 0) return keys;
    const int64_t first = first_split_key + int64_t{split} * split_keys;
    return {Clamp(first, keys.begin, keys.end), Clamp(first + split_keys, keys.begin, keys.end)};
  }

  // Whether it is short, and has no option but its window, scale and sinks.
  bool IsPlain() const {
    return kv_len <= kMaxPlainKeys && first_kept == 0 && mask.data == nullptr &&
           alibi_slopes == nullptr && softcap == 0;
  }

  ATTND_HOST_DEVICE bool stands_in() const { return first_member >= 0; }

 private:
  ATTND_HOST_DEVICE static int32_t Clamp(int64_t key, int32_t low, int32_t high) {
    if (key < low) return low;
    return key > high ? high : static_cast<int32_t>(key);
  }
  ATTND_HOST_DEVICE int32_t Kept(int64_t key) const { return Clamp(key, first_kept, kv_len); }
};

// One launch. Every pointer, those inside `sequences` too, is to memory of the kernel's device.
// Heads of q, k and v are padded with zeros up to their pitch. Rows that belong to no sequence may
// hold anything.
struct AttentionBatch {
  // More would leave a GPU's L2 before it was used.
  static constexpr int64_t kMaxPrefetchBytes = 16 << 20;
  static constexpr int32_t kMaxFirstPages = 256;

  AttentionShape shape;
  // [q_rows, q_heads, key_pitch]
  const void* q = nullptr;
  // From shape.page().Views, over kv_rows rows and pool_bytes of pages.
  KvViews kv;
  // [q_rows, q_heads, value_pitch]. The padding of each head may be overwritten.
  void* out = nullptr;
  // [q_rows, q_heads], or null.
  float* lse = nullptr;
  int32_t q_rows = 0;
  int32_t kv_rows = 0;
  const AttentionSequence* sequences = nullptr;
  // Taken in order, by whichever block or thread is free.
  const AttentionTile* tiles = nullptr;
  int32_t tile_count = 0;
  // Holds 0 before and after the launch, which may use it to hand out tiles.
  uint32_t* tile_counter = nullptr;
  int64_t pool_bytes = 0;
  AttentionPhase phase = AttentionPhase::kAttend;
  // The most that a sequence has: of queries, of keys from the start of its first page, and of
  // splits. They size a launch, and change no result.
  int32_t max_queries = INT32_MAX;
  int32_t max_keys = INT32_MAX;
  int32_t max_splits = INT32_MAX;
  // Hints, so that a kernel can fetch all its tables at once: the size of `sequences`, and where
  // their page tables are, if those lie together.
  int32_t sequence_count = 0;
  int32_t page_count = 0;
  const int32_t* page_tables = nullptr;
  // Likewise the rows of one bool mask, in pieces of kRowAlignment bytes.
  const void* mask_bits = nullptr;
  uint32_t mask_pieces = 0;
  // And the pages that the tiles read first. This list alone is on the host, until Run returns.
  int32_t first_page_count = 0;
  const int32_t* first_pages = nullptr;

  // For the first row of a tile of `sequence`.
  ATTND_HOST_DEVICE float* PartOf(const AttentionSequence& sequence, AttentionTile tile) const {
    float* parts = sequence.parts;
    int32_t splits = sequence.splits();
    if (sequence.stands_in()) {
      const AttentionSequence* member = sequences + sequence.first_member;
      member += tile.first_query / member->q_len;
      tile.first_query += sequence.q_row - member->q_row;
      parts = member->parts;
      splits = member->splits();
    }
    const int64_t row = int64_t{tile.first_query} * shape.q_heads + tile.first_head;
    return parts + (row * splits + tile.split) * shape.part_size();
  }
};

}  // namespace attnd

#endif  // ATTND_KERNELS_ATTENTION_H_
