#ifndef ATTND_KERNELS_CPU_KEY_SET_H_
#define ATTND_KERNELS_CPU_KEY_SET_H_

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>

#include "kernels/attention.h"

namespace attnd::cpu {

// The keys that a tile handles in one step. A bool mask holds them in one aligned 16-byte piece,
// which may be read whole even where its row ends early.
inline constexpr int32_t kStepKeys = 128;
static_assert(kStepKeys == 8 * kRowAlignment);

// Some of the keys of one step, counted from its first.
class KeySet {
 public:
  KeySet() = default;

  // The part of [begin, end) that lies in the step.
  static KeySet Between(int32_t begin, int32_t end) { return KeySet(Below(end) & ~Below(begin)); }

  static KeySet FromBoolMask(const uint8_t* bytes) {
    static_assert(std::endian::native == std::endian::little);
    KeySet set;
    std::memcpy(&set.bits_, bytes, sizeof(Bits));
    return set;
  }

  bool empty() const { return bits_ == 0; }
  bool Contains(int32_t key) const { return (BitsFrom(key) & 1) != 0; }
  // Bit i stands for key `first` + i.
  uint64_t BitsFrom(int32_t first) const { return static_cast<uint64_t>(bits_ >> first); }
  void AddBitsFrom(int32_t first, uint64_t bits) { bits_ |= Bits{bits} << first; }

  // The smallest range that holds the set.
  KeyRange Span() const {
    if (empty()) return {};
    const uint64_t low = BitsFrom(0);
    const uint64_t high = BitsFrom(64);
    return {.begin = low != 0 ? std::countr_zero(low) : 64 + std::countr_zero(high),
            .end = high != 0 ? 128 - std::countl_zero(high) : 64 - std::countl_zero(low)};
  }

  bool operator==(const KeySet&) const = default;
  KeySet operator&(KeySet other) const { return KeySet(bits_ & other.bits_); }
  KeySet operator|(KeySet other) const { return KeySet(bits_ | other.bits_); }

 private:
  using Bits = __uint128_t;

  explicit KeySet(Bits bits) : bits_(bits) {}

  static Bits Below(int32_t end) {
    return end >= kStepKeys ? ~Bits{0} : (Bits{1} << std::max(end, 0)) - 1;
  }

  Bits bits_ = 0;
};

}  // namespace attnd::cpu

#endif  // ATTND_KERNELS_CPU_KEY_SET_H_
