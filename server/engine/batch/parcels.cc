#include "server/engine/batch/parcels.h"

#include <algorithm>
#include <cstring>
#include <iterator>

#include "absl/log/absl_check.h"

namespace attnd::engine {
namespace {

// The part of one run that lies in a piece: `bytes` of data and then `padding`.
struct Stretch {
  int32_t buffer;
  int64_t host_offset;
  int64_t piece_offset;
  int64_t bytes;
  int64_t padding;
};

bool Continues(const Parcel& last, const Parcel& next) {
  return last.group_size == 1 && next.group_size == 1 && last.buffer == next.buffer &&
         last.run_bytes == next.run_bytes && last.pitch == next.pitch &&
         last.group_stride == next.group_stride && last.end() == next.offset &&
         last.host_offset + last.runs * last.group_stride == next.host_offset;
}

Parcel AsOneRunIfContiguous(Parcel parcel) {
  if (parcel.group_size == 1 && parcel.group_stride == parcel.pitch &&
      parcel.run_bytes == parcel.pitch) {
    parcel.run_bytes = parcel.pitch = parcel.runs * parcel.pitch;
    parcel.runs = 1;
  }
  return parcel;
}

template <typename Visit>
void ForEachStretch(std::span<const Parcel> parcels, int64_t begin, int64_t end, Visit visit) {
  for (auto it = std::ranges::upper_bound(parcels, begin, {}, &Parcel::end);
       it != parcels.end() && it->offset < end; ++it) {
    const Parcel parcel = AsOneRunIfContiguous(*it);
    const int64_t stop = std::min(end, parcel.end());
    int64_t at = std::max(begin, parcel.offset);
    const int64_t first_run = (at - parcel.offset) / parcel.pitch;
    int64_t skipped = (at - parcel.offset) % parcel.pitch;
    int64_t group = first_run / parcel.group_size;
    int64_t member = first_run % parcel.group_size;
    while (at < stop) {
      const int64_t length = std::min(parcel.pitch - skipped, stop - at);
      const int64_t bytes = std::clamp<int64_t>(parcel.run_bytes - skipped, 0, length);
      const int64_t run =
          parcel.host_offset + group * parcel.group_stride + member * parcel.run_stride;
      visit(Stretch{parcel.buffer, run + skipped, at - begin, bytes, length - bytes});
      at += length;
      skipped = 0;
      if (++member == parcel.group_size) {
        member = 0;
        ++group;
      }
    }
  }
}

}  // namespace

void ParcelList::Add(Parcel parcel) {
  if (parcel.runs == 0 || parcel.pitch == 0) return;
  ABSL_CHECK(parcels_.empty() || parcels_.back().end() <= parcel.offset);
  const bool evenly_strided = parcel.runs == parcel.group_size ||
                              parcel.group_size * parcel.run_stride == parcel.group_stride;
  if (parcel.group_size > 1 && evenly_strided) {
    parcel.group_size = 1;
    parcel.group_stride = parcel.run_stride;
  }
  if (!parcels_.empty() && Continues(parcels_.back(), parcel)) {
    parcels_.back().runs += parcel.runs;
  } else {
    parcels_.push_back(parcel);
  }
}

void ParcelList::Pack(std::span<const ByteSource> buffers, int64_t offset,
                      std::span<std::byte> piece, Reader reader) const {
  size_t chunk = 0;
  ForEachStretch(parcels_, offset, offset + std::ssize(piece), [&](const Stretch& stretch) {
    buffers[stretch.buffer].Read(stretch.host_offset,
                                 piece.subspan(stretch.piece_offset, stretch.bytes), chunk, reader);
    std::ranges::fill(piece.subspan(stretch.piece_offset + stretch.bytes, stretch.padding),
                      std::byte{0});
  });
}

std::vector<Parcel> ParcelList::ContiguousRuns(int64_t bytes) const {
  std::vector<Parcel> runs;
  for (const Parcel& parcel : parcels_) {
    const Parcel run = AsOneRunIfContiguous(parcel);
    if (run.runs == 1 && run.run_bytes == run.pitch && run.pitch >= bytes) runs.push_back(run);
  }
  return runs;
}

void ParcelList::Unpack(int64_t offset, std::span<const std::byte> piece,
                        std::span<const std::span<std::byte>> buffers) const {
  ForEachStretch(parcels_, offset, offset + std::ssize(piece), [&](const Stretch& stretch) {
    if (stretch.bytes == 0) return;
    std::memcpy(&buffers[stretch.buffer][stretch.host_offset], &piece[stretch.piece_offset],
                stretch.bytes);
  });
}

}  // namespace attnd::engine
