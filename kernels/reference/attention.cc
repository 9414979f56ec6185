#include "kernels/reference/attention.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <vector>

#include "kernels/reference/kernels.h"

namespace attnd::reference {
namespace {

bool InWindow(const AttentionSequence& sequence, int64_t position, int64_t key) {
  return (sequence.window_left == kUnbounded || position - sequence.window_left <= key) &&
         (sequence.window_right == kUnbounded || key <= position + sequence.window_right);
}

// One key/value head of a sequence's keys or values, as they are stored.
class HeadReader {
 public:
  HeadReader(const AttentionSequence& sequence, const KvView& view, int32_t kv_head)
      : sequence_(&sequence), view_(view), kv_head_(kv_head) {}

  // Until the next call.
  std::span<const float> Read(int32_t key) {
    const std::byte* head = sequence_->RowsOf(view_, kv_head_, key).first;
    const std::span floats = std::span(floats_).first(view_.size);
    if (view_.coded()) {
      DecodeHead(head, sequence_->RowsOf(view_.scales(), kv_head_, key).first, floats);
    } else {
      for (int32_t d = 0; d < view_.size; ++d) floats[d] = LoadFloat(view_.dtype, head, d);
    }
    return floats;
  }

 private:
  const AttentionSequence* sequence_;
  KvView view_;
  int32_t kv_head_;
  std::array<float, kMaxHeadSize> floats_{};
};

}  // namespace

double AttendRow(const AttentionBatch& batch, const AttentionSequence& sequence, int32_t query,
                 int32_t head, std::span<double> out) {
  return WeighValues(batch, sequence, head, ScoreRow(batch, sequence, query, head), out);
}

std::vector<Score> ScoreRow(const AttentionBatch& batch, const AttentionSequence& sequence,
                            int32_t query, int32_t head) {
  const AttentionShape& shape = batch.shape;
  const int64_t position = int64_t{query} + sequence.q_offset;
  const int64_t mask_row = sequence.mask.RowStart(sequence.mask_batch, head, query);
  const auto mask_slope = MaskSlope<double>(sequence.max_bias, head, shape.q_heads);
  const double alibi_slope = sequence.alibi_slopes != nullptr ? sequence.alibi_slopes[head] : 0;

  std::vector<double> q(shape.key_size);
  const int64_t q_head = (int64_t{sequence.q_row} + query) * shape.q_heads + head;
  for (int32_t d = 0; d < shape.key_size; ++d) {
    q[d] = LoadFloat(shape.dtype, batch.q, q_head * shape.key_pitch() + d);
  }

  HeadReader keys(sequence, batch.kv.keys, head / shape.group_size());
  std::vector<Score> scores(sequence.kv_len - sequence.first_kept);
  for (int32_t key = sequence.first_kept; key < sequence.kv_len; ++key) {
    const double mask = MaskValue(sequence.mask, mask_row + key * sequence.mask.column_stride);
    if (mask == kHidden || !InWindow(sequence, position, key)) continue;
    const std::span<const float> k = keys.Read(key);
    double score = 0;
    double squares = 0;
    for (int32_t d = 0; d < shape.key_size; ++d) {
      const double term = q[d] * k[d];
      score += term;
      squares += term * term;
    }
    score *= sequence.scale;
    double product_size = std::abs(score) + std::abs(sequence.scale) * std::sqrt(squares);
    if (sequence.softcap != 0) {
      const double share = std::tanh(score / sequence.softcap);
      score = sequence.softcap * share;
      // The cap flattens errors as it does scores.
      product_size = std::max(std::abs(score), product_size * (1 - share * share));
    }
    score += mask_slope * mask;
    score -= alibi_slope * static_cast<double>(std::abs(position - key));
    const double bias_size =
        std::abs(mask_slope * mask) + std::abs(alibi_slope * (sequence.NearestKey(query) - key));
    scores[key - sequence.first_kept] = {score, product_size, bias_size};
  }
  return scores;
}

double WeighValues(const AttentionBatch& batch, const AttentionSequence& sequence, int32_t head,
                   std::span<const Score> scores, std::span<double> out) {
  const AttentionShape& shape = batch.shape;
  const double sink = sequence.sinks != nullptr ? sequence.sinks[head] : kHidden;
  double max = sink;
  for (const Score& score : scores) max = std::max(max, score.value);

  HeadReader values(sequence, batch.kv.values, head / shape.group_size());
  std::ranges::fill(out, 0);
  double sum = sink == kHidden ? 0 : std::exp(sink - max);
  for (int32_t key = sequence.first_kept; key < sequence.kv_len; ++key) {
    const double score = scores[key - sequence.first_kept].value;
    if (score == kHidden) continue;
    const double weight = std::exp(score - max);
    sum += weight;
    const std::span<const float> v = values.Read(key);
    for (int32_t d = 0; d < shape.value_size; ++d) out[d] += weight * v[d];
  }
  if (sum == 0) return kHidden;
  for (double& value : out) value /= sum;
  return max + std::log(sum);
}

AttentionTraits Attention::Traits(const AttentionShape& shape) const {
  // Elements are converted one at a time, float16 in software.
  const double seconds_per_element = shape.dtype == DType::kFloat16 ? 1e-8 : 4e-9;
  const double seconds_per_key = 2e-8 + seconds_per_element * (shape.key_size + shape.value_size);
  return {.tile = {.queries = 1, .heads = 1},
          .concurrent_tiles = 1,
          .seconds_per_tile = 2e-7 + seconds_per_key,
          .seconds_per_key = seconds_per_key};
}

absl::Status Attention::Run(const AttentionBatch& batch, StreamHandle /*stream*/) const {
  const AttentionShape& shape = batch.shape;
  std::vector<double> out(shape.value_size);
  for (const AttentionTile& tile : std::span(batch.tiles, batch.tile_count)) {
    const AttentionSequence& sequence = batch.sequences[tile.sequence];
    const double lse = AttendRow(batch, sequence, tile.first_query, tile.first_head, out);
    const int64_t row =
        (int64_t{sequence.q_row} + tile.first_query) * shape.q_heads + tile.first_head;
    for (int32_t d = 0; d < shape.value_size; ++d) {
      StoreFloat(shape.dtype, batch.out, row * shape.value_pitch() + d, static_cast<float>(out[d]));
    }
    if (batch.lse != nullptr) batch.lse[row] = static_cast<float>(lse);
  }
  return absl::OkStatus();
}

}  // namespace attnd::reference
