#ifndef ATTND_TESTS_KERNELS_DICE_H_
#define ATTND_TESTS_KERNELS_DICE_H_

#include <array>
#include <cstdint>
#include <initializer_list>
#include <random>

#include "kernels/dtype.h"

namespace attnd::testing {

inline constexpr std::array kFloatDTypes = {DType::kFloat32, DType::kFloat16, DType::kBFloat16};

// Seeded draws.
class Dice {
 public:
  explicit Dice(uint32_t seed) : random_(seed) {}

  uint32_t Seed() { return random_(); }
  int Between(int least, int most) { return least + static_cast<int>(Seed() % (most - least + 1)); }
  bool OneIn(int odds) { return Between(1, odds) == 1; }
  // From 0 to 1.
  float Uniform() { return static_cast<float>(Seed() >> 8) / (1 << 24); }
  float Normal() { return normal_(random_); }
  DType FloatDType() { return kFloatDTypes[Between(0, 2)]; }

  template <typename T>
  T OneOf(std::initializer_list<T> choices) {
    return choices.begin()[Seed() % choices.size()];
  }

 private:
  std::mt19937 random_;
  std::normal_distribution<float> normal_;
};

}  // namespace attnd::testing

#endif  // ATTND_TESTS_KERNELS_DICE_H_
