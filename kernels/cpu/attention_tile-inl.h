// Flash attention for one tile. Its rows walk their keys together, 128 keys a step:
//   1. find the keys that each row sees, and skip the step if there are none
//   2. pack those keys and their values as float panels
//   3. S = Q K^T; apply the options; P = exp(S - max); sums += P V
// In 3, each block of six rows covers only the span of keys that it sees, so the causal diagonal
// and the edges of a mask waste less than a vector a row. A short tile costs only its own rows.
//
// Compiled once for each instruction set, hence Highway's toggling guard.
#if defined(ATTND_KERNELS_CPU_ATTENTION_TILE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ATTND_KERNELS_CPU_ATTENTION_TILE_INL_H_
#undef ATTND_KERNELS_CPU_ATTENTION_TILE_INL_H_
#else
#define ATTND_KERNELS_CPU_ATTENTION_TILE_INL_H_
#endif

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "hwy/highway.h"
#include "kernels/attention.h"
#include "kernels/attention_row.h"
#include "kernels/cpu/key_set.h"
#include "kernels/cpu/key_step-inl.h"
#include "kernels/cpu/online_softmax-inl.h"
#include "kernels/cpu/panel-inl.h"
#include "kernels/cpu/scores-inl.h"
#include "kernels/cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace attnd::cpu::HWY_NAMESPACE {

// Rows (queries times heads) of a full tile. Fetching and packing a key costs as much as using it
// for about 30 rows, so more are better, until the buffers (0.55 MB at head size 128) leave the L2
// cache or threads go without a tile. This is 256 rounded up to whole blocks of 6 and groups of 8.
inline constexpr int32_t kTileRows = 264;

// One thread's buffers, sized for the largest head. Smaller heads touch only their first pages.
class TileWorker {
 public:
  void Attend(const AttentionBatch& batch, TileShape shape, const AttentionTile& tile) {
    batch_ = &batch;
    sequence_ = &batch.sequences[tile.sequence];
    const int32_t queries = std::min(shape.queries, sequence_->q_len - tile.first_query);
    StartRows(tile, queries, shape.heads);
    step_.Start(batch, *sequence_, tile.first_head / batch.shape.group_size());

    window_ = sequence_->InSplit(
        sequence_->Window(tile.first_query, tile.first_query + queries - 1), tile.split);
    // An empty range may lie in the middle of a step that is another split's.
    if (window_.size() == 0) window_ = {};
    int32_t steps = 0;
    for (int32_t step = window_.begin / kStepKeys; int64_t{step} * kStepKeys < window_.end;
         ++step) {
      first_key_ = step * kStepKeys;
      const KeySet keys = FindVisibleKeys();
      if (keys.empty()) continue;
      step_.Load(first_key_, keys);
      MultiplyKeys();
      WeighScores();
      MultiplyValues();
      if (++steps % kStepsBetweenFlushes == 0) {
        for (int32_t r = 0; r < row_count_; ++r) rows_[r].softmax.FlushSums();
      }
    }
    if (sequence_->split_keys == 0) {
      FinishRows();
    } else {
      LeaveParts(tile.split);
    }
  }

 private:
  static constexpr int32_t kStepsBetweenFlushes = 64;
  static constexpr size_t kMaxSums = OnlineSoftmax::SumsPitch(kMaxHeadSize);

  struct Row {
    int32_t query;
    int32_t head;
    KeyRange window;
    int64_t mask_start;
    float mask_slope;
    OnlineSoftmax softmax;
    // In this step.
    KeySet visible;
    const float* bias;
  };

  int64_t IndexInBatch(const Row& row) const {
    return (int64_t{sequence_->q_row} + row.query) * batch_->shape.q_heads + row.head;
  }
  int32_t RowsOfBlock(int32_t first_row) const {
    return std::min(kBlockRows, row_count_ - first_row);
  }
  float* Query(int32_t r) { return &queries_[r * key_pitch_]; }
  float* Scores(int64_t r) { return &scores_[r * kStepKeys]; }
  float* Sums(int32_t r) { return &sums_[r * sums_pitch_]; }

