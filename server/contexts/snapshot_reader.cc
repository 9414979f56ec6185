#include "server/contexts/snapshot_reader.h"

#include <algorithm>
#include <utility>
#include <variant>

#include "absl/status/status_macros.h"
#include "server/contexts/snapshot_writer.h"

namespace attnd::contexts {
namespace {

// Null if none has that page of the layer.
store::PagePool* PoolWithPage(const HeldContext& context, const SavedLayer& layer, int32_t page,
                              store::CacheStore& caches) {
  for (const Run& run : layer.runs) {
    if (page < run.count) {
      Blob& blob = *context.blobs[run.blob];
      store::PagePool* pool = blob.PoolWith(run.first + page);
      return pool != nullptr ? pool : caches.PoolWithIdle(blob, run.first + page);
    }
    page -= run.count;
  }
  return nullptr;
}

store::PagePool& PoolFor(const HeldContext& context, store::CacheStore& caches) {
  for (const auto& [number, layer] : context.manifest.head.layers) {
    if (store::PagePool* pool = PoolWithPage(context, layer, 0, caches)) return *pool;
  }
  return caches.ChoosePool();
}

}  // namespace

absl::StatusOr<HeldContext> HoldContext(ObjectStore& store, Holds& holds, const Key& key) {
  constexpr int kAttempts = 64;
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    HeldContext context;
    ABSL_ASSIGN_OR_RETURN(context.manifest, ReadManifest(store, key, ManifestPart::kWhole));
    ABSL_ASSIGN_OR_RETURN(context.blobs, holds.Hold(key.owner, context.manifest.head.blobs));
    // If it is still there, no sweep can have missed both it and the holds.
    ABSL_ASSIGN_OR_RETURN(const StoredManifest again,
                          ReadManifest(store, key, ManifestPart::kHead));
    if (again.head_checksum != context.manifest.head_checksum) continue;
    for (const auto& blob : context.blobs) ABSL_RETURN_IF_ERROR(blob->CheckKnownDamage());
    return context;
  }
  return absl::UnavailableError("it is being replaced faster than it can be read");
}

// The middle page stands for all, as the first may be of a prompt that every replica has.
bool IsResident(const HeldContext& context, int32_t length, store::CacheStore& caches) {
  const auto& layers = context.manifest.head.layers;
  if (layers.empty() || length < kPageTokens) return true;
  const SavedLayer& largest = std::ranges::max_element(layers, {}, [](const auto& layer) {
                                return PageCountOf(layer.second.info);
                              })->second;
  const int32_t pages = std::min(PageCountOf(largest.info), length / kPageTokens);
  return PoolWithPage(context, largest, (pages - 1) / 2, caches) != nullptr;
}

void FetchAhead(const store::Snapshot& snapshot) {
  int64_t room = std::min(snapshot.pool->capacity() / 4, int64_t{1} << 30);
  store::PageSet set;
  for (const auto& [number, layer] : snapshot.layers) {
    const store::LayerInfo info = store::InfoOf(layer);
    room -= PageCountOf(info) * store::BytesOf(info.format);
    if (room < 0) break;
    for (const store::PageRef& page : PagesOf(layer)) set.Add(page);
  }
  snapshot.pool->Prefetch(set);
}

absl::StatusOr<store::Snapshot> SnapshotOf(const HeldContext& context,
                                           std::optional<int32_t> length,
                                           store::CacheStore& caches) {
  store::Snapshot snapshot = {&PoolFor(context, caches), context.manifest.head.options};
  for (const auto& [number, layer] : context.manifest.head.layers) {
    store::LayerInfo info = layer.info;
    info.length = length.value_or(info.length);
    std::vector<store::PageRef> pages;
    for (const Run& run : layer.runs) {
      const int32_t count =
          std::min(run.count, PageCountOf(info) - static_cast<int32_t>(pages.size()));
      ABSL_RETURN_IF_ERROR(context.blobs[run.blob]->AppendPages(*snapshot.pool, info.format,
                                                                run.first, count, pages));
    }
    if (const auto* keys = std::get_if<store::KeyFormat>(&info.format)) {
      ABSL_ASSIGN_OR_RETURN(snapshot.layers[number],
                            store::MakeKeyLayer(*keys, {info.first_kept, info.length},
                                                std::move(pages), caches.budget()));
    } else {
      snapshot.layers[number] =
          store::StateLayer{std::get<store::StateFormat>(info.format), info.length, pages.front()};
    }
  }
  return snapshot;
}

}  // namespace attnd::contexts
