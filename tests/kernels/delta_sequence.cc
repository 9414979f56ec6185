#include "tests/kernels/delta_sequence.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "tests/kernels/memory.h"

namespace attnd::testing {
namespace {

using Bytes = DeltaSequence::Bytes;

// Each head is normal, times a factor that `factor` finds from its length.
Bytes DrawHeads(Dice& dice, DType dtype, int32_t heads, int32_t size,
                const std::function<float(float)>& factor) {
  const int64_t pitch = HeadPitch(dtype, size);
  Bytes row(ByteCount(dtype, heads * pitch));
  std::vector<float> values(size);
  for (int32_t head = 0; head < heads; ++head) {
    for (float& value : values) value = dice.Normal();
    const float times =
        factor(std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 0.0F)));
    for (int32_t d = 0; d < size; ++d) {
      StoreFloat(dtype, row.data(), head * pitch + d, times * values[d]);
    }
  }
  return row;
}

Gate LayOut(const std::optional<GateSpec>& spec, int32_t heads, int32_t channels) {
  if (!spec) return {};
  return {.dtype = spec->dtype,
          .token_stride = spec->shared_by_heads ? channels : heads * channels,
          .head_stride = spec->shared_by_heads ? 0 : channels};
}

Bytes DrawGates(Dice& dice, const std::optional<GateSpec>& spec, const Gate& gate) {
  Bytes row(ByteCount(gate.dtype, gate.token_stride));
  for (int32_t i = 0; i < gate.token_stride; ++i) {
    StoreFloat(gate.dtype, row.data(), i, spec->draw(dice));
  }
  return row;
}

std::string GateText(const Gate& gate) {
  if (gate.token_stride == 0) return "none";
  return absl::StrCat(DTypeName(gate.dtype), gate.head_stride == 0 ? " shared" : "");
}

}  // namespace

DeltaSequence::DeltaSequence(const GatedDeltaShape& shape, const DeltaSpec& spec, uint32_t seed)
    : options{.scale = spec.scale,
              .l2norm = spec.l2norm,
              .delta = spec.delta,
              .g = LayOut(spec.g, shape.state_heads(), shape.gate_per_channel ? shape.key_size : 1),
              .beta = LayOut(spec.beta, shape.state_heads(), 1)},
      masked(spec.hides != nullptr) {
  Dice dice(seed);
  const auto as_drawn = [](float) { return 1.0F; };
  const auto key_factor = [&](float length) {
    return spec.l2norm ? dice.OneOf({0.05F, 1.0F, 3.0F}) : 1 / length;
  };
  const auto draw = [&] {
    return Token{.q = DrawHeads(dice, shape.dtype, shape.q_heads, shape.key_size, as_drawn),
                 .k = DrawHeads(dice, shape.dtype, shape.k_heads, shape.key_size, key_factor),
                 .v = DrawHeads(dice, shape.dtype, shape.v_heads, shape.value_size, as_drawn),
                 .g = DrawGates(dice, spec.g, options.g),
                 .beta = DrawGates(dice, spec.beta, options.beta)};
  };
  padding = draw();
  padding.live = false;
  for (Bytes* row : {&padding.q, &padding.k, &padding.v, &padding.g, &padding.beta}) {
    std::ranges::fill(*row, kPoison);
  }
  for (int32_t token = 0; token < spec.length; ++token) {
    tokens.push_back(masked && spec.hides(token) ? padding : draw());
  }
  if (spec.initial_state) initial_state.resize(shape.state_heads() * shape.state_size());
  for (float& value : initial_state) value = dice.Normal() / 4;
}

std::string DeltaSequence::Describe(const GatedDeltaShape& shape) const {
  return absl::StrCat(DTypeName(shape.dtype), " heads ", shape.q_heads, "/", shape.k_heads, "/",
                      shape.v_heads, " sizes ", shape.key_size, "/", shape.value_size, " length ",
                      tokens.size(), " live ", std::ranges::count(tokens, true, &Token::live),
                      ", g ", GateText(options.g), shape.gate_per_channel ? " per channel" : "",
                      ", beta ", GateText(options.beta), options.l2norm ? ", l2norm" : "",
                      options.delta ? "" : ", no delta", masked ? ", token mask" : "",
                      initial_state.empty() ? "" : ", initial state");
}

DeltaSpec DrawDeltaSpec(Dice& dice, int32_t longest) {
  constexpr int32_t kChunk = 64;
  const int32_t any = dice.Between(0, longest);
  const int32_t edge = std::max(0, any / kChunk * kChunk + dice.Between(-1, 1));
  const auto gate = [&](float (*draw)(Dice&)) -> std::optional<GateSpec> {
    if (dice.OneIn(6)) return std::nullopt;
    return GateSpec{.draw = draw, .dtype = dice.FloatDType(), .shared_by_heads = dice.OneIn(4)};
  };
  // From states that outlast several segments to those that hardly outlast a token.
  const auto decay =
      dice.OneOf<float (*)(Dice&)>({[](Dice& d) { return -d.Uniform() / 200; }, SlowDecay,
                                    SlowDecay, [](Dice& d) { return -3 * d.Uniform(); }});
  DeltaSpec spec = {.length = dice.OneOf({any, any, edge, edge, edge, dice.Between(0, 4)}),
                    .scale = dice.OneOf({1.0F, 0.3F, -0.5F}),
                    .l2norm = dice.OneIn(2),
                    .delta = !dice.OneIn(4),
                    .g = gate(decay),
                    .beta = gate(AnyBeta),
                    .initial_state = dice.OneIn(2)};
  if (dice.OneIn(3)) {
    const int32_t first = dice.Between(0, spec.length);
    const int32_t end = first + dice.Between(0, 3 * kChunk);
    const int32_t period = dice.Between(2, 40);
    spec.hides = [=](int32_t token) {
      return token % period == 1 || (first <= token && token < end);
    };
  }
  return spec;
}

}  // namespace attnd::testing
