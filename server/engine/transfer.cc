#include "server/engine/transfer.h"

#include <algorithm>
#include <cstdint>
#include <functional>
#include <iterator>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"

namespace attnd::engine {
namespace {

// Bytes [offset, offset + host.size()) of a transfer.
template <typename Byte>
struct Direct {
  int64_t offset;
  std::span<Byte> host;
};

bool LiesIn(std::span<const std::byte> memory, const std::byte* address) {
  return !std::less<>()(address, memory.data()) &&
         std::less<>()(address, std::to_address(memory.end()));
}

// Each piece takes a copy of its own, so a payload in many small ones is sooner packed.
bool LiesInLargePieces(const absl::Cord& payload, std::span<const std::byte> memory) {
  // Its tensors begin and end anywhere.
  int64_t spare_pieces = 8 + static_cast<int64_t>(payload.size()) / kMinDirectBytes;
  size_t outside = 0;
  for (const std::string_view piece : payload.Chunks()) {
    if (!LiesIn(memory, reinterpret_cast<const std::byte*>(piece.data()))) outside += piece.size();
    if (--spare_pieces < 0 || outside > payload.size() / 4) return false;
  }
  return true;
}

// The long runs of those jobs whose memory `is_pinned`.
std::vector<StridedCopy> PinnedRuns(const StridedCopyList& copies, std::span<Job* const> jobs,
                                    auto is_pinned) {
  if (std::ranges::none_of(jobs, is_pinned)) return {};
  std::vector<StridedCopy> runs = copies.ContiguousRuns(kMinDirectBytes);
  std::erase_if(runs, [&](const StridedCopy& run) {
    return run.buffer >= std::ssize(jobs) || !is_pinned(jobs[run.buffer]);
  });
  return runs;
}

std::vector<Direct<const std::byte>> DirectUploads(const BatchPlan& plan,
                                                   std::span<Job* const> jobs) {
  std::vector<Direct<const std::byte>> copies;
  const auto has_pinned = [](const Job* job) { return !job->pinned.empty(); };
  for (const StridedCopy& run : PinnedRuns(plan.uploads, jobs, has_pinned)) {
    const std::span<const std::byte> pinned = jobs[run.buffer]->pinned;
    // A run may go on from one tensor into the next, which lies elsewhere.
    for (int64_t done = 0; done < run.pitch;) {
      std::span<const std::byte> host = plan.sources[run.buffer].ChunkFrom(run.host_offset + done);
      host = host.first(std::min(std::ssize(host), run.pitch - done));
      if (LiesIn(pinned, host.data())) copies.push_back({run.offset + done, host});
      done += std::ssize(host);
    }
  }
  return copies;
}

// Calls `stage(start, part)` for each part of `transfer` that no direct copy covers.
template <typename Byte>
absl::Status StageTheRest(std::span<std::byte> transfer, const std::vector<Direct<Byte>>& copies,
                          auto stage) {
  int64_t start = 0;
  const auto stage_until = [&](int64_t end) {
    return end > start ? stage(start, transfer.subspan(start, end - start)) : absl::OkStatus();
  };
  for (const Direct<Byte>& copy : copies) {
    ABSL_RETURN_IF_ERROR(stage_until(copy.offset));
    start = copy.offset + std::ssize(copy.host);
  }
  return stage_until(std::ssize(transfer));
}

}  // namespace

void PinPayload(Job& job, const PinnedPool& pool) {
  const auto bytes = static_cast<int64_t>(job.payload.size());
  if (job.cost.direct_bytes == 0) return;
  if (LiesInLargePieces(job.payload, pool.bytes())) {
    job.pinned = pool.bytes();
    return;
  }
  // This thread has just received it, so it copies it faster than a slot could, and holds none up.
  // A larger one has left the caches, and a slot spreads it over several threads.
  const int64_t max_bytes = std::min(int64_t{2} << 20, std::ssize(pool.bytes()) / 64);
  if (bytes > max_bytes || job.cost.direct_bytes <= bytes * 3 / 4) return;
  std::optional<PinnedPool::Buffer> buffer = pool.Take(bytes);
  if (!buffer) return;
  size_t chunk = 0;
  ByteSource(job.payload).Read(0, buffer->bytes, chunk, Reader::kDevice);
  job.payload = std::move(buffer->cord);
  job.pinned = buffer->bytes;
}

absl::Status UploadInputs(const BatchPlan& plan, std::span<Job* const> jobs, Slot& slot,
                          Reader reader) {
  const std::vector<Direct<const std::byte>> copies = DirectUploads(plan, jobs);
  // These go first, because each waits for what the slot has queued.
  ABSL_RETURN_IF_ERROR(StageTheRest(plan.input, copies, [&](int64_t start, auto part) {
    return slot.Upload(part, [&](int64_t offset, std::span<std::byte> piece) {
      plan.uploads.Pack(plan.sources, start + offset, piece, reader);
    });
  }));
  for (const auto& [offset, host] : copies) {
    ABSL_RETURN_IF_ERROR(slot.UploadPinned(plan.input.subspan(offset, host.size()), host.data()));
  }
  return absl::OkStatus();
}

absl::Status DownloadOutputs(const BatchPlan& plan, std::span<Job* const> jobs, Slot& slot) {
  std::vector<std::span<std::byte>> replies;
  for (const Job* job : jobs) replies.push_back(job->reply_bytes);
  std::vector<Direct<std::byte>> copies;
  const auto is_pinned = [](const Job* job) { return job->reply_is_pinned; };
  for (const StridedCopy& run : PinnedRuns(plan.downloads, jobs, is_pinned)) {
    const std::span<std::byte> host = replies[run.buffer].subspan(run.host_offset, run.pitch);
    copies.push_back({run.offset, host});
    ABSL_RETURN_IF_ERROR(
        slot.DownloadPinned(plan.output.subspan(run.offset, host.size()), host.data()));
  }
  return StageTheRest(plan.output, copies, [&](int64_t start, auto part) {
    return slot.Download(part, [&](int64_t offset, std::span<const std::byte> piece) {
      plan.downloads.Unpack(start + offset, piece, replies);
    });
  });
}

}  // namespace attnd::engine
