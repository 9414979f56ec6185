// Recomputes `out` and `state` with the float64 reference, from the request's own bytes. A token
// depends on all before it, so a sample is of heads and columns, each over its whole sequence.
#include <algorithm>
#include <cstddef>
#include <functional>
#include <span>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "kernels/reference/gated_delta.h"
#include "kernels/reference/kernels.h"
#include "server/device/byte_source.h"
#include "server/ops/common/row_sample.h"
#include "server/ops/gated_delta/request.h"

namespace attnd::ops {
namespace {

// Enough columns that reading a head's q, k and gates is not most of the work.
constexpr int32_t kSampledColumns = 16;
constexpr int64_t kMinStrips = 4;
// Finding one head of one token in each tensor.
constexpr double kSecondsPerRow = 2e-7;

// Some columns of one output head, over a whole sequence.
struct Strip {
  int32_t sequence;
  TokenRange tokens;
  int32_t head;
  reference::Columns columns;
  // To check it.
  double seconds;
};

double StripSeconds(GatedDeltaShape shape, int32_t width, const TokenRange& tokens) {
  shape.value_size = width;
  const GatedDeltaTraits traits = reference::GatedDelta().Traits(shape, {});
  return traits.seconds_per_tile + (traits.seconds_per_token + kSecondsPerRow) * tokens.count;
}

double SecondsOfAllStrips(const ValidGatedDelta& problem, int32_t width) {
  const double strips = CeilDiv(problem.shape.value_size, width) * problem.shape.out_heads();
  double seconds = 0;
  problem.ForEachSequence([&](int32_t /*index*/, const TokenRange& tokens) {
    seconds += StripSeconds(problem.shape, width, tokens) * strips;
  });
  return seconds;
}

// All heads whole if that is cheap, else strips that spread over sequences, heads and columns. In
// order of those.
void ForEachSampledStrip(const ValidGatedDelta& problem,
                         absl::FunctionRef<void(const Strip&)> visit) {
  const int32_t size = problem.shape.value_size;
  const bool cheap = SecondsOfAllStrips(problem, size) <= RowSample::kSeconds;
  const int32_t width = cheap ? size : std::min(size, kSampledColumns);
  const int64_t per_head = CeilDiv(size, width);
  const int64_t per_sequence = per_head * problem.shape.out_heads();
  const RowSample sample(per_sequence * problem.sequence_count, SecondsOfAllStrips(problem, width),
                         kMinStrips);
  int64_t next = 0;
  problem.ForEachSequence([&](int32_t index, const TokenRange& tokens) {
    for (; next < sample.size() && sample[next] / per_sequence == index; ++next) {
      const auto head = static_cast<int32_t>(sample[next] % per_sequence / per_head);
      const auto first = static_cast<int32_t>(sample[next] % per_head * width);
      const reference::Columns columns = {first, std::min(width, size - first)};
      visit({index, tokens, head, columns, StripSeconds(problem.shape, width, tokens)});
    }
  });
}

// Shows the reference one head of one sequence at a time.
class StripChecker {
 public:
  StripChecker(const ValidGatedDelta& problem, const absl::Cord& payload, const absl::Cord& reply)
      : problem_(&problem),
        payload_(payload),
        reply_(reply),
        mask_bits_(problem.ReadTokenMask(payload_)),
        out_meter_(problem.shape.dtype) {}

  void Check(const Strip& strip) {
    if (const std::pair head(strip.sequence, strip.head); head != loaded_) {
      Load(strip);
      loaded_ = head;
      rows_checked_ += strip.tokens.count;
    }
    const GatedDeltaShape& shape = problem_->shape;
    expected_out_.resize(int64_t{strip.tokens.count} * strip.columns.count);
    expected_state_.resize(int64_t{shape.key_size} * strip.columns.count);
    GatedDeltaBatch batch{.shape = shape, .q = q_.data(), .k = k_.data(), .v = v_.data()};
    batch.shape.q_heads = batch.shape.k_heads = batch.shape.v_heads = 1;
    reference::GatedDeltaHead(batch, sequence_, 0, strip.columns, expected_out_, expected_state_);

    const auto compare = [&](DType dtype, const void* result, const std::vector<double>& expected,
                             ErrorMeter& meter) {
      const auto [first, count] = strip.columns;
      for (int64_t i = 0; i < std::ssize(expected); ++i) {
        meter.Add(LoadFloat(dtype, result, i / count * shape.value_size + first + i % count),
                  expected[i]);
      }
    };
    compare(shape.dtype, out_.data(), expected_out_, out_meter_);
    compare(DType::kFloat32, final_state_.data(), expected_state_, state_meter_);
  }

