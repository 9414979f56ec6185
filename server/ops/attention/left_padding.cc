#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "server/device/byte_source.h"
#include "server/ops/attention/request.h"

namespace attnd::ops {
namespace {

// Only steps share keys. With more queries, leaving keys out could also turn splitting on, whose
// memory the request's cost does not cover.
constexpr int32_t kMaxStepQueries = 64;

// The first of `keys` bits that is set, if all that follow it are too.
std::optional<int32_t> StartOfLastOnes(std::string_view bits, int32_t keys) {
  const auto next = [&](int64_t key, bool wanted) {
    while (key < keys && ((static_cast<uint8_t>(bits[key / 8]) >> key % 8 & 1) != 0) != wanted) {
      if (++key % 8 != 0) continue;
      const size_t byte = bits.find_first_not_of(wanted ? '\x00' : '\xff', key / 8);
      key = 8 * static_cast<int64_t>(std::min(byte, bits.size()));
    }
    return key;
  };
  const int64_t first = next(0, true);
  if (first >= keys || next(first, false) < keys) return std::nullopt;
  return static_cast<int32_t>(first);
}

}  // namespace

void FindLeftPadding(ValidAttention& problem, const absl::Cord& payload) {
  if (problem.caches == nullptr || problem.masks.empty()) return;
  ByteSource source(payload);
  std::string bits;
  problem.left_padding.resize(problem.sequence_count);
  problem.ForEachSequence([&](const RequestSequence& request) {
    if (request.mask == kNoMask || request.queries.count > kMaxStepQueries) return;
    const MaskTensor& mask = problem.masks[request.mask];
    const int32_t keys = request.context().end;
    if (mask.dtype != DType::kBool || mask.heads != 1 || mask.rows != 1 || mask.columns < keys ||
        mask.bytes() == 0) {
      return;
    }
    bits.resize(ByteCount(DType::kBool, keys));
    source.Read(mask.start + request.queries.batch % mask.batches * mask.row_bytes(),
                std::as_writable_bytes(std::span(bits)));
    problem.left_padding[request.index] = StartOfLastOnes(bits, keys);
  });
}

}  // namespace attnd::ops
