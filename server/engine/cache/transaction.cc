#include "server/engine/cache/transaction.h"

#include <algorithm>
#include <iterator>
#include <mutex>

#include "absl/status/status_macros.h"
#include "server/engine/cache/store.h"
#include "server/engine/errors.h"
#include "server/engine/operation.h"

namespace attnd::engine {
namespace {

std::string LayerText(int32_t layer, int64_t index) {
  return absl::StrCat("layer ", layer, " of caches[", index, "]");
}

template <typename... Parts>
absl::Status Unfit(const Parts&... parts) {
  return absl::FailedPreconditionError(absl::StrCat(parts...));
}

Origin OriginOf(const CacheUse& use) {
  const Layer& before = use.before;
  if (before.shape.recurrent || use.updates.front().second.first_kept != before.first_kept) {
    return {before};
  }
  return {{before.shape, before.length, before.first_kept}, /*still_held=*/true};
}

// Shows a replay the layer as the change found it.
void Rewind(CacheUse& use) {
  const Origin& origin = *use.cache->origin;
  use.stored = origin.still_held;
  use.owns_last_page = false;
  if (use.stored) {
    use.before.length = origin.layer.length;
  } else {
    use.before = origin.layer;
  }
}

}  // namespace

Transaction::Transaction(CacheStore& store, const CacheNames& names, std::vector<CacheUse> uses,
                         std::shared_ptr<const MadeChange> made)
    : store_(&store), layer_(names.layer), numbers_(names.changes), made_(std::move(made)) {
  if (kept() != nullptr) return;
  uses_ = std::move(uses);
  if (made_ != nullptr) {
    std::ranges::for_each(uses_, Rewind);
  } else if (!numbers_.empty()) {
    change_ = std::make_shared<MadeChange>(MadeChange{.header_digest = names.header_digest});
  }
}

Transaction::~Transaction() { Release(/*commit=*/false); }

absl::Status Transaction::CheckRepeat(const absl::Cord& payload) const {
  if (made_ == nullptr || DigestOf(payload) == made_->payload_digest.get()) return absl::OkStatus();
  return absl::AbortedError("a change of this number was made already, with different tensors");
}

std::optional<std::promise<Digest>> Transaction::PromisePayloadDigest() {
  if (change_ == nullptr) return std::nullopt;
  std::promise<Digest> promise;
  change_->payload_digest = promise.get_future();
  return promise;
}

std::vector<const Device*> Transaction::Devices() const {
  std::vector<const Device*> devices;
  for (const CacheUse& use : uses_) {
    if (std::ranges::count(devices, &use.device()) == 0) devices.push_back(&use.device());
  }
  return devices;
}

absl::Status Transaction::CheckCount(int64_t sequences) const {
  if (sequences == std::ssize(uses_)) return absl::OkStatus();
  return Invalid("caches names ", uses_.size(), " caches, but the batch has ", sequences,
                 " sequences, and each needs one");
}

absl::Status Transaction::CheckShape(int32_t index, const LayerShape& shape) const {
  const LayerShape& held = uses_[index].before.shape;
  if (held == shape) return absl::OkStatus();
  return {held.recurrent == shape.recurrent ? absl::StatusCode::kInvalidArgument
                                            : absl::StatusCode::kFailedPrecondition,
          absl::StrCat(LayerText(layer_.value_or(0), index), " holds ", held.Describe(),
                       ", but the call has ", shape.Describe(), "; is it the right layer?")};
}

absl::StatusOr<LayerShape> Transaction::Read(bool keys_only) const {
  if (uses_.empty()) return Invalid("caches names no cache to read");
  for (int32_t i = 0; i < std::ssize(uses_); ++i) {
    if (!uses_[i].existed) {
      return Unfit(LayerText(layer_.value_or(0), i),
                   " does not exist, as nothing was written to it");
    }
    if (keys_only && uses_[i].before.shape.recurrent) {
      return Unfit(LayerText(layer_.value_or(0), i), " holds ", uses_[i].before.shape.Describe(),
                   ", but attention needs keys and values");
    }
    ABSL_RETURN_IF_ERROR(CheckShape(i, uses_.front().before.shape));
  }
  return uses_.front().before.shape;
}

absl::Status Transaction::Grow(const LayerShape& shape, absl::FunctionRef<int32_t(int32_t)> added,
                               std::optional<int32_t> start) {
  for (int32_t i = 0; i < std::ssize(uses_); ++i) {
    CacheUse& use = uses_[i];
    if (!use.existed) {
      use.before = {.shape = shape, .length = start.value_or(0), .first_kept = start.value_or(0)};
    }
    ABSL_RETURN_IF_ERROR(CheckShape(i, shape));
    const int64_t first = start.value_or(use.before.length);
    if (first != use.before.length && !shape.recurrent) {
      return Unfit("first_position is ", first, ", but ", LayerText(layer_.value_or(0), i),
                   " exists and goes on from ", use.before.length);
    }
    const int64_t length = first + added(i);
    if (length > kMaxLayerLength) {
      return Invalid(LayerText(layer_.value_or(0), i), " would have length ", length,
                     ", past the limit of ", kMaxLayerLength);
    }
    use.after = use.before;
    use.after.length = static_cast<int32_t>(length);
  }
  return absl::OkStatus();
}

absl::Status Transaction::Truncate(std::vector<int32_t> lengths) {
  if (lengths.size() != 1 && lengths.size() != uses_.size()) {
    return Invalid("lengths has ", lengths.size(), " entries, but needs 1, or ", uses_.size(),
                   " for one a cache");
  }
  truncated_lengths_ = std::move(lengths);
  for (int32_t i = 0; i < std::ssize(uses_); ++i) {
    for (const auto& [number, layer] : uses_[i].cache->layers) {
      if (layer_.value_or(number) != number) continue;
      if (!layer.shape.recurrent || layer.length <= TruncatedLength(i)) continue;
      return Unfit(LayerText(number, i), " is a gated delta state after ", layer.length,
                   " tokens, which cannot go back to ", TruncatedLength(i),
                   "; fork the cache before the tokens that you may want to drop");
    }
  }
  return absl::OkStatus();
}

int32_t Transaction::TruncatedLength(size_t index) const {
  if (!truncated_lengths_) return kMaxLayerLength;
  return (*truncated_lengths_)[truncated_lengths_->size() == 1 ? 0 : index];
}

absl::Status Transaction::Reserve(const Operation& operation) {
  if (numbers_.empty()) return absl::OkStatus();
  if (change_ != nullptr) {
    const std::span<const PayloadPart> outputs = operation.outputs();
    keeps_reply_ = TotalBytes(outputs) <= store_->limits_.kept_reply_bytes;
    const int64_t bytes = kCacheRecordBytes + (keeps_reply_ ? TotalBytes(outputs) : 0);
    ABSL_ASSIGN_OR_RETURN(change_->lease, store_->budget_.Take(bytes));
    change_->inputs.assign(operation.inputs().begin(), operation.inputs().end());
    if (keeps_reply_) change_->outputs.assign(outputs.begin(), outputs.end());
  }
  for (size_t i = 0; i < uses_.size(); ++i) {
    if (uses_[i].stored) continue;
    ABSL_RETURN_IF_ERROR(truncated_lengths_ ? ReserveTruncation(uses_[i], TruncatedLength(i))
                                            : ReserveGrowth(uses_[i]));
  }
  return absl::OkStatus();
}

absl::Status Transaction::ReserveGrowth(CacheUse& use) {
  HostBudget& budget = store_->budget_;
  PagePool& pool = *use.cache->pool;
  if (!use.existed) {
    ABSL_ASSIGN_OR_RETURN(use.lease, budget.Take(kLayerRecordBytes));
  }
  Layer& kept = use.updates.emplace_back(layer_.value_or(0), Layer()).second;
  if (use.after.shape.recurrent) {
    ABSL_ASSIGN_OR_RETURN(const auto blocks, pool.Allocate(1, use.after.shape.state_bytes()));
    use.after.state = blocks.front();
    kept = use.after;
    return absl::OkStatus();
  }
  ABSL_ASSIGN_OR_RETURN(use.after,
                        Extend(use.before, use.after.length, use.owns_last_page, pool, budget));
  KeyRange positions = use.after.kept();
  if (const auto keep = use.cache->keep.find(layer_.value_or(0)); keep != use.cache->keep.end()) {
    positions.begin = std::max(positions.begin, positions.end - keep->second);
  }
  ABSL_ASSIGN_OR_RETURN(kept, Narrow(use.after, positions, budget));
  return absl::OkStatus();
}

absl::Status Transaction::ReserveTruncation(CacheUse& use, int32_t length) {
  for (const auto& [number, layer] : use.cache->layers) {
    if (layer_.value_or(number) != number || layer.length <= length) continue;
    ABSL_ASSIGN_OR_RETURN(Layer shorter, Narrow(layer, {std::min(layer.first_kept, length), length},
                                                store_->budget_));
    use.updates.emplace_back(number, std::move(shorter));
  }
  return absl::OkStatus();
}

void Transaction::End(const absl::StatusOr<Outcome>& outcome) {
  const bool commit = outcome.ok() && change_ != nullptr;
  if (commit && keeps_reply_) change_->outcome = *outcome;
  Release(commit);
}

void Transaction::Release(bool commit) {
  // The old layers end up here, and are freed after the lock.
  std::vector<CacheUse> uses = std::exchange(uses_, {});
  const std::shared_ptr<const MadeChange> change = std::exchange(change_, nullptr);
  if (uses.empty()) return;
  const std::scoped_lock lock(store_->mutex_);
  for (size_t i = 0; i < uses.size(); ++i) {
    Cache& cache = *uses[i].cache;
    store_->Touch(cache);
    if (change != nullptr) cache.busy = false;
    if (!commit) continue;
    if (cache.origin) uses[i].after = std::exchange(cache.origin, std::nullopt)->layer;
    if (!keeps_reply_) cache.origin = OriginOf(uses[i]);
    for (auto& [number, layer] : uses[i].updates) std::swap(cache.layers[number], layer);
    cache.lease.Absorb(std::move(uses[i].lease));
    cache.change = numbers_[i];
    cache.last_change = change;
  }
}

}  // namespace attnd::engine