  // Each error is the larger of the output's and the state's.
  Verification Report(int64_t rows_total) const {
    const double tolerance = 2 * Tolerance(problem_->shape.dtype);
    return Worse(out_meter_.Report(tolerance, rows_checked_, rows_total),
                 state_meter_.Report(tolerance, rows_checked_, rows_total));
  }

 private:
  void Load(const Strip& strip) {
    const ValidGatedDelta& problem = *problem_;
    const auto read = [&](const TokenTensor& tensor, int64_t pitch, std::vector<std::byte>& rows) {
      tensor.ReadHead(payload_, strip.tokens, problem.shape.HeadOf(strip.head, tensor.heads), pitch,
                      rows);
    };
    const auto read_gate = [&](const TokenTensor& tensor, std::vector<std::byte>& rows) {
      read(tensor, tensor.head_bytes(), rows);
      return Gate{.data = rows.data(), .dtype = tensor.dtype, .token_stride = tensor.size};
    };
    const auto read_state = [&](ByteSource& source, int64_t start, std::vector<float>& state) {
      const int32_t head = problem.shape.HeadOf(strip.head, problem.shape.state_heads());
      state.resize(problem.shape.state_size());
      source.Read(start + strip.sequence * problem.sequence_state_bytes() +
                      head * problem.head_state_bytes(),
                  std::as_writable_bytes(std::span(state)));
      return state.data();
    };
    read(problem.q, problem.q.device_pitch(), q_);
    read(problem.k, problem.k.device_pitch(), k_);
    read(problem.v, problem.v.device_pitch(), v_);
    sequence_ = problem.ForKernel(strip.tokens, mask_bits_.data());
    if (problem.g) sequence_.g = read_gate(*problem.g, g_);
    if (problem.beta) sequence_.beta = read_gate(*problem.beta, beta_);
    if (problem.initial_state_start) {
      sequence_.initial_state = read_state(payload_, *problem.initial_state_start, initial_state_);
    } else if (problem.caches != nullptr && problem.caches->uses()[strip.sequence].existed) {
      sequence_.initial_state =
          read_state(reply_, problem.out.end() + problem.state_bytes(), initial_state_);
    }
    problem.out.ReadHead(reply_, strip.tokens, strip.head, problem.out.head_bytes(), out_);
    read_state(reply_, problem.out.end(), final_state_);
  }

  const ValidGatedDelta* problem_;
  ByteSource payload_;
  ByteSource reply_;
  std::vector<std::byte> mask_bits_;
  ErrorMeter out_meter_;
  ErrorMeter state_meter_;
  int64_t rows_checked_ = 0;

  // The sequence and head that the rest hold.
  std::pair<int32_t, int32_t> loaded_{-1, -1};
  GatedDeltaSequence sequence_;
  std::vector<std::byte> q_, k_, v_, g_, beta_, out_;
  std::vector<float> initial_state_, final_state_;
  std::vector<double> expected_out_, expected_state_;
};

absl::StatusOr<Verification> VerifyGatedDelta(const ValidGatedDelta& problem,
                                              const absl::Cord& payload, const absl::Cord& reply,
                                              engine::Verifier::StillWanted still_wanted) {
  StripChecker checker(problem, payload, reply);
  absl::Status wanted;
  ForEachSampledStrip(problem, [&](const Strip& strip) {
    if (wanted.ok()) wanted = still_wanted();
    if (wanted.ok()) checker.Check(strip);
  });
  ABSL_RETURN_IF_ERROR(wanted);
  int64_t tokens = 0;
  for (const int32_t length : problem.Lengths()) tokens += length;
  return checker.Report(tokens * problem.shape.out_heads());
}

}  // namespace

engine::Verifier GatedDeltaVerifier(const ValidGatedDelta& problem) {
  engine::Verifier verifier = {.run = std::bind_front(VerifyGatedDelta, std::cref(problem))};
  ForEachSampledStrip(problem, [&](const Strip& strip) { verifier.seconds += strip.seconds; });
  int64_t tokens = 0;
  for (const int32_t length : problem.Lengths()) tokens = std::max<int64_t>(tokens, length);
  // One head: q, k, g, v and out in float32 at most, padded, and the expected out in float64.
  const GatedDeltaShape& shape = problem.shape;
  verifier.host_bytes = tokens * (12 * shape.key_size + 16 * shape.value_size + 4 * kRowAlignment) +
                        16 * shape.state_size();
  if (problem.has_snapshots()) verifier.snapshot_bytes = 2 * problem.state_bytes();
  return verifier;
}

}  // namespace attnd::ops
