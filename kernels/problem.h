// What a caller asks of the kernels. Every pointer is to memory of their device, and planning reads
// through none of them. softmax.h has the third problem.
#ifndef ATTND_KERNELS_PROBLEM_H_
#define ATTND_KERNELS_PROBLEM_H_

#include <algorithm>
#include <array>
#include <cmath>
#include <compare>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "kernels/attention.h"
#include "kernels/gated_delta.h"
#include "kernels/softmax.h"

namespace attnd {

// A dense [rows, heads, size] tensor, aligned to kRowAlignment, with each head padded up to its
// HeadPitch. The padding of an input is zeros, and that of an output may be overwritten. Rows that
// belong to no sequence may hold anything.
template <typename Void>
struct TensorView {
  Void* data = nullptr;
  int64_t rows = 0;
  int32_t heads = 0;
  int32_t size = 0;
  DType dtype = DType::kFloat32;

  bool operator==(const TensorView&) const = default;
};
using InputView = TensorView<const void>;
using OutputView = TensorView<void>;

// A list of sequences, or a function that makes the same ones each time that it is called, so that
// the cost of a million of them can be found without storing any.
template <typename Sequence>
class Sequences {
 public:
  using Visit = absl::FunctionRef<void(const Sequence&)>;

  Sequences(std::initializer_list<Sequence> list = {}) : Sequences(std::vector(list)) {}
  explicit Sequences(std::vector<Sequence> list) : list_(std::move(list)) {}
  explicit Sequences(std::function<void(Visit)> make) : make_(std::move(make)) {}

  void ForEach(Visit visit) const {
    if (make_) make_(visit);
    for (const Sequence& sequence : list_) visit(sequence);
  }

 private:
  std::vector<Sequence> list_;
  std::function<void(Visit)> make_;
};

// With the shape, this chooses a request's kernel and where its keys are split.
struct AttentionExtent {
  static constexpr int32_t kMaxListed = 16;
  struct Lengths {
    // In its widest window, and in its middle query's.
    int32_t keys = 0;
    int32_t middle_keys = 0;
    int32_t queries = 0;

    std::strong_ordering operator<=>(const Lengths&) const = default;
  };

  // The most that a sequence has, and that a query's window holds.
  int32_t queries = 0;
  int32_t keys = 0;
  // How many of its sequences read the same rows of k and v.
  int32_t key_sharers = 1;
  // Whether all that have queries are IsPlain.
  bool plain = true;
  // Sums over the sequences that have queries: of 1, their queries, the keys in their middle
  // query's window, and the product of those two.
  double sequences = 0;
  double total_queries = 0;
  double total_keys = 0;
  double total_scores = 0;
  // Those with the most keys, in falling order. The rest are zeros.
  std::array<Lengths, kMaxListed> longest = {};

  void Add(const AttentionSequence& sequence) {
    if (sequence.q_len <= 0) return;
    Lengths lengths = {sequence.WidestWindow(), sequence.Window(sequence.q_len / 2).size(),
                       sequence.q_len};
    queries = std::max(queries, sequence.q_len);
    keys = std::max(keys, lengths.keys);
    plain = plain && sequence.IsPlain();
    ++sequences;
    total_queries += sequence.q_len;
    total_keys += lengths.middle_keys;
    total_scores += 1.0 * lengths.middle_keys * sequence.q_len;
    if (lengths <= longest.back()) return;
    for (Lengths& place : longest) {
      if (place < lengths) std::swap(place, lengths);
    }
  }

  std::span<const Lengths> listed() const {
    return std::span(longest).first(static_cast<size_t>(std::min<double>(sequences, kMaxListed)));
  }

