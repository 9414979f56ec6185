#include "server/store/spill_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <system_error>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

namespace attnd::store {

SpillFile::~SpillFile() {
  if (descriptor_ >= 0) close(descriptor_);
}

absl::Status SpillFile::Open() {
  const std::scoped_lock lock(opening_);
  if (descriptor_ >= 0) return absl::OkStatus();
  // Not O_TMPFILE, which many containers' file systems lack.
  std::string path = folder_ + "/attnd-spill-XXXXXX";
  const int descriptor = mkostemp(path.data(), O_CLOEXEC);
  if (descriptor < 0) return WriteError(errno);
  unlink(path.c_str());
  descriptor_ = descriptor;
  return absl::OkStatus();
}

absl::Status SpillFile::Write(int64_t offset, std::span<const std::byte> from) {
  ABSL_RETURN_IF_ERROR(Open());
  while (!from.empty()) {
    const ssize_t done = pwrite(descriptor_, from.data(), from.size(), offset);
    if (done < 0 && errno == EINTR) continue;
    if (done < 0) return WriteError(errno);
    from = from.subspan(done);
    offset += done;
  }
  return absl::OkStatus();
}

absl::Status SpillFile::Read(int64_t offset, std::span<std::byte> to) const {
  while (!to.empty()) {
    const ssize_t done = pread(descriptor_, to.data(), to.size(), offset);
    if (done < 0 && errno == EINTR) continue;
    if (done < 0) return Damage("cannot be read: " + std::generic_category().message(errno));
    if (done == 0) return Damage("has been cut short");
    to = to.subspan(done);
    offset += done;
  }
  return absl::OkStatus();
}

absl::Status SpillFile::Damage(std::string_view what) const {
  return absl::DataLossError(absl::StrCat("a cache's pages are lost: the spill file in ", folder_,
                                          " (--spill-folder) ", what));
}

absl::Status SpillFile::WriteError(int error) const {
  return absl::ResourceExhaustedError(
      absl::StrCat("cannot write a spill file in ", folder_,
                   " (--spill-folder): ", std::generic_category().message(error)));
}

}  // namespace attnd::store
