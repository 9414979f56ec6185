// Random sequences for the gated delta rule, in a form that is easy to cut and change.
#ifndef ATTND_TESTS_KERNELS_DELTA_SEQUENCE_H_
#define ATTND_TESTS_KERNELS_DELTA_SEQUENCE_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "kernels/gated_delta.h"
#include "tests/support/dice.h"

namespace attnd::testing {

struct GateSpec {
  std::function<float(Dice&)> draw;
  DType dtype = DType::kFloat32;
  bool shared_by_heads = false;
};

// A g with which the state remembers some tens of tokens.
inline float SlowDecay(Dice& dice) { return -dice.Uniform() / 10; }
inline float AnyBeta(Dice& dice) { return dice.Uniform(); }

struct DeltaSpec {
  int32_t length = 0;
  // Of a size that keeps the outputs far from float16's denormals.
  float scale = 0.5;
  // Without it, k has unit length.
  bool l2norm = false;
  bool delta = true;
  std::optional<GateSpec> g = GateSpec{SlowDecay};
  std::optional<GateSpec> beta = GateSpec{AnyBeta};
  bool initial_state = false;
  // Which tokens the token mask hides. Null for no mask.
  std::function<bool(int32_t)> hides;
};

struct DeltaSequence {
  using Bytes = std::vector<std::byte>;

  // One row of each tensor. All of a hidden token's are NaN.
  struct Token {
    Bytes q;
    Bytes k;
    Bytes v;
    Bytes g;
    Bytes beta;
    bool live = true;
  };

  DeltaSequence() = default;
  DeltaSequence(const GatedDeltaShape& shape, const DeltaSpec& spec, uint32_t seed);

  std::string Describe(const GatedDeltaShape& shape) const;

  // With no pointers, row or length.
  GatedDeltaSequence options;
  bool masked = false;
  std::vector<Token> tokens;
  // What a row past the end holds, which is NaN.
  Token padding;
  std::vector<float> initial_state;
};

// Any options, and a length of up to `longest` that is often beside a chunk's or segment's end.
DeltaSpec DrawDeltaSpec(Dice& dice, int32_t longest);

}  // namespace attnd::testing

#endif  // ATTND_TESTS_KERNELS_DELTA_SEQUENCE_H_
