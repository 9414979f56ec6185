#include "server/store/page_copier.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "absl/status/status_macros.h"
#include "server/store/digest.h"

namespace attnd::store {
namespace {

bool AreEndToEnd(std::span<const Place> places) {
  return std::ranges::adjacent_find(places, [](const Place& place, const Place& next) {
           return place.extents.front().end() != next.extents.front().offset;
         }) == places.end();
}

}  // namespace

PageCopier::PageCopier(Device& device, int64_t host_bytes, std::string folder,
                       int64_t staging_bytes)
    : device_(&device),
      host_(device, host_bytes),
      file_(std::move(folder)),
      staging_bytes_(staging_bytes) {}

absl::Status PageCopier::Execute(Move& move) {
  if (move.origin() == Tier::kHost ? move.target() == Tier::kDevice
                                   : move.target() == Tier::kHost) {
    return CopyDirectly(move);
  }
  // The CPU's pool can take a disk's or a source's bytes itself, unless that would split the reads.
  if (device_->uses_host_memory() && move.origin() != Tier::kDevice &&
      move.target() == Tier::kDevice && AreEndToEnd(move.to)) {
    return Stage(move.from, &device_->cache_memory()[move.to.front().extents.front().offset]);
  }
  return Read(move.from, [&](std::byte* staged) { return Unstage(staged, move); });
}

absl::Status PageCopier::Read(std::span<const PageCopy> pages,
                              absl::FunctionRef<absl::Status(std::byte*)> use) {
  int64_t bytes = 0;
  for (const PageCopy& page : pages) bytes += page.size;
  std::unique_ptr<HostMemory> staging;
  if (const std::scoped_lock lock(mutex_); bytes <= staging_bytes_ && !idle_staging_.empty()) {
    staging = std::move(idle_staging_.back());
    idle_staging_.pop_back();
  }
  if (!staging) staging = std::make_unique<HostMemory>(*device_, std::max(bytes, staging_bytes_));
  ABSL_RETURN_IF_ERROR(staging->Prepare({0, bytes}));
  absl::Status status = Stage(pages, staging->data());
  if (status.ok()) status = use(staging->data());
  const std::scoped_lock lock(mutex_);
  if (bytes <= staging_bytes_) idle_staging_.push_back(std::move(staging));
  return status;
}

void PageCopier::AddRun(const Run& run, std::vector<Run>& runs) {
  Run* last = runs.empty() ? nullptr : &runs.back();
  if (last != nullptr && last->tier == run.tier && last->source == run.source &&
      last->extent.end() == run.extent.offset && last->at + last->extent.size == run.at) {
    last->extent.size += run.extent.size;
  } else {
    runs.push_back(run);
  }
}

absl::Status PageCopier::CopyWithDevice(Device::Direction direction, std::span<const Run> runs,
                                        std::byte* memory) {
  std::vector<Device::HostCopy> copies;
  for (const auto& [tier, source, extent, start] : runs) {
    for (int64_t done = 0; tier == Tier::kDevice && done < extent.size;) {
      const int64_t at = start + done;
      const int64_t bytes =
          std::min(extent.size - done, HostMemory::kSegmentBytes - at % HostMemory::kSegmentBytes);
      copies.push_back({device_->cache_memory().subspan(extent.offset + done, bytes), memory + at});
      done += bytes;
    }
  }
  return copies.empty() ? absl::OkStatus() : device_->Copy(direction, copies);
}

absl::Status PageCopier::CopyDirectly(const Move& move) {
  const bool loads = move.target() == Tier::kDevice;
  std::vector<Run> runs;
  for (size_t i = 0; i < move.to.size(); ++i) {
    int64_t offset = (loads ? move.to[i] : move.from[i].place).extents.front().offset;
    for (const Extent& host : (loads ? move.from[i].place : move.to[i]).extents) {
      ABSL_RETURN_IF_ERROR(host_.Prepare(host));
      AddRun({Tier::kDevice, nullptr, {offset, host.size}, host.offset}, runs);
      offset += host.size;
    }
  }
  return CopyWithDevice(loads ? Device::Direction::kToDevice : Device::Direction::kToHost, runs,
                        host_.data());
}

absl::Status PageCopier::Stage(std::span<const PageCopy> pages, std::byte* staging) {
  std::vector<Run> runs;
  for (int64_t start = 0; const auto& [place, source, size] : pages) {
    if (place.extents.empty()) {
      return absl::DataLossError("a cache's pages were lost in a copy that failed");
    }
    for (int64_t at = std::exchange(start, start + size); const Extent& extent : place.extents) {
      AddRun({place.tier, source.get(), extent, std::exchange(at, at + extent.size)}, runs);
    }
  }
  ABSL_RETURN_IF_ERROR(CopyWithDevice(Device::Direction::kToHost, runs, staging));
  for (const auto& [tier, source, extent, at] : runs) {
    const std::span to(staging + at, extent.size);
    if (tier == Tier::kHost) {
      std::memcpy(to.data(), host_.data() + extent.offset, to.size());
    } else if (tier != Tier::kDevice) {
      ABSL_RETURN_IF_ERROR(tier == Tier::kDisk ? file_.Read(extent.offset, to)
                                               : source->Read(extent.offset, to));
    }
  }
  for (const std::byte* data = staging; const auto& [place, source, size] : pages) {
    const std::span bytes(std::exchange(data, data + size), size);
    if (place.tier == Tier::kDisk && ChecksumOf(bytes) != place.checksum) {
      return file_.Damage("does not hold what was written to it");
    }
  }
  return absl::OkStatus();
}

absl::Status PageCopier::Unstage(std::byte* staged, Move& move) {
  std::vector<Run> runs;
  int64_t at = 0;
  for (size_t i = 0; i < move.to.size(); ++i) {
    Place& place = move.to[i];
    if (place.tier == Tier::kDisk) {
      place.checksum = ChecksumOf(std::span(staged + at, move.from[i].size));
    }
    for (const Extent& extent : place.extents) {
      AddRun({place.tier, nullptr, extent, std::exchange(at, at + extent.size)}, runs);
    }
  }
  if (move.target() == Tier::kDevice) {
    return CopyWithDevice(Device::Direction::kToDevice, runs, staged);
  }
  for (const Run& run : runs) {
    ABSL_RETURN_IF_ERROR(
        file_.Write(run.extent.offset, std::span(staged + run.at, run.extent.size)));
  }
  return absl::OkStatus();
}

}  // namespace attnd::store
