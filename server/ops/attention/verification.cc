// Recomputes `out` and `lse` with the float64 reference. It reads the request's and the reply's own
// bytes and nothing of the batch's plan, so it catches faults in packing as well as in kernels.
#include <algorithm>
#include <cmath>
#include <cstddef>
#include <functional>
#include <span>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "kernels/reference/attention.h"
#include "kernels/reference/kernels.h"
#include "server/device/byte_source.h"
#include "server/ops/attention/request.h"
#include "server/ops/common/row_sample.h"
#include "server/ops/common/score_rounding.h"

namespace attnd::ops {
namespace {

using reference::Score;

struct Row {
  const RequestSequence* sequence;
  int32_t head;
  int32_t query;
  // To check it.
  double seconds;
};

// Visits the sample in order of sequence, head and query, and returns the rows it was drawn from.
int64_t ForEachSampledRow(const ValidAttention& problem,
                          absl::FunctionRef<void(const Row&)> visit) {
  const AttentionTraits traits = reference::Attention().Traits(problem.shape);
  const auto rows_of = [&](const RequestSequence& sequence) {
    return int64_t{sequence.queries.count} * problem.shape.q_heads;
  };
  // The reference looks at every key of the sequence, even outside its window.
  const auto row_seconds = [&](const RequestSequence& sequence) {
    return traits.TileSeconds(1, sequence.context().size());
  };
  int64_t rows = 0;
  double seconds = 0;
  problem.ForEachSequence([&](const RequestSequence& sequence) {
    rows += rows_of(sequence);
    seconds += static_cast<double>(rows_of(sequence)) * row_seconds(sequence);
  });

  const RowSample sample(rows, seconds);
  int64_t next = 0;
  int64_t first_row = 0;
  problem.ForEachSequence([&](const RequestSequence& sequence) {
    for (; next < sample.size() && sample[next] < first_row + rows_of(sequence); ++next) {
      const int64_t row = sample[next] - first_row;
      visit({&sequence, static_cast<int32_t>(row / sequence.queries.count),
             static_cast<int32_t>(row % sequence.queries.count), row_seconds(sequence)});
    }
    first_row += rows_of(sequence);
  });
  return rows;
}

// Kernels leave ALiBi's distance to the nearest key out of the scores, and round it only where they
// weigh the whole row against the sink.
Score SinkOf(const AttentionSequence& sequence, const Row& row) {
  if (sequence.sinks == nullptr) return {};
  const double slope = sequence.alibi_slopes != nullptr ? sequence.alibi_slopes[row.head] : 0;
  const auto distance =
      static_cast<double>(sequence.Position(row.query) - sequence.NearestKey(row.query));
  return {.value = sequence.sinks[row.head], .bias_size = std::abs(slope * distance)};
}

// An lse near 0 is no more exact than one near 1, so its error is not relative to itself alone.
double LseError(double result, double reference, Interval right) {
  if (std::isinf(reference)) return result == reference ? 0 : INFINITY;
  return (result - std::min(right.high, std::max(right.low, result))) / (1 + std::abs(reference));
}

// What codes are decoded to. float32 keeps the stored values, which a step's kernel works on. The
// kernels for many queries get them as ReadCache gives them, in q's dtype.
KvFormat DecodedFormat(KvFormat format, DType decoded) {
  for (DType* dtype : {&format.key_dtype, &format.value_dtype}) {
    if (*dtype == DType::kCodes) *dtype = decoded;
  }
  return format;
}

bool HasTwoDecodings(const AttentionShape& shape) {
  return shape.format.key_dtype == DType::kCodes && shape.dtype != DType::kFloat32;
}

// From heads of codes, or else of floats that are coded here as the device should have coded them.
std::vector<std::byte> StoredValues(std::span<const std::byte> rows, const TokenTensor& tensor,
                                    int32_t size, DType dtype) {
  const int32_t pitch = HeadPitch(DType::kCodes, size);
  const int64_t head_bytes = HeadBytes(dtype, size);
  const int64_t count = std::ssize(rows) / tensor.device_pitch();
  std::vector<std::byte> coded(CodedHeadBytes(size));
  std::vector<float> head(pitch);
  std::vector<std::byte> decoded(count * head_bytes);
  for (int64_t i = 0; i < count; ++i) {
    const std::byte* row = &rows[i * tensor.device_pitch()];
    if (IsFloat(tensor.dtype)) {
      EncodeHead(tensor.dtype, row, size, coded.data(), &coded[pitch]);
      row = coded.data();
    }
    DecodeHead(row, row + pitch, head);
    for (int32_t d = 0; d < size; ++d) StoreFloat(dtype, &decoded[i * head_bytes], d, head[d]);
  }
  return decoded;
}

// Integer tensor cores take the rotated query in 16 bits, with its largest element as 127 * 256.
// This is four standard deviations of what that adds to its product with a key of length 1.
double QueryRounding(DType dtype, const std::byte* query, int32_t size) {
  std::vector<float> rotated(HeadPitch(DType::kCodes, size));
  for (int32_t d = 0; d < size; ++d) rotated[d] = LoadFloat(dtype, query, d) / kCodeHeadroom;
  Rotate(rotated);
  const auto [low, high] = std::ranges::minmax(rotated);
  return 4 / std::sqrt(12.0) * std::max(-low, high) * kCodeHeadroom / (256 * kMaxCode);
}

// Shows the reference one row at a time: one query, one head of k and v, and one row of the mask.
class RowChecker {
 public:
  RowChecker(const ValidAttention& problem, const absl::Cord& payload, const absl::Cord& reply,
             DType decoded)
      : problem_(&problem),
        decoded_(decoded),
        payload_(payload),
        reply_(reply),
        snapshots_(problem.ListSnapshots()),
        shape_(problem.shape),
        q_(ByteCount(shape_.dtype, int64_t{shape_.q_heads} * shape_.key_pitch())),
        out_(problem.out.head_bytes()),
        expected_(shape_.value_size),
        out_meter_(shape_.dtype) {
    shape_.kv_heads = 1;
    shape_.format = DecodedFormat(shape_.format, decoded);
  }

