#ifndef ATTND_TESTS_SUPPORT_DICE_H_
#define ATTND_TESTS_SUPPORT_DICE_H_

#include <array>
#include <cmath>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <random>
#include <utility>

#include "kernels/dtype.h"

namespace attnd::testing {

inline constexpr std::array kFloatDTypes = {DType::kFloat32, DType::kFloat16, DType::kBFloat16};

// Seeded draws. The standard distributions of floats take two logarithms in long double for each
// draw under Clang, which would be much of a sanitized run's time.
class Dice {
 public:
  explicit Dice(uint32_t seed) : random_(seed) {}

  uint32_t Seed() { return random_(); }
  int Between(int least, int most) { return least + static_cast<int>(Seed() % (most - least + 1)); }
  bool OneIn(int odds) { return Between(1, odds) == 1; }
  // From 0 to 1.
  float Uniform() { return static_cast<float>(Seed() >> 8) / (1 << 24); }
  DType FloatDType() { return kFloatDTypes[Between(0, 2)]; }

  // Marsaglia's polar method, which gives two at a time.
  float Normal() {
    if (spare_normal_) return *std::exchange(spare_normal_, std::nullopt);
    while (true) {
      const float x = 2 * Uniform() - 1;
      const float y = 2 * Uniform() - 1;
      const float square = x * x + y * y;
      if (square > 1 || square == 0) continue;
      const float factor = std::sqrt(-2 * std::log(square) / square);
      spare_normal_ = x * factor;
      return y * factor;
    }
  }

  template <typename T>
  T OneOf(std::initializer_list<T> choices) {
    return choices.begin()[Seed() % choices.size()];
  }

 private:
  std::mt19937 random_;
  std::optional<float> spare_normal_;
};

}  // namespace attnd::testing

#endif  // ATTND_TESTS_SUPPORT_DICE_H_