  void StartRows(const AttentionTile& tile, int32_t queries, int32_t heads) {
    const AttentionShape& shape = batch_->shape;
    row_count_ = queries * heads;
    key_pitch_ = RoundUp(batch_->kv.keys.size, kLanes);
    value_pitch_ = RoundUp(batch_->kv.values.size, kLanes);
    sums_pitch_ = OnlineSoftmax::SumsPitch(value_pitch_);
    for (int32_t r = 0; r < row_count_; ++r) {
      Row& row = rows_[r];
      row.query = tile.first_query + r / heads;
      row.head = tile.first_head + r % heads;
      row.window = sequence_->Window(row.query);
      row.mask_start = sequence_->mask.RowStart(sequence_->mask_batch, row.head, row.query);
      row.mask_slope = MaskSlope(sequence_->max_bias, row.head, shape.q_heads);
      row.softmax.Start(Sums(r), &flushed_[r * sums_pitch_], value_pitch_);
      ToFloats(shape.dtype, batch_->q, IndexInBatch(row) * shape.key_pitch(), shape.key_size,
               Query(r));
      Scale(Query(r), shape.key_size, sequence_->scale);
      if (const KvView& keys = batch_->kv.keys; keys.coded()) {
        std::fill(Query(r) + shape.key_size, Query(r) + keys.size, 0.0F);
        Rotate({Query(r), static_cast<size_t>(keys.size)});
      }
    }
  }

  // Returns the sum of a row's weights, and leaves that of its weighted values in Sums.
  float FinishSums(int32_t r) {
    const float total = rows_[r].softmax.Finish();
    if (const KvView& values = batch_->kv.values; values.coded()) {
      Unrotate({Sums(r), static_cast<size_t>(values.size)});
    }
    return total;
  }

  // Sets each row's visible keys and each block's span of them, and returns those of all rows.
  KeySet FindVisibleKeys() {
    const Mask& mask = sequence_->mask;
    const int32_t count = std::min(kStepKeys, window_.end - first_key_);
    MaskStep masked{.visible = KeySet::Between(0, count)};
    KeySet of_tile;
    for (int32_t first = 0; first < row_count_; first += kBlockRows) {
      KeySet of_block;
      for (int32_t r = first; r < first + RowsOfBlock(first); ++r) {
        Row& row = rows_[r];
        if (mask.data != nullptr && (r == 0 || row.mask_start != rows_[r - 1].mask_start)) {
          masked =
              ReadMask(mask, row.mask_start, first_key_, count, &biases_[size_t{kStepKeys} * r]);
        }
        row.visible = masked.visible &
                      KeySet::Between(row.window.begin - first_key_, row.window.end - first_key_);
        row.bias = masked.bias;
        of_block = of_block | row.visible;
      }
      spans_[first / kBlockRows] = of_block.Span();
      of_tile = of_tile | of_block;
    }
    return of_tile;
  }

  void MultiplyKeys() {
    for (int32_t panel = 0; panel < kStepKeys; panel += kPanelWidth) {
      for (int32_t first = 0; first < row_count_; first += kBlockRows) {
        const KeyRange keys = WholeVectors(spans_[first / kBlockRows]);
        const int32_t begin = std::max(keys.begin, panel);
        const int32_t end = std::min(keys.end, panel + kPanelWidth);
        if (begin >= end) continue;
        Multiply(RowsOfBlock(first), end - begin,
                 {.left = Query(first),
                  .left_pitch = key_pitch_,
                  .panel = step_.KeyPanel(begin),
                  .depth = batch_->kv.keys.size,
                  .result = Scores(first) + begin,
                  .result_pitch = kStepKeys,
                  .add = false});
      }
    }
  }

  // A little for each row, so that the wait for memory hides behind arithmetic.
  HWY_INLINE void PrefetchShareOfNextStep(int32_t r) const {
    const int32_t count = std::min(kStepKeys, window_.end - first_key_ - kStepKeys);
    if (count <= 0) return;
    const int32_t first_key = first_key_ + kStepKeys;
    if (r % 2 == 0 && r / 2 < count) step_.Prefetch(first_key + r / 2);
    const Mask& mask = sequence_->mask;
    if (mask.IsAdditive() && mask.column_stride != 0) {
      PrefetchElements(mask.dtype, mask.data, rows_[r].mask_start + first_key, count);
    }
  }

