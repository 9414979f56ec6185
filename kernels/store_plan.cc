#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "absl/status/status_macros.h"
#include "kernels/planner.h"

namespace attnd {
namespace {

// About a page's work.
constexpr int64_t kStateTileFloats = 16 << 10;
constexpr int32_t kCodingTileRows = kPageTokens / StoreTile::kCodingCost;

// Counts a problem's tiles, and for a full plan lists them.
struct StorePlanner {
  std::span<std::byte> pool;
  bool full;
  int64_t count = 0;
  int64_t bytes = 0;
  std::vector<StoreTile> tiles;

  absl::Status Add(const StoreProblem::Tokens& tokens, bool appends, int32_t copy_from) {
    ABSL_RETURN_IF_ERROR(Check(tokens));
    if (tokens.positions.size() == 0) return absl::OkStatus();
    if (const int32_t rows = tokens.positions.begin % kPageTokens;
        copy_from != kNoPage && rows > 0) {
      ABSL_RETURN_IF_ERROR(
          Add({tokens.layout, {copy_from, 0}, {full ? tokens.pages[0] : 0, 0}, rows}));
    }
    const KvViews views = tokens.layout.Views(nullptr, nullptr, full ? pool.data() : nullptr);
    AddRows(tokens, views.keys, tokens.layout.key_size, tokens.k, tokens.as_codes[0], appends);
    if (!tokens.layout.format.values_alias_keys) {
      AddRows(tokens, views.values, tokens.layout.value_size, tokens.v, tokens.as_codes[1],
              appends);
    }
    return absl::OkStatus();
  }

  // The keys, or the values.
  void AddRows(const StoreProblem::Tokens& tokens, const KvView& view, int32_t size, void* data,
               bool as_codes, bool appends) {
    const auto [begin, end] = tokens.positions;
    const bool converts_codes = view.coded() && !as_codes;
    const int32_t tile_rows = converts_codes && appends ? kCodingTileRows : kPageTokens;
    count += int64_t{(end - 1) / tile_rows - begin / tile_rows + 1} * (as_codes ? 2 : 1);
    bytes += int64_t{end - begin} * view.heads * view.head_bytes *
             (converts_codes ? StoreTile::kCodingCost : 1);
    const DType dtype = as_codes ? DType::kCodes : tokens.dtype;
    const int32_t head_bytes = HeadBytes(dtype, as_codes ? CodedHeadBytes(size) : size);
    StoreTile::Side rows = {static_cast<std::byte*>(data), head_bytes, head_bytes * view.heads};
    for (int32_t at = begin; full && at < end;) {
      const int32_t taken = std::min(tile_rows - at % tile_rows, end - at);
      const KeyPlace place = {tokens.pages[at / kPageTokens - begin / kPageTokens],
                              at % kPageTokens};
      const auto add = [&](StoreTile::Side sent, const KvView& plane, int32_t elements) {
        const StoreTile::Side slots = InPage(plane, place);
        tiles.push_back(
            appends ? StoreTile{sent, slots, taken, view.heads, elements, dtype, view.dtype}
                    : StoreTile{slots, sent, taken, view.heads, elements, view.dtype, dtype});
      };
      add(rows, view, as_codes ? view.head_bytes : size);
      if (converts_codes) tiles.back().scales = InPage(view.scales(), place);
      if (as_codes) {
        add({rows.data + view.head_bytes, rows.head_stride, rows.row_stride}, view.scales(),
            view.scales().head_bytes);
      }
      rows.data = rows.Head(taken, 0);
      at += taken;
    }
  }

