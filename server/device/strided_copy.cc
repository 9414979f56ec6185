#include "server/device/strided_copy.h"

#include <algorithm>
#include <cstring>
#include <iterator>

#include "absl/log/absl_check.h"

namespace attnd {
namespace {

// The part of one run that lies in a piece: `bytes` of data and then `padding`.
struct Stretch {
  int32_t buffer;
  int64_t host_offset;
  int64_t piece_offset;
  int64_t bytes;
  int64_t padding;
};

bool Continues(const StridedCopy& last, const StridedCopy& next) {
  return last.group_size == 1 && next.group_size == 1 && last.buffer == next.buffer &&
         last.run_bytes == next.run_bytes && last.pitch == next.pitch &&
         last.group_stride == next.group_stride && last.end() == next.offset &&
         last.host_offset + last.runs * last.group_stride == next.host_offset;
}

StridedCopy AsOneRunIfContiguous(StridedCopy copy) {
  if (copy.group_size == 1 && copy.group_stride == copy.pitch && copy.run_bytes == copy.pitch) {
    copy.run_bytes = copy.pitch = copy.runs * copy.pitch;
    copy.runs = 1;
  }
  return copy;
}

template <typename Visit>
void ForEachStretch(std::span<const StridedCopy> copies, int64_t begin, int64_t end, Visit visit) {
  for (auto it = std::ranges::upper_bound(copies, begin, {}, &StridedCopy::end);
       it != copies.end() && it->offset < end; ++it) {
    const StridedCopy copy = AsOneRunIfContiguous(*it);
    const int64_t stop = std::min(end, copy.end());
    int64_t at = std::max(begin, copy.offset);
    const int64_t first_run = (at - copy.offset) / copy.pitch;
    int64_t skipped = (at - copy.offset) % copy.pitch;
    int64_t group = first_run / copy.group_size;
    int64_t member = first_run % copy.group_size;
    while (at < stop) {
      const int64_t length = std::min(copy.pitch - skipped, stop - at);
      const int64_t bytes = std::clamp<int64_t>(copy.run_bytes - skipped, 0, length);
      const int64_t run = copy.host_offset + group * copy.group_stride + member * copy.run_stride;
      visit(Stretch{copy.buffer, run + skipped, at - begin, bytes, length - bytes});
      at += length;
      skipped = 0;
      if (++member == copy.group_size) {
        member = 0;
        ++group;
      }
    }
  }
}

}  // namespace

void StridedCopyList::Add(StridedCopy copy) {
  if (copy.runs == 0 || copy.pitch == 0) return;
  ABSL_CHECK(copies_.empty() || copies_.back().end() <= copy.offset);
  const bool evenly_strided =
      copy.runs == copy.group_size || copy.group_size * copy.run_stride == copy.group_stride;
  if (copy.group_size > 1 && evenly_strided) {
    copy.group_size = 1;
    copy.group_stride = copy.run_stride;
  }
  if (!copies_.empty() && Continues(copies_.back(), copy)) {
    copies_.back().runs += copy.runs;
  } else {
    copies_.push_back(copy);
  }
}

void StridedCopyList::Pack(std::span<const ByteSource> buffers, int64_t offset,
                           std::span<std::byte> piece, Reader reader) const {
  size_t chunk = 0;
  ForEachStretch(copies_, offset, offset + std::ssize(piece), [&](const Stretch& stretch) {
    buffers[stretch.buffer].Read(stretch.host_offset,
                                 piece.subspan(stretch.piece_offset, stretch.bytes), chunk, reader);
    std::ranges::fill(piece.subspan(stretch.piece_offset + stretch.bytes, stretch.padding),
                      std::byte{0});
  });
}

std::vector<StridedCopy> StridedCopyList::ContiguousRuns(int64_t bytes) const {
  std::vector<StridedCopy> runs;
  for (const StridedCopy& copy : copies_) {
    const StridedCopy run = AsOneRunIfContiguous(copy);
    if (run.runs == 1 && run.run_bytes == run.pitch && run.pitch >= bytes) runs.push_back(run);
  }
  return runs;
}

void StridedCopyList::Unpack(int64_t offset, std::span<const std::byte> piece,
                             std::span<const std::span<std::byte>> buffers) const {
  ForEachStretch(copies_, offset, offset + std::ssize(piece), [&](const Stretch& stretch) {
    if (stretch.bytes == 0) return;
    std::memcpy(&buffers[stretch.buffer][stretch.host_offset], &piece[stretch.piece_offset],
                stretch.bytes);
  });
}

}  // namespace attnd