  void Check(const Row& row) {
    const ValidAttention& problem = *problem_;
    const TokenRange& queries = row.sequence->queries;
    const int64_t token = queries.first + row.query;
    const std::span query = std::span(q_).subspan(
        row.head * ByteCount(shape_.dtype, shape_.key_pitch()), problem.q.head_bytes());
    payload_.Read(problem.q.Offset(queries.batch, token, row.head), query);
    const int32_t kv_head = row.head / problem.shape.group_size();
    if (const std::pair head(row.sequence->index, kv_head); head != loaded_) {
      LoadHead(problem.k, &LayerTensors::k, *row.sequence, kv_head, k_);
      if (!shape_.format.values_alias_keys)
        LoadHead(problem.v, &LayerTensors::v, *row.sequence, kv_head, v_);
      if (HasTwoDecodings(problem.shape) && decoded_ == DType::kFloat32) MeasureKeys();
      loaded_ = head;
    }

    AttentionSequence sequence = problem.ForKernel(*row.sequence);
    sequence.q_row = -row.query;  // The query is row 0 of q_.
    sequence.kv_row = -sequence.first_kept;
    const AttentionOptions& options = problem.options;
    if (!options.alibi_slopes.empty()) sequence.alibi_slopes = options.alibi_slopes.data();
    if (!options.sinks.empty()) sequence.sinks = options.sinks.data();
    if (row.sequence->mask != kNoMask) sequence.mask = LoadMaskRow(row);
    const AttentionBatch batch = {
        .shape = shape_, .q = q_.data(), .kv = shape_.page().Views(k_.data(), v_.data(), nullptr)};
    const std::vector<Score> scores = reference::ScoreRow(batch, sequence, row.query, row.head);
    const double lse = reference::WeighValues(batch, sequence, row.head, scores, expected_);

    const Score sink = SinkOf(sequence, row);
    FindAllowances(query.data(), sequence.scale);
    const ScoreRounding rounding(
        static_cast<int32_t>(scores.size()), [&](int32_t key) { return scores[key]; }, sink,
        shape_.key_size, allowances_);
    reply_.Read(problem.out.Offset(queries.batch, token, row.head), out_);
    const std::vector<Interval> right = RightOutputs(rounding, scores, sink, batch.kv.values);
    for (int32_t d = 0; d < shape_.value_size; ++d) {
      out_meter_.Add(LoadFloat(shape_.dtype, out_.data(), d), expected_[d], right[d]);
    }
    if (!options.return_lse) return;
    float result = 0;
    reply_.Read(problem.lse.Offset(queries.batch, token, row.head),
                std::as_writable_bytes(std::span(&result, 1)));
    // Each row counts alike, or one with an lse of -1e9 would hide the errors of all others.
    lse_meter_.Add(
        1 + LseError(result, lse, rounding.matters() ? rounding.lse() : Interval{lse, lse}), 1);
  }

