#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstring>
#include <map>
#include <span>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "server/device/byte_source.h"
#include "server/ops/attention/request.h"

namespace attnd::ops {
namespace {

// The first column that a row lets through, or INT32_MAX.
int32_t FirstVisible(const MaskTensor& mask, std::span<const std::byte> row) {
  int64_t column = 0;
  if (mask.dtype == DType::kBool) {
    const auto byte =
        std::ranges::find_if(row, [](std::byte bits) { return bits != std::byte{0}; });
    column = 8 * (byte - row.begin());
    if (byte != row.end()) column += std::countr_zero(std::to_integer<uint8_t>(*byte));
  } else {
    const size_t size = ByteCount(mask.dtype, 1);
    std::array<std::byte, sizeof(float)> hidden{};
    StoreFloat(mask.dtype, hidden.data(), 0, -INFINITY);
    while (column < mask.columns && std::memcmp(&row[column * size], hidden.data(), size) == 0)
      ++column;
  }
  return column < mask.columns ? static_cast<int32_t>(column) : INT32_MAX;
}

// For each batch entry and query, the least over the heads. One pass, however many sequences share
// the mask.
std::vector<int32_t> FirstVisibleOfRows(const MaskTensor& mask, ByteSource& payload) {
  std::vector<int32_t> firsts(int64_t{mask.batches} * mask.rows, INT32_MAX);
  std::vector<std::byte> row(mask.row_bytes());
  for (int64_t index = 0; index < mask.row_count(); ++index) {
    payload.Read(mask.start + index * mask.row_bytes(), row);
    int32_t& first = firsts[index / mask.rows / mask.heads * mask.rows + index % mask.rows];
    first = std::min(first, FirstVisible(mask, row));
  }
  return firsts;
}

}  // namespace

absl::Status CheckFreedKeysAreHidden(const ValidAttention& problem, const absl::Cord& payload) {
  const auto has_all = [](const store::CacheUse& use) { return use.keys().first_kept == 0; };
  if (!problem.caches || std::ranges::all_of(problem.caches->uses(), has_all))
    return absl::OkStatus();
  ByteSource source(payload);
  std::map<int32_t, std::vector<int32_t>> firsts_by_mask;
  const auto first_unmasked = [&](const RequestSequence& request, int32_t query) {
    if (request.mask == kNoMask) return 0;
    const MaskTensor& mask = problem.masks[request.mask];
    std::vector<int32_t>& firsts = firsts_by_mask[request.mask];
    if (firsts.empty()) firsts = FirstVisibleOfRows(mask, source);
    return firsts[request.queries.batch % mask.batches * mask.rows + query % mask.rows];
  };

  absl::Status status;
  problem.ForEachSequence([&](const RequestSequence& request) {
    AttentionSequence sequence = problem.ForKernel(request);
    const int32_t first_kept = std::exchange(sequence.first_kept, 0);
    for (int32_t query = 0; query < sequence.q_len && status.ok(); ++query) {
      const KeyRange window = sequence.Window(query);
      // Windows only move forward.
      if (window.begin >= first_kept) break;
      const int32_t key = std::max(window.begin, first_unmasked(request, query));
      if (key >= std::min(window.end, first_kept)) continue;
      status = absl::FailedPreconditionError(absl::StrCat(
          "query ", query, " of caches[", request.index, "] needs key ", key,
          ", but the keys before ", first_kept,
          " have been freed; hide them all with a window or a mask, or open the cache with a "
          "larger keep"));
    }
  });
  return status;
}

}  // namespace attnd::ops