  absl::Status Add(const StoreProblem::Move& move) {
    const auto& [layout, from, to, rows] = move;
    ABSL_RETURN_IF_ERROR(CheckLayout(layout));
    if (rows < 1 || std::min(from.row, to.row) < 0 ||
        std::max(from.row, to.row) > kPageTokens - rows ||
        (full && !(InPool(layout, from.page) && InPool(layout, to.page)))) {
      return Refuse("a move of ", rows, " tokens needs 2 pages within the pool's ", pool.size(),
                    " bytes that hold them");
    }
    bytes += layout.bytes() / kPageTokens * rows;
    KvView plane = {.pages = pool.data(), .heads = layout.heads};
    for (const int32_t head_bytes : layout.planes()) {
      if (head_bytes == 0) continue;
      ++count;
      if (!full) continue;
      plane.head_bytes = head_bytes;
      tiles.push_back({InPage(plane, from), InPage(plane, to), rows, layout.heads, head_bytes,
                       DType::kCodes, DType::kCodes});
      plane.pages += int64_t{layout.heads} * kPageTokens * head_bytes;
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

  absl::Status Check(const StoreProblem::Tokens& tokens) const {
    const auto [begin, end] = tokens.positions;
    const KvFormat& format = tokens.layout.format;
    ABSL_RETURN_IF_ERROR(CheckLayout(tokens.layout));
    if (begin < 0 || end < begin) return Refuse("[", begin, ", ", end, ") is no range of keys");
    if (!IsFloat(tokens.dtype) || !IsRowAligned(tokens.k) || !IsRowAligned(tokens.v)) {
      return Refuse("the rows of k and v must be floats, aligned to ", kRowAlignment);
    }
    if ((tokens.as_codes[0] && IsFloat(format.key_dtype)) ||
        (tokens.as_codes[1] && IsFloat(format.value_dtype))) {
      return Refuse("rows of codes need pages of codes");
    }
    const auto in_pool = [&](int32_t page) { return InPool(tokens.layout, page); };
    const int32_t needed = tokens.positions.pages();
    if (!full ||
        (std::ssize(tokens.pages) == needed && std::ranges::all_of(tokens.pages, in_pool))) {
      return absl::OkStatus();
    }
    return Refuse("some tokens need ", needed, " pages within the pool's ", pool.size(), " bytes");
  }

  bool InPool(const PageLayout& layout, int32_t page) const {
    return page >= 0 && page * kPoolUnit + layout.bytes() <= std::ssize(pool);
  }

  StoreTile::Side InPage(const KvView& view, KeyPlace place) const {
    const int64_t start = HeadRows{view.pages, view.head_bytes}.From(place).first - pool.data();
    return {&pool[start], kPageTokens * view.head_bytes, view.head_bytes};
  }
};

void Convert(DType from_dtype, const void* from, int32_t size, DType to_dtype, void* to) {
  for (int32_t i = 0; i < HeadPitch(to_dtype, size); ++i) {
    StoreFloat(to_dtype, to, i, i < size ? LoadFloat(from_dtype, from, i) : 0);
  }
}

}  // namespace

absl::StatusOr<KernelPlan> Kernels::Plan(const StoreProblem& problem, Planning planning) const {
  StorePlanner planner = {problem.pool, planning == Planning::kFull};
  for (const auto& [tokens, copy_from] : problem.appends) {
    ABSL_RETURN_IF_ERROR(planner.Add(tokens, true, copy_from));
  }
  for (const auto& read : problem.reads) ABSL_RETURN_IF_ERROR(planner.Add(read, false, kNoPage));
  for (const auto& copy : problem.state_copies) ABSL_RETURN_IF_ERROR(planner.Add(copy));
  for (const auto& move : problem.moves) ABSL_RETURN_IF_ERROR(planner.Add(move));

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
      const std::byte* source = from.Head(row, head);
      if (from_dtype == to_dtype) {
        std::memcpy(to.Head(row, head), source, head_bytes());
      } else if (to_dtype == DType::kCodes) {
        EncodeHead(from_dtype, source, size, to.Head(row, head), scales.Head(row, head));
      } else if (from_dtype == DType::kCodes) {
        std::array<float, kMaxHeadSize> floats{};
        DecodeHead(source, scales.Head(row, head),
                   std::span(floats).first(HeadPitch(from_dtype, size)));
        Convert(DType::kFloat32, floats.data(), size, to_dtype, to.Head(row, head));
      } else {
        Convert(from_dtype, source, size, to_dtype, to.Head(row, head));
      }
    }
  }
}

}  // namespace attnd