  void WeighScores() {
    // Tested by its bits, as a denormal cap now compares equal to 0.
    const bool has_softcap = std::bit_cast<uint32_t>(sequence_->softcap) << 1 != 0;
    for (int32_t r = 0; r < row_count_; ++r) {
      PrefetchShareOfNextStep(r);
      const KeyRange keys = WholeVectors(spans_[r / kBlockRows]);
      if (keys.size() == 0) continue;
      Row& row = rows_[r];
      float* scores = Scores(r);
      if (has_softcap) ApplySoftcap(sequence_->softcap, keys, scores);
      if (row.bias != nullptr) AddBias(row.bias, row.mask_slope, keys, scores);
      if (sequence_->alibi_slopes != nullptr) {
        ApplyAlibi(sequence_->alibi_slopes[row.head], sequence_->NearestKey(row.query) - first_key_,
                   keys, scores);
      }
      if (row.visible != KeySet::Between(keys.begin, keys.end)) Hide(row.visible, keys, scores);
      row.softmax.Weigh(keys, scores);
    }
  }

  void MultiplyValues() {
    for (int32_t column = 0; column < value_pitch_; column += kPanelWidth) {
      for (int32_t first = 0; first < row_count_; first += kBlockRows) {
        const KeyRange keys = spans_[first / kBlockRows];
        if (keys.size() == 0) continue;
        Multiply(RowsOfBlock(first), std::min(kPanelWidth, value_pitch_ - column),
                 {.left = Scores(first) + keys.begin,
                  .left_pitch = kStepKeys,
                  .panel = step_.ValuePanel(keys.begin, column),
                  .depth = keys.size(),
                  .result = Sums(first) + column,
                  .result_pitch = sums_pitch_,
                  .add = true});
      }
    }
  }

  void FinishRows() {
    const AttentionShape& shape = batch_->shape;
    for (int32_t r = 0; r < row_count_; ++r) {
      Row& row = rows_[r];
      const float total = FinishSums(r);
      const RowResult result = FinishRow(*sequence_, row.query, row.head, row.softmax.max(), total);
      // A row that saw no key still met its neighbours' values, and 0 times NaN is NaN.
      if (total == 0) std::fill_n(Sums(r), value_pitch_, 0.0F);
      Scale(Sums(r), shape.value_size, result.out_scale);
      FromFloats(Sums(r), shape.value_size, shape.dtype, batch_->out,
                 IndexInBatch(row) * shape.value_pitch());
      if (batch_->lse != nullptr) batch_->lse[IndexInBatch(row)] = result.lse;
    }
  }

  void LeaveParts(int32_t split) {
    const AttentionShape& shape = batch_->shape;
    for (int32_t r = 0; r < row_count_; ++r) {
      Row& row = rows_[r];
      const float total = FinishSums(r);
      float* part = batch_->PartOf(*sequence_, {0, row.query, row.head, split});
      std::fill_n(part, shape.part_size(), 0.0F);
      if (total != 0) std::copy_n(Sums(r), shape.value_size, part);
      part[shape.value_pitch()] = total == 0 ? -INFINITY : row.softmax.max();
      part[shape.value_pitch() + 1] = total;
    }
  }

  const AttentionBatch* batch_;
  const AttentionSequence* sequence_;
  int32_t row_count_;
  // Of the buffers below, in floats.
  int64_t key_pitch_;
  int32_t value_pitch_;
  int64_t sums_pitch_;
  KeyRange window_;
  int32_t first_key_;

  std::array<Row, kTileRows> rows_;
  std::array<KeyRange, CeilDiv(kTileRows, kBlockRows)> spans_;
  KeyStep step_;
  HWY_ALIGN std::array<float, size_t{kTileRows} * kMaxHeadSize> queries_;
  HWY_ALIGN std::array<float, size_t{kTileRows} * kStepKeys> biases_;
  HWY_ALIGN std::array<float, size_t{kTileRows} * kStepKeys> scores_;
  HWY_ALIGN std::array<float, kTileRows * kMaxSums> sums_;
  std::array<double, kTileRows * kMaxSums> flushed_;
};

}  // namespace attnd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