  Verification Report(double tolerance, int64_t rows_checked, int64_t rows_total) const {
    Verification of_lse = lse_meter_.Report(tolerance, rows_checked, rows_total);
    of_lse.max_absolute_error = 0;
    return Worse(out_meter_.Report(tolerance, rows_checked, rows_total), of_lse);
  }

 private:
  void MeasureKeys() {
    const int64_t pitch = HeadPitch(DType::kFloat32, shape_.key_size);
    key_lengths_.resize(k_.size() / sizeof(float) / pitch);
    for (int64_t key = 0; key < std::ssize(key_lengths_); ++key) {
      double squares = 0;
      for (int32_t d = 0; d < shape_.key_size; ++d) {
        const double element = LoadFloat(DType::kFloat32, k_.data(), key * pitch + d);
        squares += element * element;
      }
      key_lengths_[key] = std::sqrt(squares);
    }
  }

  // What the tolerance covers is left to it, which is all of it until scores reach the tens.
  void FindAllowances(const std::byte* query, double scale) {
    allowances_.resize(key_lengths_.size());
    if (allowances_.empty()) return;
    const double error = std::abs(scale) * QueryRounding(shape_.dtype, query, shape_.key_size);
    std::ranges::transform(key_lengths_, allowances_.begin(), [&](double length) {
      return std::max(0.0, error * length - Tolerance(shape_.dtype));
    });
  }

  // The weights add up to 1, so a change in one moves the output by that times its value's distance
  // from the output. And no weights can take the output beyond the values.
  std::vector<Interval> RightOutputs(const ScoreRounding& rounding, std::span<const Score> scores,
                                     const Score& sink, const KvView& values) const {
    std::vector<Interval> right(expected_.size());
    std::ranges::transform(expected_, right.begin(), [](double x) { return Interval{x, x}; });
    if (!rounding.matters()) return right;
    std::vector<double> shift(expected_.size());
    for (int64_t key = 0; key <= std::ssize(scores); ++key) {
      const bool is_sink = key == std::ssize(scores);
      const Interval weight = rounding.Weight(is_sink ? sink : scores[key],
                                              key < std::ssize(allowances_) ? allowances_[key] : 0);
      if (weight.high == 0) continue;
      for (int32_t d = 0; d < shape_.value_size; ++d) {
        const double value =
            is_sink ? 0 : LoadFloat(values.dtype, values.rows + key * values.head_bytes, d);
        shift[d] += (weight.high - weight.low) * std::abs(value - expected_[d]);
        right[d] = {std::min(right[d].low, value), std::max(right[d].high, value)};
      }
    }
    for (int32_t d = 0; d < shape_.value_size; ++d) {
      right[d] = {std::max(right[d].low, expected_[d] - shift[d]),
                  std::min(right[d].high, expected_[d] + shift[d])};
    }
    return right;
  }

  // New keys come from the request even with a cache, so that appending them is checked too.
  void LoadHead(const TokenTensor& sent, TokenTensor LayerTensors::* held,
                const RequestSequence& sequence, int32_t kv_head, std::vector<std::byte>& rows) {
    sent.ReadHead(payload_, sequence.keys, kv_head, sent.device_pitch(), rows);
    if (snapshots_.empty()) return;
    const TokenTensor& older = snapshots_[sequence.index].*held;
    std::vector<std::byte> older_rows;
    older.ReadHead(reply_, {.count = older.tokens}, kv_head, older.device_pitch(), older_rows);
    if (older.dtype == DType::kCodes) {
      rows = StoredValues(rows, sent, sent.size, decoded_);
      older_rows = StoredValues(older_rows, older, sent.size, decoded_);
    }
    rows.insert(rows.begin(), older_rows.begin(), older_rows.end());
  }