  // For each head. It is exact if the sequences have as many queries as each other.
  double QueryTiles(int32_t tile_queries) const {
    if (total_queries == sequences * queries)
      return sequences * std::ceil(1.0 * queries / tile_queries);
    return std::max(sequences, total_queries / tile_queries + sequences / 2);
  }
};

// One request. q and out have the same dtype, and k and v each their own.
struct AttentionProblem {
  InputView q;
  // They also give the format of pages, so they need their heads and sizes even with no rows.
  // With DType::kCodes they have none.
  InputView k;
  InputView v;
  // Whether each value is the first v.size elements of its key. v.data is then unused.
  bool values_alias_keys = false;
  OutputView out;
  // [q.rows, q.heads], or null.
  float* lse = nullptr;
  // Where the sequences' pages are, aligned to kPoolUnit. pages.h has their layout.
  std::span<const std::byte> pool;
  Sequences<AttentionSequence> sequences;
  // Optional: a copy on the host of those sequences' page tables, end to end. Where sequences whose
  // rows of q follow one another start with the same pages, those are then read once for all.
  // A small launch on a GPU also starts to read its keys sooner.
  std::span<const int32_t> pages_on_host;
  // By default, that of `sequences`. If they are part of a request, that of the whole one gives
  // them the bits that they would have in it.
  std::optional<AttentionExtent> extent;

  // The tensors as kernels and the reference read them.
  AttentionBatch ToBatch() const {
    const AttentionShape shape = {q.dtype, q.heads, k.heads,
                                  k.size,  v.size,  {k.dtype, v.dtype, values_alias_keys}};
    return {.shape = shape,
            .q = q.data,
            .kv = shape.page().Views(k.data, v.data, pool.data()),
            .out = out.data,
            .lse = lse,
            .q_rows = static_cast<int32_t>(q.rows),
            .kv_rows = static_cast<int32_t>(k.rows),
            .pool_bytes = std::ssize(pool)};
  }
};

// One request. All four tensors have the same dtype and rows.
struct GatedDeltaProblem {
  InputView q;
  InputView k;
  InputView v;
  OutputView out;
  // Whether g has a value for each row of the state, and not one for all of it.
  bool gate_per_channel = false;
  Sequences<GatedDeltaSequence> sequences;
  // These choose the kernel and how sequences are cut. By default, those of `sequences`; if they
  // are part of a request, those of the whole one.
  std::vector<int32_t> lengths;

  // The tensors as kernels and the reference read them.
  GatedDeltaBatch ToBatch() const {
    return {.shape = {q.dtype, q.heads, k.heads, v.heads, k.size, v.size, gate_per_channel},
            .q = q.data,
            .k = k.data,
            .v = v.data,
            .out = out.data,
            .rows = static_cast<int32_t>(q.rows)};
  }
};

// Moves tokens and states into, out of and within a pool, in one launch. The moves run in any
// order, so none may write what another reads or writes.
struct StoreProblem {
  struct Tokens {
    PageLayout layout;
    KeyRange positions;
    // Those that hold the positions. Planning::kCostOnly needs none.
    std::vector<int32_t> pages;
    // The other side is k and v as TensorViews of `dtype`, without v if values alias keys.
    DType dtype = DType::kFloat32;
    void* k = nullptr;
    void* v = nullptr;
    // Or, for coded pages, k or v as it is stored: heads of CodedHeadBytes, padded to 8 bytes.
    std::array<bool, 2> as_codes{};
  };
  struct Append {
    Tokens tokens;
    // For copy-on-write, a page whose slots before the first position go to the first page too.
    int32_t copy_from = kNoPage;
  };
  // Consecutive tokens from one page to another, with the same bits.
  struct Move {
    PageLayout layout;
    KeyPlace from;
    KeyPlace to;
    int32_t rows = 0;
  };
  // Both sides are aligned and padded to kRowAlignment.
  struct StateCopy {
    std::byte* from = nullptr;
    std::byte* to = nullptr;
    int64_t floats = 0;
  };

  std::span<std::byte> pool;
  // These convert to the pages' format, and back from it.
  std::vector<Append> appends;
  std::vector<Tokens> reads;
  std::vector<StateCopy> state_copies;
  std::vector<Move> moves;
};

// What planning refuses: a negative extent, too many or too long lines, sinks across heads.
absl::Status CheckSoftmax(const SoftmaxProblem& problem);

}  // namespace attnd

#endif  // ATTND_KERNELS_PROBLEM_H_
