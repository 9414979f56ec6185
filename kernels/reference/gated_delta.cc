#include "kernels/reference/gated_delta.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "kernels/reference/kernels.h"

namespace attnd::reference {
namespace {

void LoadDoubles(DType dtype, const void* data, int64_t start, std::span<double> to) {
  for (double& value : to) value = LoadFloat(dtype, data, start++);
}

void Normalise(std::span<double> x) {
  constexpr double kEpsilon = 1e-6;
  static_assert(static_cast<float>(kEpsilon) == kL2NormEpsilon);
  const double norm = std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 0.0) + kEpsilon);
  for (double& value : x) value /= norm;
}

double GateValue(const Gate& gate, int64_t index, double absent) {
  return gate.data != nullptr ? LoadFloat(gate.dtype, gate.data, index) : absent;
}

// result += factor * S^T x
void AddProduct(double factor, std::span<const double> state, std::span<const double> x,
                std::span<double> result) {
  for (size_t d = 0; d < x.size(); ++d) {
    for (size_t c = 0; c < result.size(); ++c) {
      result[c] += factor * x[d] * state[d * result.size() + c];
    }
  }
}

}  // namespace

void GatedDeltaHead(const GatedDeltaBatch& batch, const GatedDeltaSequence& sequence, int32_t head,
                    Columns columns, std::span<double> out, std::span<double> state) {
  const GatedDeltaShape& shape = batch.shape;
  const int32_t state_head = shape.HeadOf(head, shape.state_heads());
  const int64_t width = columns.count;
  std::ranges::fill(out, 0);
  std::ranges::fill(state, 0);
  for (int64_t d = 0; sequence.initial_state != nullptr && d < shape.key_size; ++d) {
    LoadDoubles(DType::kFloat32, sequence.initial_state,
                state_head * shape.state_size() + d * shape.value_size + columns.first,
                state.subspan(d * width, width));
  }

  std::vector<double> q(shape.key_size);
  std::vector<double> k(shape.key_size);
  std::vector<double> u(width);
  for (int32_t token = 0; token < sequence.length; ++token) {
    if (!sequence.IsLive(token)) continue;
    const auto head_in = [&](int32_t heads) {
      return (int64_t{sequence.row} + token) * heads + shape.HeadOf(head, heads);
    };
    LoadDoubles(shape.dtype, batch.q, head_in(shape.q_heads) * shape.key_pitch(), q);
    LoadDoubles(shape.dtype, batch.k, head_in(shape.k_heads) * shape.key_pitch(), k);
    if (sequence.l2norm) {
      Normalise(q);
      Normalise(k);
    }

    double decay = 1;
    for (int64_t d = 0; d < shape.key_size; ++d) {
      if (d == 0 || shape.gate_per_channel) {
        decay = std::exp(GateValue(sequence.g, sequence.g.Index(token, state_head) + d, 0));
      }
      for (double& value : state.subspan(d * width, width)) value *= decay;
    }

    LoadDoubles(shape.dtype, batch.v, head_in(shape.v_heads) * shape.value_pitch() + columns.first,
                u);
    if (sequence.delta) AddProduct(-1, state, k, u);
    const double beta = GateValue(sequence.beta, sequence.beta.Index(token, state_head), 1);
    for (double& value : u) value *= beta;

    for (int64_t d = 0; d < shape.key_size; ++d) {
      for (int64_t c = 0; c < width; ++c) state[d * width + c] += k[d] * u[c];
    }
    AddProduct(sequence.scale, state, q, out.subspan(token * width, width));
  }
}

GatedDeltaTraits GatedDelta::Traits(const GatedDeltaShape& shape,
                                    std::span<const int32_t> /*lengths*/) const {
  constexpr double kSecondsPerStateElement = 6e-9;
  constexpr double kSecondsPerElement = 20e-9;
  const double seconds = 1e-7 + kSecondsPerStateElement * static_cast<double>(shape.state_size()) +
                         kSecondsPerElement * 2 * (shape.key_size + shape.value_size);
  return {.path = "reference", .seconds_per_tile = seconds, .seconds_per_token = seconds};
}

absl::Status GatedDelta::Run(const GatedDeltaBatch& batch, StreamHandle /*stream*/) const {
  const GatedDeltaShape& shape = batch.shape;
  std::vector<double> state(shape.state_size());
  for (const GatedDeltaTile& tile : std::span(batch.tiles, batch.tile_count)) {
    const GatedDeltaSequence& sequence = batch.sequences[tile.sequence];
    std::vector<double> out(int64_t{sequence.length} * shape.value_size);
    GatedDeltaHead(batch, sequence, tile.head, {.count = shape.value_size}, out, state);
    for (int64_t token = 0; token < sequence.length; ++token) {
      const int64_t head = (sequence.row + token) * shape.out_heads() + tile.head;
      for (int32_t c = 0; c < shape.value_size; ++c) {
        StoreFloat(shape.dtype, batch.out, head * shape.value_pitch() + c,
                   static_cast<float>(out[token * shape.value_size + c]));
      }
    }
    if (!shape.OwnsState(tile.head)) continue;
    std::ranges::transform(
        state,
        sequence.final_state + shape.HeadOf(tile.head, shape.state_heads()) * shape.state_size(),
        [](double value) { return static_cast<float>(value); });
  }
  return absl::OkStatus();
}

}  // namespace attnd::reference
