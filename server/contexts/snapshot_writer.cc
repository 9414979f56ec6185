#include "server/contexts/snapshot_writer.h"

#include <algorithm>
#include <variant>

#include "absl/status/status_macros.h"

namespace attnd::contexts {
namespace {

// Large enough that a sync or a request costs little beside it, and small enough that a context
// which needs a part of another keeps little else.
constexpr int64_t kBlobBytes = 64 << 20;
// What is copied from the device, checksummed and written at once.
constexpr int64_t kWriteBytes = 2 << 20;

// The other rows may hold what another owner left in that memory.
void KeepOnlyRows(KeyRange rows, const store::KeyFormat& format, std::byte* page) {
  for (const int64_t row_bytes : format.layout().planes()) {
    for (int32_t head = 0; head < format.heads; ++head, page += kPageTokens * row_bytes) {
      std::fill(page, page + rows.begin * row_bytes, std::byte{0});
      std::fill(page + rows.end * row_bytes, page + kPageTokens * row_bytes, std::byte{0});
    }
  }
}

void AppendRun(const Run& run, std::vector<Run>& runs) {
  if (!runs.empty() && runs.back().blob == run.blob &&
      runs.back().first + runs.back().count == run.first) {
    runs.back().count += run.count;
  } else {
    runs.push_back(run);
  }
}

}  // namespace

std::vector<store::PageRef> PagesOf(const store::Layer& layer) {
  const auto* keys = std::get_if<store::KeyLayer>(&layer);
  if (keys == nullptr) return {std::get<store::StateLayer>(layer).page};
  std::vector<store::PageRef> pages(keys->earlier_pages().begin(), keys->earlier_pages().end());
  if (keys->last) pages.push_back(keys->last);
  return pages;
}

SnapshotWriter::SnapshotWriter(const store::Snapshot& snapshot, const Id& owner, IsShared is_shared,
                               Manifest& manifest)
    : snapshot_(&snapshot), owner_(owner) {
  std::map<int32_t, LayerPages> layers;
  for (const auto& [number, layer] : snapshot.layers) {
    layers[number].pages = PagesOf(layer);
    layers[number].places = snapshot.pool->SourcesOf(layers[number].pages);
  }
  ChooseBlobsToReuse(layers, is_shared);

  manifest.layers.clear();
  for (const auto& [number, layer] : snapshot.layers) {
    SavedLayer& saved = manifest.layers[number] = {store::InfoOf(layer)};
    const auto* keys = std::get_if<store::KeyLayer>(&layer);
    const auto& [pages, places] = layers[number];
    for (int32_t i = 0; i < std::ssize(pages); ++i) {
      if (const auto reused = reused_.find(places[i].source.get()); reused != reused_.end()) {
        const auto index = static_cast<int32_t>(places[i].offset / pages[i].bytes());
        AppendRun({reused->second, index, 1}, saved.runs);
        continue;
      }
      PlannedPage page = {pages[i]};
      if (keys != nullptr) {
        const int32_t start = (keys->first_kept / kPageTokens + i) * kPageTokens;
        page.rows = {std::max(keys->first_kept - start, 0),
                     std::min(keys->length - start, kPageTokens)};
        if (page.rows.size() < kPageTokens) page.partial = &keys->format;
      }
      const bool lasting =
          keys != nullptr && page.partial == nullptr && !snapshot.options.keep.contains(number);
      AppendRun(PlaceNew(std::move(page), lasting), saved.runs);
    }
  }
  manifest.blobs.clear();
  for (const PlannedBlob& planned : blobs_) manifest.blobs.push_back(planned.info);
}

void SnapshotWriter::ChooseBlobsToReuse(const std::map<int32_t, LayerPages>& layers,
                                        IsShared is_shared) {
  absl::flat_hash_map<std::shared_ptr<const store::PageSource>, int32_t> used_pages;
  for (const auto& [number, layer] : layers) {
    for (const store::SourcePlace& place : layer.places) ++used_pages[place.source];
  }
  for (const auto& [source, used] : used_pages) {
    const auto blob = std::const_pointer_cast<Blob>(std::dynamic_pointer_cast<const Blob>(source));
    if (blob == nullptr || !blob->held() || blob->key().owner != owner_) continue;
    // A few pages must not be all that keeps a blob on the disk.
    if (2 * used < blob->info().pages && !is_shared(blob->key().id)) continue;
    if (!blob->Check().ok()) continue;
    reused_[source.get()] = static_cast<int32_t>(blobs_.size());
    blobs_.push_back({blob->info(), blob});
  }
}

// States, windows and unfinished pages are soon outdated, so they lie apart from the keys that
// every later save of the cache will name.
Run SnapshotWriter::PlaceNew(PlannedPage page, bool lasting) {
  const int64_t bytes = page.page.bytes();
  const auto [filling, is_first] = filling_.try_emplace({bytes, lasting});
  if (is_first || blobs_[filling->second].info.data_bytes() + bytes > kBlobBytes ||
      blobs_[filling->second].info.pages == kMaxBlobPages) {
    filling->second = static_cast<int32_t>(blobs_.size());
    blobs_.push_back({{.id = RandomId(), .page_bytes = bytes}});
  }
  PlannedBlob& planned = blobs_[filling->second];
  planned.pages.push_back(std::move(page));
  return {filling->second, planned.info.pages++, 1};
}

absl::Status SnapshotWriter::WriteBlob(ObjectStore& store, const PlannedBlob& planned) const {
  const BlobInfo& info = planned.info;
  const int64_t at_once = std::clamp<int64_t>(kWriteBytes / info.page_bytes, 1, info.pages);
  std::vector<std::byte> buffer(at_once * info.page_bytes);
  std::vector<uint64_t> checksums;
  bool ended = false;
  const auto produce = [&]() -> absl::StatusOr<std::span<const std::byte>> {
    const auto rest = std::span(planned.pages).subspan(checksums.size());
    if (rest.empty()) {
      return std::as_bytes(std::span(checksums).first(std::exchange(ended, true) ? 0 : info.pages));
    }
    const auto batch = rest.first(std::min(at_once, std::ssize(rest)));
    std::vector<store::PageRef> pages;
    for (const PlannedPage& page : batch) pages.push_back(page.page);
    const std::span<std::byte> piece = std::span(buffer).first(batch.size() * info.page_bytes);
    ABSL_RETURN_IF_ERROR(snapshot_->pool->CopyToHost(pages, piece));
    for (size_t i = 0; i < batch.size(); ++i) {
      const std::span<std::byte> bytes = piece.subspan(i * info.page_bytes, info.page_bytes);
      if (batch[i].partial != nullptr) KeepOnlyRows(batch[i].rows, *batch[i].partial, bytes.data());
      checksums.push_back(PageChecksum(info.id, static_cast<int32_t>(checksums.size()), bytes));
    }
    return piece;
  };
  return store.Put(planned.blob->key().In(kBlobFolder), produce);
}

absl::Status SnapshotWriter::Write(ObjectStore& store, Holds& holds) {
  const auto fresh = std::span(blobs_).subspan(reused_.size());
  std::vector<BlobInfo> infos;
  for (const PlannedBlob& planned : fresh) infos.push_back(planned.info);
  ABSL_ASSIGN_OR_RETURN(const Holds::Blobs held, holds.HoldNew(owner_, infos));
  for (size_t i = 0; i < fresh.size(); ++i) {
    fresh[i].blob = held[i];
    ABSL_RETURN_IF_ERROR(WriteBlob(store, fresh[i]));
  }
  return fresh.empty() ? absl::OkStatus() : store.Sync(kBlobFolder);
}

absl::Status SnapshotWriter::CheckHeld() const {
  for (const PlannedBlob& planned : blobs_) {
    if (!planned.blob->held()) return LostTerm();
  }
  return absl::OkStatus();
}

// A partial page differs from what was written, and a longer fork may see more of its rows.
void SnapshotWriter::Adopt() {
  for (const PlannedBlob& planned : blobs_) {
    for (int32_t i = 0; i < std::ssize(planned.pages); ++i) {
      if (planned.pages[i].partial == nullptr) planned.blob->Adopt(i, planned.pages[i].page);
    }
  }
}

int64_t SnapshotWriter::written_bytes() const {
  int64_t bytes = 0;
  for (const PlannedBlob& planned : blobs_) {
    if (!planned.pages.empty()) bytes += planned.info.bytes();
  }
  return bytes;
}

}  // namespace attnd::contexts
