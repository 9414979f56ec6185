#include "server/store/cut.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "absl/status/status_macros.h"
#include "server/base/errors.h"

namespace attnd::store {
namespace {

// Leaves `cut.before` null if the layer stays as it is.
absl::Status CheckCut(const Layer& layer, int64_t cache, LayerCut& cut) {
  const auto refuse = [&](const auto&... why) {
    return absl::FailedPreconditionError(
        absl::StrCat("layer ", cut.number, " of caches[", cache, "] ", why...));
  };
  const LayerInfo info = InfoOf(layer);
  if (!cut.moved.empty() && cut.moved.back() >= info.length) {
    return refuse("has ", info.length, " tokens, and so none at position ", cut.moved.back());
  }
  // Positions rise, so those that are in place come first.
  const auto in_place = [&](const int32_t& at) { return at - cut.start == &at - cut.moved.data(); };
  const auto staying = std::ranges::partition_point(cut.moved, in_place) - cut.moved.begin();
  cut.start += static_cast<int32_t>(staying);
  cut.moved = cut.moved.subspan(staying);
  if (info.length <= cut.start) return absl::OkStatus();
  cut.before = std::get_if<KeyLayer>(&layer);
  if (cut.before == nullptr) {
    return refuse("is a gated delta state after ", info.length, " tokens, which cannot go back to ",
                  cut.start, "; fork the cache before the tokens that you may want to drop");
  }
  if (cut.moved.empty() || cut.moved.front() >= info.first_kept) return absl::OkStatus();
  return refuse("has freed the keys before ", info.first_kept, ", so it cannot keep position ",
                cut.moved.front(), "; open the cache with a larger keep");
}

int32_t StartOf(const CutRequest& request, size_t caches, size_t cache, size_t layer) {
  if (request.starts.size() == 1) return request.starts.front();
  return request
      .starts[request.starts.size() == caches ? cache : cache * request.layers.size() + layer];
}

}  // namespace

absl::Status LayerCut::Reserve(HostBudget& budget) {
  ABSL_ASSIGN_OR_RETURN(after,
                        Narrow(*before, {std::min(before->first_kept, start), start}, budget));
  ABSL_ASSIGN_OR_RETURN(
      after, Extend(after, start + static_cast<int32_t>(moved.size()),
                    /*owns_last_page=*/false, *use->cache->pool, budget, use->cache->quota));
  use->updates.emplace_back(number, after);
  return absl::OkStatus();
}

void LayerCut::ForEachMove(absl::FunctionRef<void(int32_t, int32_t, int32_t)> visit) const {
  if (moved.empty()) return;
  const int32_t first_copied = std::max(start - start % kPageTokens, before->first_kept);
  if (first_copied < start) visit(first_copied, first_copied, start - first_copied);
  for (int32_t index = 0, count = 0; index < std::ssize(moved); index += count) {
    const int32_t from = moved[index];
    const int32_t to = start + index;
    const int32_t room = kPageTokens - std::max(from % kPageTokens, to % kPageTokens);
    const auto most = std::min<int64_t>(room, std::ssize(moved) - index);
    for (count = 1; count < most && moved[index + count] == from + count;) ++count;
    visit(from, to, count);
  }
}

absl::StatusOr<std::vector<LayerCut>> ListCuts(const CutRequest& request, std::span<CacheUse> uses,
                                               int64_t max_moves) {
  std::vector<LayerCut> cuts;
  int64_t moves = 0;
  for (int64_t i = 0; i < std::ssize(uses); ++i) {
    for (const auto& [number, layer] : uses[i].cache->layers) {
      const auto named = std::ranges::lower_bound(request.layers, number);
      if (!request.layers.empty() && (named == request.layers.end() || *named != number)) continue;
      LayerCut cut = {.use = &uses[i],
                      .number = number,
                      .start = StartOf(request, uses.size(), i, named - request.layers.begin())};
      if (!request.positions.empty()) cut.moved = request.positions[i];
      ABSL_RETURN_IF_ERROR(CheckCut(layer, i, cut));
      if (cut.before == nullptr) continue;
      cut.ForEachMove([&](int32_t /*from*/, int32_t /*to*/, int32_t /*count*/) { ++moves; });
      if (moves > max_moves) {
        return Invalid(
            "positions has more runs of tokens to move, over all layers, than the limit of ",
            max_moves, " (--max-sequences); select in fewer layers at a time");
      }
      cuts.push_back(std::move(cut));
    }
  }
  return cuts;
}

}  // namespace attnd::store
