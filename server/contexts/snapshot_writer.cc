#include "server/contexts/snapshot_writer.h"

#include <algorithm>
#include <string>
#include <variant>

#include "absl/status/status_macros.h"
#include "server/base/errors.h"
#include "server/contexts/parallel.h"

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

absl::StatusOr<std::vector<std::byte>> EncodeReadableHead(const Manifest& manifest) {
  std::vector<std::byte> head = EncodeHead(manifest);
  const absl::Status readable = ParseHead(head).status();
  if (readable.ok()) return head;
  return Invalid("the cache is past what the stored format can hold: ", readable.message());
}

SnapshotWriter::SnapshotWriter(ObjectStore& store, const store::Snapshot& snapshot, const Key& key,
                               IsShared is_shared, Manifest& manifest)
    : store_(&store), snapshot_(&snapshot), key_(key) {
  ChooseBlobsToReuse(is_shared);
  manifest.layers.clear();
  for (const auto& [number, layer] : snapshot.layers) {
    SavedLayer& saved = manifest.layers[number] = {store::InfoOf(layer)};
    const auto* keys = std::get_if<store::KeyLayer>(&layer);
    const std::vector<store::PageRef> pages = PagesOf(layer);
    const std::vector<store::SourcePlace> places = snapshot.pool->SourcesOf(pages);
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
      const auto [run, is_new] =
          placed_.try_emplace({pages[i].id(), page.rows.begin, page.rows.end});
      if (is_new) run->second = PlaceNew(std::move(page), lasting);
      AppendRun(run->second, saved.runs);
    }
  }
  manifest.blobs.clear();
  for (const PlannedBlob& planned : blobs_) manifest.blobs.push_back(planned.info);
}

void SnapshotWriter::AddBlobOf(std::span<const std::byte> bytes, Manifest& manifest) {
  manifest.blobs.push_back({RandomId(), std::ssize(bytes), 1});
  blobs_.push_back({.info = manifest.blobs.back(), .bytes = bytes});
}

void SnapshotWriter::ChooseBlobsToReuse(IsShared is_shared) {
  absl::flat_hash_map<std::shared_ptr<const store::PageSource>, int64_t> used_pages;
  for (const auto& [number, layer] : snapshot_->layers) {
    for (const auto& place : snapshot_->pool->SourcesOf(PagesOf(layer))) ++used_pages[place.source];
  }
  Holds::Blobs wanted;
  for (const auto& [source, used] : used_pages) {
    const auto blob = std::const_pointer_cast<Blob>(std::dynamic_pointer_cast<const Blob>(source));
    if (blob == nullptr || !blob->held() || blob->key().owner != key_.owner) continue;
    // A few pages must not be all that keeps a blob on the disk.
    if (2 * used >= blob->info().pages || is_shared(blob->key().id)) wanted.push_back(blob);
  }
  std::vector<absl::Status> checks(wanted.size(), absl::UnknownError(""));
  // A store that does not answer fails the save when it comes to write.
  InParallel(*store_, wanted.size(), [&](size_t i) {
    checks[i] = wanted[i]->Check();
    return absl::IsUnavailable(checks[i]) ? checks[i] : absl::OkStatus();
  }).IgnoreError();
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (!checks[i].ok()) continue;
    reused_[wanted[i].get()] = static_cast<int32_t>(blobs_.size());
    blobs_.push_back({wanted[i]->info(), wanted[i]});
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

absl::Status SnapshotWriter::WriteBlob(const PlannedBlob& planned) const {
  const BlobInfo& info = planned.info;
  const std::string key = planned.blob->key().In(kBlobFolder);
  if (!planned.bytes.empty()) {
    const uint64_t checksum = PageChecksum(info.id, 0, planned.bytes);
    return store_->Put(key, Pieces({planned.bytes, std::as_bytes(std::span(&checksum, 1))}));
  }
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
  return store_->Put(key, produce);
}

absl::Status SnapshotWriter::WriteBlobs(Holds& holds) {
  const auto fresh = std::span(blobs_).subspan(reused_.size());
  if (fresh.empty()) return absl::OkStatus();
  std::vector<BlobInfo> infos;
  for (const PlannedBlob& planned : fresh) infos.push_back(planned.info);
  ABSL_ASSIGN_OR_RETURN(const Holds::Blobs held, holds.HoldNew(key_.owner, infos));
  // A bucket is only fast on several connections. A disk is kept busy by one blob while another
  // waits for its sync.
  const size_t disk_threads = written_bytes() > kBlobBytes ? 2 : 1;
  const size_t threads = store_->IsRemote() ? 4 : disk_threads;
  ABSL_RETURN_IF_ERROR(InParallel(fresh.size(), threads, [&](size_t i) {
    fresh[i].blob = held[i];
    return WriteBlob(fresh[i]);
  }));
  return store_->Sync(kBlobFolder);
}

absl::Status SnapshotWriter::Write(Holds& holds, const Pieces& manifest, bool replace) {
  ABSL_RETURN_IF_ERROR(WriteBlobs(holds));
  const auto produce = [&]() -> absl::StatusOr<std::span<const std::byte>> {
    const auto is_held = [](const PlannedBlob& planned) { return planned.blob->held(); };
    if (!std::ranges::all_of(blobs_, is_held)) return LostTerm();
    return manifest();
  };
  const std::string key = key_.In(kManifestFolder);
  ABSL_RETURN_IF_ERROR(replace ? store_->Put(key, produce) : store_->PutIfAbsent(key, produce));
  return store_->Sync(kManifestFolder);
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
  for (size_t i = reused_.size(); i < blobs_.size(); ++i) bytes += blobs_[i].info.bytes();
  return bytes;
}

}  // namespace attnd::contexts