  Mask LoadMaskRow(const Row& row) {
    const MaskTensor& mask = problem_->masks[row.sequence->mask];
    const int64_t matrix =
        row.sequence->queries.batch % mask.batches * mask.heads + row.head % mask.heads;
    const int64_t index = matrix * mask.rows + row.query % mask.rows;
    mask_row_.resize(ByteCount(mask.dtype, std::min(mask.columns, row.sequence->context().end)));
    payload_.Read(mask.start + index * mask.row_bytes(), mask_row_);
    return {
        .data = mask_row_.data(), .dtype = mask.dtype, .column_stride = mask.columns == 1 ? 0 : 1};
  }

  const ValidAttention* problem_;
  DType decoded_;
  ByteSource payload_;
  ByteSource reply_;
  std::vector<LayerTensors> snapshots_;
  AttentionShape shape_;
  // The sequence and head that k_ and v_ hold.
  std::pair<int32_t, int32_t> loaded_{-1, -1};
  std::vector<std::byte> q_;
  std::vector<std::byte> k_;
  std::vector<std::byte> v_;
  // For each key, if the query may have been rounded.
  std::vector<double> key_lengths_;
  std::vector<double> allowances_;
  std::vector<std::byte> mask_row_;
  std::vector<std::byte> out_;
  std::vector<double> expected_;
  ErrorMeter out_meter_;
  ErrorMeter lse_meter_;
};

absl::StatusOr<Verification> VerifyWith(DType decoded, const ValidAttention& problem,
                                        const absl::Cord& payload, const absl::Cord& reply,
                                        engine::Verifier::StillWanted still_wanted) {
  const double tolerance = Tolerance(problem.shape.dtype);
  // An empty q may have any number of heads, for which the checker would make room.
  if (problem.q.bytes() == 0) return ErrorMeter().Report(tolerance, 0, 0);

  RowChecker checker(problem, payload, reply, decoded);
  absl::Status wanted;
  int64_t rows_checked = 0;
  const int64_t rows_total = ForEachSampledRow(problem, [&](const Row& row) {
    if (wanted.ok()) wanted = still_wanted();
    if (!wanted.ok()) return;
    checker.Check(row);
    ++rows_checked;
  });
  ABSL_RETURN_IF_ERROR(wanted);
  return checker.Report(tolerance, rows_checked, rows_total);
}

// With large scores, the two decodings give results that differ by more than the tolerance. A reply
// must be right for one of them in all its rows.
absl::StatusOr<Verification> VerifyAttention(const ValidAttention& problem,
                                             const absl::Cord& payload, const absl::Cord& reply,
                                             engine::Verifier::StillWanted still_wanted) {
  ABSL_ASSIGN_OR_RETURN(const Verification exact,
                        VerifyWith(DType::kFloat32, problem, payload, reply, still_wanted));
  if (exact.passed || !HasTwoDecodings(problem.shape)) return exact;
  ABSL_ASSIGN_OR_RETURN(const Verification rounded,
                        VerifyWith(problem.shape.dtype, problem, payload, reply, still_wanted));
  return rounded.passed ? rounded : exact;
}

}  // namespace

engine::Verifier AttentionVerifier(const ValidAttention& problem) {
  engine::Verifier verifier = {.run = std::bind_front(VerifyAttention, std::cref(problem))};
  ForEachSampledRow(problem, [&](const Row& row) { verifier.seconds += row.seconds; });
  if (HasTwoDecodings(problem.shape)) verifier.seconds *= 2;

  // For each key: one head's rows, which a cache's hold twice while they are joined, a score, a
  // length, an allowance and an element of the mask.
  PageLayout layout = problem.shape.page();
  layout.format = DecodedFormat(layout.format, DType::kFloat32);
  const int64_t rows = layout.token_bytes();
  const int64_t key_bytes = (problem.caches != nullptr ? 2 : 1) * rows +
                            int64_t{sizeof(Score) + 2 * sizeof(double) + sizeof(float)};
  problem.ForEachSequence([&](const RequestSequence& sequence) {
    verifier.host_bytes = std::max(verifier.host_bytes, sequence.context().size() * key_bytes);
  });

  const std::vector<LayerTensors> snapshots = problem.ListSnapshots();
  if (!snapshots.empty())
    verifier.snapshot_bytes = snapshots.back().v.end() - snapshots.front().k.start;
  return verifier;
}

}  // namespace attnd::ops
