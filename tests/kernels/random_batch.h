#ifndef ATTND_TESTS_KERNELS_RANDOM_BATCH_H_
#define ATTND_TESTS_KERNELS_RANDOM_BATCH_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "kernels/attention.h"
#include "tests/kernels/backend.h"
#include "tests/support/dice.h"

namespace attnd::testing {

// A launch in host memory whose sequences all have different options. Every byte that must not
// matter is NaN: the rows between sequences, the ends of mask rows, and keys and values that are
// gone or that a padding mask hides.
class RandomBatch {
 public:
  struct Outputs {
    std::vector<std::byte> out;
    std::vector<float> lse;
  };

  struct Errors {
    // Relative, in the 2-norm; NaN if any output is.
    double out = 0;
    // The largest, relative to 1 + |lse|.
    double lse = 0;
  };

  // How a run lays the keys out.
  struct Storage {
    // Every sequence whose index is a multiple of this has shuffled pages. 0 for none. With codes,
    // all have.
    int paged_every = 0;
    // Stands in for the kernel's own, if it splits, so that short sequences have several splits.
    int32_t split_keys = 0;
    // Likewise for a kernel that needs codes decoded, so that it takes several rounds.
    int64_t max_expanded_bytes = 1 << 30;
  };

  // With kPlain, every sequence IsPlain.
  enum class Options : bool { kAll, kPlain };

  RandomBatch(const AttentionShape& shape, int sequences, AttentionExtent longest, uint32_t seed,
              Options options = Options::kAll);

  int size() const { return static_cast<int>(sequences_.size()); }
  std::string Describe(int index) const;

  // Runs sequences [first, first + count) only. What is not written stays NaN.
  Outputs Run(const AttentionBackend& backend, int first, int count, const Storage& storage) const;

  // Against the reference, on a sample of the sequence's rows. The others must be finite.
  Errors Check(const Outputs& outputs, int index) const;

  // The bytes of out and lse that belong to a sequence.
  std::vector<std::byte> BytesOf(const Outputs& outputs, int index) const;

  // Whether the rows that belong to no sequence are as they were.
  bool GapsAreUntouched(const Outputs& outputs) const;

 private:
  struct Sequence {
    // Its pointers are into the vectors below.
    AttentionSequence options;
    std::vector<std::byte> mask;
    std::vector<float> alibi_slopes;
    std::vector<float> sinks;
  };

  void DrawOptions(Sequence& sequence);
  static void MakePlain(Sequence& sequence);
  void DrawMask(Sequence& sequence);
  void AppendRow(std::vector<std::byte>& tensor, DType dtype, int heads, int size, bool poisoned);
  void AppendKeyRow(int half, DType dtype, int size, bool poisoned);
  void AppendTokens(const Sequence& sequence);
  // Returns a pool with the pages of every `step`th sequence, and points those at their tables.
  std::vector<std::byte> MoveToPages(std::span<AttentionSequence> sequences, int step,
                                     Memory& memory) const;

  AttentionShape shape_;
  Dice dice_;
  std::vector<Sequence> sequences_;
  std::vector<std::byte> q_;
  // What is coded is here decoded, in float32.
  std::vector<std::byte> k_;
  std::vector<std::byte> v_;
  // Likewise as rows, each of the planes of a page.
  std::array<std::vector<std::byte>, 4> planes_;
  int32_t q_rows_ = 0;
  int32_t kv_rows_ = 0;
};

}  // namespace attnd::testing

#endif  // ATTND_TESTS_KERNELS_RANDOM_BATCH_H_
