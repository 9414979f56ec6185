#include <algorithm>
#include <cstring>
#include <utility>

#include "absl/status/status_macros.h"
#include "kernels/planner.h"

namespace attnd {
namespace {

// About a page's work.
constexpr int64_t kStateTileFloats = 16 << 10;

// Counts a problem's tiles, and for a full plan lists them.
struct StorePlanner {
  std::span<std::byte> pool;
  bool full;
  int64_t count = 0;
  int64_t bytes = 0;
  std::vector<StoreTile> tiles;

  absl::Status Add(const StoreProblem::Tokens& tokens, bool appends, int32_t copy_from) {
    ABSL_RETURN_IF_ERROR(Check(tokens, copy_from));
    const auto& [layout, positions, pages, dtype, k, v] = tokens;
    const int32_t copied =
        copy_from == kNoPage || positions.size() == 0 ? 0 : positions.begin % kPageTokens;
    const KvViews views = layout.Views(nullptr, nullptr, full ? pool.data() : nullptr);
    bytes += layout.bytes() / kPageTokens * (copied + positions.size());
    for (const auto& [view, data] : {std::pair(views.keys, k), {views.values, v}}) {
      count += positions.pages() + (copied > 0 ? 1 : 0);
      if (full && copied > 0) {
        tiles.push_back({InPage(view, {copy_from, 0}), InPage(view, {pages[0], 0}), copied,
                         view.heads, view.size, view.dtype, view.dtype});
      }
      const int32_t head_bytes = HeadBytes(dtype, view.size);
      StoreTile::Side rows = {static_cast<std::byte*>(data), head_bytes, head_bytes * view.heads};
      for (int32_t at = positions.begin, index = 0; full && at < positions.end; ++index) {
        const int32_t taken = std::min(kPageTokens - at % kPageTokens, positions.end - at);
        const StoreTile::Side slots = InPage(view, {pages[index], at % kPageTokens});
        tiles.push_back(
            appends ? StoreTile{rows, slots, taken, view.heads, view.size, dtype, view.dtype}
                    : StoreTile{slots, rows, taken, view.heads, view.size, view.dtype, dtype});
        rows.data = rows.Head(taken, 0);
        at += taken;
      }
      if (layout.format.values_alias_keys) break;
    }
    return absl::OkStatus();
  }

  absl::Status Add(const StoreProblem::StateCopy& copy) {
    if (copy.floats < 0 || !IsRowAligned(copy.from) || !IsRowAligned(copy.to)) {
      return Refuse("a state has ", copy.floats, " floats, or is not aligned to ", kRowAlignment);
    }
    count += CeilDiv(copy.floats, kStateTileFloats);
    bytes += ByteCount(DType::kFloat32, copy.floats);
    for (int64_t at = 0; full && at < copy.floats; at += kStateTileFloats) {
      const int64_t start = ByteCount(DType::kFloat32, at);
      tiles.push_back({.from = {copy.from + start},
                       .to = {copy.to + start},
                       .size = static_cast<int32_t>(std::min(kStateTileFloats, copy.floats - at))});
    }
    return absl::OkStatus();
  }

  absl::Status Check(const StoreProblem::Tokens& tokens, int32_t copy_from) const {
    const auto [begin, end] = tokens.positions;
    ABSL_RETURN_IF_ERROR(CheckLayout(tokens.layout));
    if (begin < 0 || end < begin) return Refuse("[", begin, ", ", end, ") is no range of keys");
    if (tokens.dtype == DType::kBool || !IsRowAligned(tokens.k) || !IsRowAligned(tokens.v)) {
      return Refuse("the rows of k and v must be floats, aligned to ", kRowAlignment);
    }
    const int64_t room = std::ssize(pool) - tokens.layout.bytes();
    const auto in_pool = [room](int32_t page) { return page >= 0 && page * kPoolUnit <= room; };
    const int32_t needed = tokens.positions.pages();
    const bool fit = std::ssize(tokens.pages) == needed &&
                     std::ranges::all_of(tokens.pages, in_pool) &&
                     (copy_from == kNoPage || in_pool(copy_from));
    if (fit || !full) return absl::OkStatus();
    return Refuse("some tokens need ", needed, " pages within the pool's ", pool.size(), " bytes");
  }

  StoreTile::Side InPage(const KvView& view, KeyPlace place) const {
    const int64_t start = HeadRows{view.pages, view.head_bytes}.From(place).first - pool.data();
    return {&pool[start], kPageTokens * view.head_bytes, view.head_bytes};
  }
};

}  // namespace

absl::StatusOr<KernelPlan> Kernels::Plan(const StoreProblem& problem, Planning planning) const {
  StorePlanner planner = {problem.pool, planning == Planning::kFull};
  for (const auto& [tokens, copy_from] : problem.appends) {
    ABSL_RETURN_IF_ERROR(planner.Add(tokens, true, copy_from));
  }
  for (const auto& read : problem.reads) ABSL_RETURN_IF_ERROR(planner.Add(read, false, kNoPage));
  for (const auto& copy : problem.state_copies) ABSL_RETURN_IF_ERROR(planner.Add(copy));

  const auto tables = std::as_bytes(std::span(planner.tiles));
  KernelPlan plan = {.kernels = {"copy"},
                     .workspace_bytes = planner.count * int64_t{sizeof(StoreTile)},
                     .seconds = static_cast<double>(planner.bytes) * StoreSecondsPerByte(),
                     .tables = {tables.begin(), tables.end()},
                     .owner = planner.full ? this : nullptr};
  const auto run = [this, count = planner.tiles.size()](std::byte* workspace, StreamHandle stream) {
    return RunStore({reinterpret_cast<const StoreTile*>(workspace), count}, stream);
  };
  if (!tables.empty()) plan.launches.push_back({run});
  return plan;
}

void StoreTile::RunOnHost() const {
  for (int32_t row = 0; row < rows; ++row) {
    for (int32_t head = 0; head < heads; ++head) {
      if (from_dtype == to_dtype) {
        std::memcpy(to.Head(row, head), from.Head(row, head), head_bytes());
        continue;
      }
      for (int32_t i = 0; i < HeadPitch(to_dtype, size); ++i) {
        StoreFloat(to_dtype, to.Head(row, head), i,
                   i < size ? LoadFloat(from_dtype, from.Head(row, head), i) : 0);
      }
    }
  }
}

}  // namespace attnd
