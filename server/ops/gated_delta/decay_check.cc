#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>
#include <vector>

#include "server/base/errors.h"
#include "server/ops/gated_delta/request.h"

namespace attnd::ops {
namespace {

// Reads g in blocks, as integers of its own width, so that the usual case of no fault is a loop
// that the compiler vectorises.
template <typename Bits>
class DecayChecker {
 public:
  DecayChecker(const ValidGatedDelta& problem, const absl::Cord& payload)
      : problem_(&problem),
        g_(*problem.g),
        payload_(payload),
        mask_bits_(problem.ReadTokenMask(payload_)) {
    StoreFloat(g_.dtype, &minus_infinity_, 0, -std::numeric_limits<float>::infinity());
  }

  absl::Status Check() {
    // A sequence's gates are one run in the payload, or in bhld one for each head.
    const int32_t runs = g_.layout == Layout::kBhld ? g_.heads : 1;
    absl::Status status;
    problem_->ForEachSequence([&](int32_t sequence, const TokenRange& tokens) {
      for (int32_t run = 0; run < runs && tokens.count > 0 && status.ok(); ++run) {
        status = CheckRun(sequence, tokens, run, g_.heads / runs);
      }
    });
    return status;
  }

 private:
  static constexpr int64_t kBlock = 4096;
  static constexpr int64_t kLanes = 16 / sizeof(Bits);
  static constexpr Bits kSign = Bits{1} << (std::numeric_limits<Bits>::digits - 1);

  // All but 0, and the run of bit patterns from -0 to -inf.
  bool IsRefused(Bits bits) const {
    return (bits != 0) &
           (static_cast<Bits>(bits - kSign) > static_cast<Bits>(minus_infinity_ - kSign));
  }

  bool BlockHasRefused() const {
    std::array<Bits, kLanes> any{};
    for (size_t first = 0; first < block_.size(); first += kLanes) {
      for (size_t i = 0; i < kLanes; ++i) any[i] |= static_cast<Bits>(IsRefused(block_[first + i]));
    }
    return any != std::array<Bits, kLanes>{};
  }

  absl::Status CheckRun(int32_t index, const TokenRange& tokens, int32_t first_head,
                        int32_t heads) {
    const GatedDeltaSequence sequence = problem_->ForKernel(tokens, mask_bits_.data());
    const int64_t start = g_.Offset(tokens.batch, tokens.first, first_head);
    const int64_t per_token = int64_t{heads} * g_.size;
    const int64_t count = per_token * tokens.count;
    for (int64_t first = 0; first < count; first += kBlock) {
      const int64_t size = std::min(kBlock, count - first);
      block_.assign(RoundUp(size, kLanes), 0);
      payload_.Read(start + ByteCount(g_.dtype, first),
                    std::as_writable_bytes(std::span(block_).first(size)));
      if (!BlockHasRefused()) continue;
      for (int64_t i = 0; i < size; ++i) {
        const int64_t element = first + i;
        const auto token = static_cast<int32_t>(element / per_token);
        if (!IsRefused(block_[i]) || !sequence.IsLive(token)) continue;
        return Invalid("g is ", LoadFloat(g_.dtype, block_.data(), i), " at sequence ", index,
                       ", token ", token, ", head ", first_head + element % per_token / g_.size,
                       g_.size > 1 ? absl::StrCat(", channel ", element % g_.size) : "",
                       ", but must be at most 0: g is the logarithm of the decay, not the decay");
      }
    }
    return absl::OkStatus();
  }

  const ValidGatedDelta* problem_;
  TokenTensor g_;
  ByteSource payload_;
  std::vector<std::byte> mask_bits_;
  Bits minus_infinity_ = 0;
  std::vector<Bits> block_;
};

}  // namespace

absl::Status CheckDecay(const ValidGatedDelta& problem, const absl::Cord& payload) {
  if (!problem.g) return absl::OkStatus();
  if (problem.g->dtype == DType::kFloat32) return DecayChecker<uint32_t>(problem, payload).Check();
  return DecayChecker<uint16_t>(problem, payload).Check();
}

}  // namespace attnd::ops
