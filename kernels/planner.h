// What the operations' planners share.
#ifndef ATTND_KERNELS_PLANNER_H_
#define ATTND_KERNELS_PLANNER_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/kernels.h"

namespace attnd {

template <typename... Parts>
absl::Status Refuse(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

inline bool IsRowAligned(const void* data) {
  return reinterpret_cast<uintptr_t>(data) % kRowAlignment == 0;
}

// Refuses a view that is not [rows, heads, size] in `dtype`, or that no kernel takes.
template <typename Void>
absl::Status CheckView(std::string_view name, const TensorView<Void>& view, int64_t rows,
                       int32_t heads, int32_t size, DType dtype, int32_t max_size) {
  const auto refuse = [&](const auto&... need) {
    return Refuse(name, " is ", DTypeName(view.dtype), " [", view.rows, ", ", view.heads, ", ",
                  view.size, "], but must ", need...);
  };
  if (view != TensorView<Void>{view.data, rows, heads, size, dtype}) {
    return refuse("be ", DTypeName(dtype), " [", rows, ", ", heads, ", ", size, "]");
  }
  const bool readable = IsFloat(dtype) || (dtype == DType::kCodes && rows == 0);
  if (!readable || !std::in_range<int32_t>(rows) || rows < 0 || heads < 1 || size < 1 ||
      size > max_size) {
    return refuse("have floats, under 2^31 rows, a head, and a size of 1 to ", max_size);
  }
  return IsRowAligned(view.data) ? absl::OkStatus() : refuse("be aligned to ", kRowAlignment);
}

inline absl::Status CheckLayout(const PageLayout& layout) {
  const auto& [format, heads, key_size, value_size] = layout;
  const bool alias = format.values_alias_keys;
  if (format.key_dtype != DType::kBool && format.value_dtype != DType::kBool && heads > 0 &&
      std::min(key_size, value_size) > 0 && std::max(key_size, value_size) <= kMaxHeadSize &&
      (!alias || (format.value_dtype == format.key_dtype && value_size <= key_size))) {
    return absl::OkStatus();
  }
  return Refuse("no format has ", heads, " heads of ", DTypeName(format.key_dtype),
                " keys of size ", key_size, " and ", DTypeName(format.value_dtype),
                " values of size ", value_size, alias ? " that alias them" : "");
}

// Refuses a sequence whose rows are not all in a tensor.
inline absl::Status CheckRows(std::string_view name, int64_t first, int64_t count, int64_t rows) {
  if (first >= 0 && count >= 0 && first + count <= rows) return absl::OkStatus();
  return Refuse("a sequence has ", count, " rows from row ", first, " of ", name, ", which has ",
                rows);
}

// Lays out the workspace of a kernel that takes tiles from a list: the sequences, a counter that
// is 0, the tiles, and then scratch memory.
template <typename Sequence, typename Tile>
class TilePlanner {
 public:
  template <typename Batch>
  using Prepare = std::function<absl::Status(size_t, std::byte* workspace, Batch&, StreamHandle)>;

  explicit TilePlanner(Planning planning) : full_(planning == Planning::kFull) {}

  KernelPlan& plan() { return plan_; }

  void Add(const Sequence& sequence, int64_t tiles) {
    if (full_) sequences_.push_back(sequence);
    ++sequence_count_;
    tile_count_ += tiles;
  }

  // Leaves room for more.
  void AllowFor(int64_t sequences, int64_t tiles) {
    sequence_count_ += sequences;
    tile_count_ += tiles;
  }

  // For the last sequence, whose pointer is `member` bytes into it. `bytes` is a multiple of 16.
  // Returns the place pointed at, which is `shared` if an earlier sequence has returned that. Room
  // is left even so, as a cost is found before addresses can show what is shared.
  int64_t AddScratch(size_t member, int64_t bytes, std::optional<int64_t> shared = {}) {
    const int64_t place = shared.value_or(scratch_bytes_);
    if (full_ && bytes > 0) {
      const auto in_tables =
          static_cast<int64_t>((sequences_.size() - 1) * sizeof(Sequence) + member);
      plan_.pointers.push_back({in_tables, place});
    }
    scratch_bytes_ += bytes;
    return place;
  }

  // `make_schedule(sequences)` lists at most the tiles that were counted, and their launches. If
  // there is a `prepare`, each launch first calls it with its number, and it may change the batch.
  template <typename Kernel, typename Batch>
  absl::StatusOr<KernelPlan> Finish(
      const Kernels& owner, const Kernel& kernel, Batch batch, auto make_schedule,
      const std::type_identity_t<Prepare<Batch>>& prepare = nullptr) && {
    // Whole cache lines, for a workspace that starts on one.
    constexpr int64_t kScratchAlignment = 256;
    const int64_t counter_at = RoundUp(sequence_count_ * int64_t{sizeof(Sequence)}, kRowAlignment);
    const int64_t tiles_at = counter_at + kRowAlignment;
    const int64_t scratch_at =
        RoundUp(tiles_at + tile_count_ * int64_t{sizeof(Tile)}, kScratchAlignment);
    plan_.workspace_bytes = scratch_at + scratch_bytes_;
    if (!full_) return std::move(plan_);

    const auto schedule = make_schedule(std::span<const Sequence>(sequences_));
    if (std::ssize(schedule.tiles) > tile_count_) return absl::InternalError("miscounted tiles");
    plan_.owner = &owner;
    plan_.tables.resize(tiles_at + schedule.tiles.size() * sizeof(Tile));
    std::ranges::copy(std::as_bytes(std::span(sequences_)), plan_.tables.data());
    std::ranges::copy(std::as_bytes(std::span(schedule.tiles)), plan_.tables.data() + tiles_at);
    for (KernelPlan::Pointer& pointer : plan_.pointers) pointer.in_workspace += scratch_at;

    int64_t next_tile_at = tiles_at;
    for (const auto& [phase, tile_count] : schedule.launches) {
      const bool follows_cut = !plan_.launches.empty() && phase == batch.phase;
      batch.phase = phase;
      batch.tile_count = tile_count;
      const auto run = [=, &kernel, index = plan_.launches.size()](std::byte* workspace,
                                                                   StreamHandle stream) {
        Batch launch = batch;
        launch.sequences = reinterpret_cast<const Sequence*>(workspace);
        launch.tiles = reinterpret_cast<const Tile*>(workspace + next_tile_at);
        if constexpr (requires { launch.tile_counter; }) {
          launch.tile_counter = reinterpret_cast<uint32_t*>(workspace + counter_at);
        }
        const absl::Status status =
            prepare ? prepare(index, workspace, launch, stream) : absl::OkStatus();
        return status.ok() ? kernel.Run(launch, stream) : status;
      };
      plan_.launches.push_back({run, follows_cut});
      next_tile_at += tile_count * int64_t{sizeof(Tile)};
    }
    return std::move(plan_);
  }

 private:
  bool full_;
  KernelPlan plan_;
  std::vector<Sequence> sequences_;
  int64_t sequence_count_ = 0;
  int64_t tile_count_ = 0;
  int64_t scratch_bytes_ = 0;
};

}  // namespace attnd

#endif  // ATTND_KERNELS_PLANNER_H_
