#include "tests/fuzz/payload.h"

#include <cmath>
#include <random>
#include <string>

#include "kernels/dtype.h"

namespace attnd::fuzz {
namespace {

// Longer than a Cord would copy together, and odd.
constexpr size_t kPieceBytes = 1021;

std::string SmallNumbers(const PayloadPart& part, std::minstd_rand& random) {
  std::string bytes(part.bytes, 0);
  if (bytes.empty()) return bytes;
  if (!part.spec || !IsFloat(part.spec->dtype)) {
    // Such bytes spell numbers below 1 in every float dtype, and three bits in four may be set.
    for (char& byte : bytes) byte = static_cast<char>(random() & 0xbb);
    return bytes;
  }
  const float least = part.name == "beta" ? 0 : -1;
  const float most = part.name == "g" ? 0 : 1;
  // The delta rule diverges on keys longer than 1.
  const bool is_key = part.name == "k" && !part.spec->shape.empty();
  const float scale = is_key ? 1 / std::sqrt(static_cast<float>(part.spec->shape.back())) : 1;
  std::uniform_real_distribution number(least * scale, most * scale);
  for (int64_t i = 0; i < part.bytes * 8 / BitsPerElement(part.spec->dtype); ++i) {
    StoreFloat(part.spec->dtype, bytes.data(), i, number(random));
  }
  return bytes;
}

}  // namespace

absl::Cord PayloadFor(const engine::Operation& operation, std::string_view fill) {
  std::minstd_rand random;
  std::string bytes;
  for (const PayloadPart& part : operation.inputs) {
    if (fill.empty()) {
      bytes += SmallNumbers(part, random);
    } else {
      for (int64_t i = 0; i < part.bytes; ++i) bytes += fill[i % fill.size()];
    }
  }
  absl::Cord payload;
  for (size_t start = 0; start < bytes.size(); start += kPieceBytes) {
    // A block for each, so that the sanitizer sees a read past its end.
    auto* piece = new std::string(bytes, start, kPieceBytes);
    payload.Append(absl::MakeCordFromExternal(*piece, [piece] { delete piece; }));
  }
  return payload;
}

}  // namespace attnd::fuzz
