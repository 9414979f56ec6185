#include "server/rpc/shared/region_table.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <iterator>
#include <utility>

#include "absl/log/absl_check.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "kernels/cpu/thread_pool.h"
#include "kernels/integer_math.h"
#include "server/base/errors.h"

namespace attnd::rpc {
namespace {

constexpr size_t kIdBytes = 16;

int64_t WholePages(int64_t bytes) { return RoundUp<int64_t>(bytes, sysconf(_SC_PAGESIZE)); }

// The kernel clears each page when it is first used, which takes one thread a second for a GiB.
void Touch(std::span<std::byte> memory) {
  constexpr int64_t kPartBytes = 8 << 20;
  const auto parts = CeilDiv<int64_t>(std::ssize(memory), kPartBytes);
  const int64_t page_bytes = WholePages(1);
  cpu::ThreadPool threads(static_cast<int>(std::min<int64_t>({parts, 8, cpu::UsableProcessors()})));
  threads.ParallelFor(parts, [&](int64_t part) {
    const int64_t end = std::min<int64_t>(std::ssize(memory), (part + 1) * kPartBytes);
    for (int64_t at = part * kPartBytes; at < end; at += page_bytes) memory[at] = std::byte{0};
  });
}

}  // namespace

RegionTable::Region::Region(std::span<std::byte> memory, uint64_t token,
                            std::shared_ptr<std::atomic<int64_t>> taken)
    : memory(memory), token(token), taken(std::move(taken)) {
  *this->taken += WholePages(std::ssize(memory));
}

RegionTable::Region::~Region() {
  pin.reset();
  // The pages count against this process for as long as anyone has them mapped.
  if (abandoned) madvise(memory.data(), memory.size(), MADV_REMOVE);
  munmap(memory.data(), memory.size());
  *taken -= WholePages(std::ssize(memory));
}

absl::StatusOr<RegionTable::Opened> RegionTable::Open(uint64_t bytes, uint64_t token) {
  const auto size = static_cast<int64_t>(bytes);
  if (bytes == 0 || std::cmp_greater(bytes, budget_) || WholePages(size) > budget_) {
    return Invalid("a region of ", bytes, " bytes was asked for, but it needs from 1 to ", budget_,
                   " (--shared-memory)");
  }
  if (const int64_t taken = *taken_; taken + WholePages(size) > budget_) {
    return absl::ResourceExhaustedError(
        absl::StrCat("a region of ", bytes, " bytes does not fit beside the ", taken,
                     " that are open, within the limit of ", budget_, " (--shared-memory)"));
  }
  // With its pages in place, and sealed: a read past the end of a shrunken file is a SIGBUS.
  Opened opened = {.id = std::string(kIdBytes, 0),
                   .file = Descriptor(memfd_create("attnd", MFD_CLOEXEC | MFD_ALLOW_SEALING))};
  const int file = opened.file.get();
  if (!opened.file.ok() || fallocate(file, 0, 0, size) != 0 ||
      fcntl(file, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    return absl::ErrnoToStatus(errno, "cannot make a region");
  }
  ABSL_PCHECK(getentropy(opened.id.data(), kIdBytes) == 0);
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (start == MAP_FAILED) return absl::ErrnoToStatus(errno, "cannot map a region");
  auto region =
      std::make_shared<Region>(std::span(static_cast<std::byte*>(start), bytes), token, taken_);
  Touch(region->memory);
  ABSL_ASSIGN_OR_RETURN(region->pin, PinForAll(devices_, region->memory));
  const std::scoped_lock lock(mutex_);
  regions_.emplace(opened.id, std::move(region));
  return opened;
}

void RegionTable::Close(std::string_view id) {
  // Unmapped once the lock is gone.
  decltype(regions_)::node_type closed;
  const std::scoped_lock lock(mutex_);
  closed = regions_.extract(id);
  if (closed) closed.mapped()->abandoned = true;
}

absl::StatusOr<std::shared_ptr<const RegionTable::Region>> RegionTable::Find(std::string_view id,
                                                                             uint64_t token) const {
  const std::scoped_lock lock(mutex_);
  const auto found = regions_.find(id);
  if (found != regions_.end() && found->second->token == token) return found->second;
  return absl::NotFoundError(
      "this server has no such region for this caller; is the region closed, or does the "
      "shared memory's socket belong to another server than the address?");
}

}  // namespace attnd::rpc
