#include "server/ops/gated_delta/request.h"

#include <cmath>

namespace attnd::ops {

std::vector<int32_t> ValidGatedDelta::Lengths() const {
  return options.lens.empty() ? std::vector(sequence_count, q.tokens) : options.lens;
}

void ValidGatedDelta::ForEachSequence(
    absl::FunctionRef<void(int32_t, const TokenRange&)> visit) const {
  TokenRange tokens;
  for (int32_t index = 0; index < sequence_count; ++index) {
    if (options.layout == Layout::kPacked) {
      tokens.first += tokens.count;
    } else {
      tokens.batch = index;
    }
    tokens.count = options.lens.empty() ? q.tokens : options.lens[index];
    visit(index, tokens);
  }
}

void ValidGatedDelta::ForEachSequenceOn(
    const Device& device, absl::FunctionRef<void(int32_t, const TokenRange&)> visit) const {
  ForEachSequence([&](int32_t index, const TokenRange& tokens) {
    if (caches == nullptr || &caches->uses()[index].device() == &device) visit(index, tokens);
  });
}

GatedDeltaSequence ValidGatedDelta::ForKernel(const TokenRange& tokens,
                                              const std::byte* mask_bits) const {
  GatedDeltaSequence sequence{
      .length = tokens.count,
      .scale = options.scale.value_or(static_cast<float>(1 / std::sqrt(shape.key_size))),
      .l2norm = options.l2norm,
      .delta = options.delta};
  if (token_mask) {
    sequence.token_mask = reinterpret_cast<const uint8_t*>(mask_bits);
    sequence.first_mask_bit = tokens.batch * token_mask->row_bytes() * 8 + tokens.first;
  }
  return sequence;
}

std::vector<std::byte> ValidGatedDelta::ReadTokenMask(ByteSource& payload) const {
  if (!token_mask) return {};
  std::vector<std::byte> bits(token_mask->bytes());
  payload.Read(token_mask->start, bits);
  return bits;
}

}  // namespace attnd::ops
