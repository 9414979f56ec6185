#include "server/store/transaction.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "absl/status/status_macros.h"
#include "server/base/errors.h"

namespace attnd::store {
namespace {

template <typename... Parts>
absl::Status Unfit(const Parts&... parts) {
  return absl::FailedPreconditionError(absl::StrCat(parts...));
}

absl::Status RefuseMixedBits(size_t index) {
  return Invalid(
      "caches[", index,
      "] and caches[0] differ in key_bits or value_bits, but the caches of one call need the same");
}

// Shows a replay the layer as the change found it.
void Rewind(CacheUse& use, const Origin& origin) {
  use.stored = origin.still_held;
  use.owns_last_page = false;
  if (use.stored) {
    std::get<KeyLayer>(use.before).length = std::get<KeyLayer>(origin.layer).length;
  } else {
    use.before = origin.layer;
  }
}

void AddWholeLayer(const Layer& layer, PageSet& set) {
  if (const auto* keys = std::get_if<KeyLayer>(&layer)) {
    set.Add(keys->earlier.get());
    set.Add(keys->last);
  } else {
    set.Add(std::get<StateLayer>(layer).page);
  }
}

void AddPagesOf(const CacheUse& use, std::optional<KeyRange> read, PageSet& set) {
  if (const auto* state = std::get_if<StateLayer>(&use.after)) {
    if (!read) set.Add(use.old_state().page);
    if (state->page != use.old_state().page) set.AddWritten(state->page);
    return;
  }
  const KeyLayer& old = use.old_keys();
  const auto page = [&](KeyRange range, int32_t i) -> const PageRef& {
    return use.keys().PageOf(range.begin + i * kPageTokens);
  };
  if (!read) AddWholeLayer(use.after, set);
  for (int32_t i = 0; read && i < read->pages(); ++i) set.Add(page(*read, i));
  const KeyRange written = {old.length, use.stored ? old.length : use.keys().length};
  for (int32_t i = 0; i < written.pages(); ++i) set.AddWritten(page(written, i));
  // A page that replaces it starts as its copy.
  if (written.size() > 0 && old.length % kPageTokens != 0 && !use.owns_last_page) set.Add(old.last);
}

void AddPagesOf(const LayerCut& cut, PageSet& set) {
  int32_t last_from = -kPageTokens;
  int32_t last_to = -kPageTokens;
  const auto starts_page = [](int32_t position, int32_t& last) {
    return position / kPageTokens != std::exchange(last, position) / kPageTokens;
  };
  cut.ForEachMove([&](int32_t from, int32_t to, int32_t /*count*/) {
    if (starts_page(from, last_from)) set.Add(cut.before->PageOf(from));
    if (starts_page(to, last_to)) set.AddWritten(cut.after.PageOf(to));
  });
}

}  // namespace

absl::StatusOr<std::shared_ptr<Transaction>> Transaction::Begin(CacheStore& store,
                                                                const CacheNames& names,
                                                                Access access) {
  ABSL_ASSIGN_OR_RETURN(CacheStore::Hold hold, store.Acquire(names, access));
  return std::make_shared<Transaction>(store, names, std::move(hold));
}

Transaction::Transaction(CacheStore& store, const CacheNames& names, CacheStore::Hold hold)
    : store_(&store), layer_(names.layer), repeated_(std::move(hold.repeated)) {
  if (answered() != nullptr) return;
  uses_ = std::move(hold.uses);
  if (repeated_ == nullptr && !names.changes.empty()) {
    change_ = std::make_shared<Change>(Change{.header = names.header_digest});
  }
  for (CacheUse& use : uses_) {
    if (use.origin) Rewind(use, *use.origin);
  }
}

std::string Transaction::LayerText(int64_t index) const {
  return absl::StrCat("layer ", layer_.value_or(0), " of caches[", index, "]");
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

absl::Status Transaction::CheckFormat(int32_t index, const PageFormat& format) const {
  const PageFormat held = InfoOf(uses_[index].before).format;
  if (held == format) return absl::OkStatus();
  if (Describe(held) == Describe(format)) return RefuseMixedBits(index);
  return {held.index() == format.index() ? absl::StatusCode::kInvalidArgument
                                         : absl::StatusCode::kFailedPrecondition,
          absl::StrCat(LayerText(index), " holds ", Describe(held), ", but the call has ",
                       Describe(format), "; is it the right layer?")};
}

absl::StatusOr<PageFormat> Transaction::Read() const {
  if (uses_.empty()) return Invalid("caches names no cache to read");
  const PageFormat format = InfoOf(uses_.front().before).format;
  for (int32_t i = 0; i < std::ssize(uses_); ++i) {
    if (!uses_[i].existed)
      return Unfit(LayerText(i), " does not exist, as nothing was written to it");
    ABSL_RETURN_IF_ERROR(CheckFormat(i, format));
  }
  return format;
}

absl::StatusOr<KeyFormat> Transaction::StoredFormat(KeyFormat sent) const {
  const auto stored_in = [&](const CacheUse& use) {
    const CacheOptions& options = use.cache->options;
    KeyFormat format = sent;
    format.coded_keys = options.coded_keys;
    format.coded_values = sent.latent ? options.coded_keys : options.coded_values;
    return format;
  };
  for (size_t i = 1; i < uses_.size(); ++i) {
    if (stored_in(uses_[i]) != stored_in(uses_[0])) return RefuseMixedBits(i);
  }
  return uses_.empty() ? sent : stored_in(uses_[0]);
}

absl::Status Transaction::Grow(const PageFormat& format, absl::FunctionRef<int32_t(int32_t)> added,
                               std::optional<int32_t> start) {
  const auto* keys = std::get_if<KeyFormat>(&format);
  for (int32_t i = 0; i < std::ssize(uses_); ++i) {
    CacheUse& use = uses_[i];
    if (!use.existed) {
      use.before = keys != nullptr ? Layer(KeyLayer{*keys, start.value_or(0), start.value_or(0)})
                                   : StateLayer{std::get<StateFormat>(format)};
    }
    ABSL_RETURN_IF_ERROR(CheckFormat(i, format));
    const int32_t end = InfoOf(use.before).length;
    const int64_t first = start.value_or(end);
    if (first != end && keys != nullptr) {
      return Unfit("first_position is ", first, ", but ", LayerText(i), " exists and goes on from ",
                   end);
    }
    const int64_t length = first + added(i);
    if (length > kMaxLayerLength) {
      return Invalid(LayerText(i), " would have length ", length, ", past the limit of ",
                     kMaxLayerLength);
    }
    use.after = use.before;
    std::visit([&](auto& layer) { layer.length = static_cast<int32_t>(length); }, use.after);
  }
  return absl::OkStatus();
}

absl::Status Transaction::Cut(CutRequest request) {
  LimitReading({});
  ABSL_ASSIGN_OR_RETURN(
      cuts_, ListCuts(cut_request_.emplace(std::move(request)), uses_, store_->limits().sequences));
  return absl::OkStatus();
}

absl::Status Transaction::Reserve(PayloadParts inputs, PayloadParts outputs) {
  if (change_ == nullptr && repeated_ == nullptr) return absl::OkStatus();
  if (change_ != nullptr) {
    keeps_reply_ = TotalBytes(outputs) <= store_->limits().kept_reply_bytes;
    const int64_t bytes = kCacheRecordBytes + (keeps_reply_ ? TotalBytes(outputs) : 0);
    ABSL_ASSIGN_OR_RETURN(change_->lease, store_->budget().Take(bytes));
    change_->inputs.assign(inputs.begin(), inputs.end());
    change_->outputs.assign(outputs.begin(), outputs.end());
  }
  for (LayerCut& cut : cuts_) ABSL_RETURN_IF_ERROR(cut.Reserve(store_->budget()));
  for (CacheUse& use : uses_) {
    if (cut_request_ || use.stored) continue;
    ABSL_RETURN_IF_ERROR(ReserveGrowth(use));
  }
  return absl::OkStatus();
}

absl::Status Transaction::ReserveGrowth(CacheUse& use) {
  HostBudget& budget = store_->budget();
  PagePool& pool = *use.cache->pool;
  const int32_t number = layer_.value_or(0);
  if (!use.existed) {
    ABSL_ASSIGN_OR_RETURN(use.lease, budget.Take(kLayerRecordBytes));
  }
  if (auto* state = std::get_if<StateLayer>(&use.after)) {
    if (!keeps_reply_) use.origin = {use.before};
    ABSL_ASSIGN_OR_RETURN(const std::vector<PageRef> pages,
                          pool.Allocate(1, state->format, use.cache->quota));
    state->page = pages.front();
    use.updates.emplace_back(number, *state);
    return absl::OkStatus();
  }
  const KeyLayer& old = use.old_keys();
  ABSL_ASSIGN_OR_RETURN(use.after, Extend(old, use.keys().length, use.owns_last_page, pool, budget,
                                          use.cache->quota));
  KeyRange kept = use.keys().kept();
  const std::map<int32_t, int32_t>& keeps = use.cache->options.keep;
  if (const auto keep = keeps.find(number); keep != keeps.end()) {
    kept.begin = std::max(kept.begin, kept.end - keep->second);
  }
  if (!keeps_reply_) {
    const bool still_held = kept.begin == old.first_kept;
    use.origin = {still_held ? KeyLayer{old.format, old.length, old.first_kept} : old, still_held};
  }
  ABSL_ASSIGN_OR_RETURN(KeyLayer narrowed, Narrow(use.keys(), kept, budget));
  use.updates.emplace_back(number, std::move(narrowed));
  return absl::OkStatus();
}

absl::StatusOr<SideEffect::Task> Transaction::Accept(const absl::Cord& payload) {
  if (repeated_ != nullptr) {
    ABSL_RETURN_IF_ERROR(repeated_->CheckSamePayload(payload));
  }
  return change_ != nullptr ? change_->HashPayload(payload) : nullptr;
}

bool Transaction::TryPin(const Device& device) {
  pages_.lists.clear();
  pages_.pages.clear();
  pages_.written.clear();
  for (const CacheUse& use : uses_) {
    if (&use.device() != &device) continue;
    pool_ = use.cache->pool;
    if (!cut_request_) AddPagesOf(use, positions_read_, pages_);
  }
  for (const LayerCut& cut : cuts_) {
    if (&cut.use->device() == &device) AddPagesOf(cut, pages_);
  }
  is_pinned_ = pool_->TryPin(pages_);
  if (!positions_read_ && pool_->has_absent_pages()) {
    const std::vector<Layer> next = store_->NextLayers(uses_, layer_.value_or(0), *pool_);
    PageSet ahead;
    for (const Layer& layer : next) AddWholeLayer(layer, ahead);
    if (!next.empty()) pool_->Prefetch(ahead);
  }
  return is_pinned_;
}

void Transaction::WaitToPin(Pinned pinned) {
  pool_->WaitToPin(pages_, [this, pinned = std::move(pinned)](absl::Status status) mutable {
    is_pinned_ = status.ok();
    std::move(pinned)(std::move(status));
  });
}

void Transaction::Unpin() {
  if (std::exchange(is_pinned_, false)) pool_->Unpin(pages_);
}

void Transaction::End(const absl::StatusOr<Outcome>& outcome) {
  if (outcome.ok() && change_ != nullptr && keeps_reply_) change_->reply = *outcome;
  Release(outcome.ok() ? change_ : nullptr);
}

void Transaction::Release(const std::shared_ptr<const Change>& made) {
  Unpin();
  cuts_.clear();
  if (!uses_.empty()) store_->Release(std::exchange(uses_, {}), made);
  change_ = nullptr;
}

}  // namespace attnd::store
