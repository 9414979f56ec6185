// A server that writes holds flock on the file run/ID. Its marks are the empty files
// run/ID.mark.NAME, and a put is written as run/ID.put.N before it gets its name. The kernel drops
// the lock however the server ends, so whoever can take it knows that those files are left over.
#include "server/contexts/folder.h"

#include <dirent.h>
#include <sys/file.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <filesystem>
#include <map>
#include <mutex>
#include <optional>
#include <system_error>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "net/descriptor.h"
#include "server/contexts/keys.h"

namespace attnd::contexts {
namespace {

constexpr std::string_view kMarkInfix = ".mark.";
// From this size on, a piece is worth a system call that keeps the disk busy.
constexpr int64_t kLargePieceBytes = 256 << 10;

// Of errno. Callers see this, so it has no path.
absl::Status FileError(std::string_view doing) {
  const int number = errno;
  const std::string message = absl::StrCat(
      "cannot ", doing, " the server's --data folder: ", std::generic_category().message(number));
  switch (number) {
    case ENOSPC:
    case EDQUOT:
    case EFBIG:
      return absl::ResourceExhaustedError(message);
    case EACCES:
    case EPERM:
    case EROFS:
    case ENOENT:
    case ENOTDIR:
    case EOPNOTSUPP:
      return absl::FailedPreconditionError(message);
    // What file systems say of bad sectors and failed checksums.
    case EIO:
    case EBADMSG:
    case EUCLEAN:
      return doing == "read" ? absl::DataLossError(message) : absl::UnavailableError(message);
    default:
      return absl::UnavailableError(message);
  }
}

bool IsMissing() { return errno == ENOENT || errno == ENOTDIR; }

bool IsLinked(const Descriptor& file) {
  struct stat status{};
  return fstat(file.get(), &status) == 0 && status.st_nlink > 0;
}

std::string VersionOf(const struct stat& status) {
  // Inodes are reused, and some file systems keep whole seconds. So a file that has only just
  // changed could change again and look the same.
  const absl::Time changed = absl::TimeFromTimespec(status.st_ctim);
  if (absl::AbsDuration(absl::Now() - changed) < absl::Seconds(2)) return "";
  return absl::StrCat(status.st_ino, " ", status.st_size, " ", absl::ToUnixNanos(changed));
}

// A folder that is not there is empty.
absl::Status ForEachFile(const std::string& path,
                         absl::FunctionRef<void(int folder, const char* name)> visit) {
  DIR* folder = opendir(path.c_str());
  if (folder == nullptr) return IsMissing() ? absl::OkStatus() : FileError("list");
  const absl::Cleanup closing = [folder] { closedir(folder); };
  while (true) {
    errno = 0;
    const dirent* entry = readdir(folder);
    if (entry == nullptr) return errno == 0 ? absl::OkStatus() : FileError("list");
    if (entry->d_name[0] != '.') visit(dirfd(folder), entry->d_name);
  }
}

class Folder final : public ObjectStore {
 public:
  Folder(std::string root, std::shared_ptr<FileSystem> files)
      : root_(std::move(root)), files_(std::move(files)) {}

  ~Folder() override {
    if (!lock_.ok()) return;
    lock_ = Descriptor();
    ListMarks().IgnoreError();
  }

  absl::Status Put(std::string_view key, Producer producer) override {
    return Publish(key, producer, &FileSystem::Rename);
  }

  absl::Status PutIfAbsent(std::string_view key, Producer producer) override {
    return Publish(key, producer, &FileSystem::Link);
  }

  absl::Status Delete(std::string_view key) override {
    if (files_->Unlink(Locate(key)) == 0) return absl::OkStatus();
    return IsMissing() ? absl::NotFoundError("no such file") : FileError("delete from");
  }

  absl::Status Sync(std::string_view folder) override { return SyncFolder(Locate(folder)); }

  absl::StatusOr<int64_t> Get(std::string_view key, int64_t offset,
                              std::span<std::byte> to) override {
    const Descriptor file(open(Locate(key).c_str(), O_RDONLY | O_CLOEXEC));
    if (!file.ok()) return IsMissing() ? absl::NotFoundError("no such file") : FileError("read");
    struct stat status{};
    if (fstat(file.get(), &status) != 0) return FileError("read");
    while (!to.empty() && offset < status.st_size) {
      const ssize_t count = pread(file.get(), to.data(), to.size(), offset);
      if (count < 0) return FileError("read");
      if (count == 0) return offset;
      to = to.subspan(count);
      offset += count;
    }
    return status.st_size;
  }

  absl::StatusOr<std::vector<Object>> List(std::string_view folder) override {
    std::vector<Object> objects;
    ABSL_RETURN_IF_ERROR(ForEachFile(Locate(folder), [&](int parent, const char* name) {
      struct stat status{};
      objects.push_back({name, fstatat(parent, name, &status, 0) == 0 ? VersionOf(status) : ""});
    }));
    return objects;
  }

  std::string Version(std::string_view folder) override {
    struct stat status{};
    if (stat(Locate(folder).c_str(), &status) == 0) return VersionOf(status);
    return IsMissing() ? "missing" : "";
  }

  absl::StatusOr<int64_t> MarkAll(std::span<const std::string> names) override {
    ABSL_RETURN_IF_ERROR(Join());
    for (const std::string& name : names) {
      const Descriptor file(files_->Create(OwnFile(kMarkInfix, name)));
      if (!file.ok()) return FileError("write to");
    }
    return Term();
  }

  absl::Status UnmarkAll(std::span<const std::string> names) override {
    for (const std::string& name : names) {
      if (files_->Unlink(OwnFile(kMarkInfix, name)) != 0 && !IsMissing()) {
        return FileError("delete from");
      }
    }
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<std::string>> ListMarks() override {
    ABSL_ASSIGN_OR_RETURN(const RunFiles earlier, ListRunFiles());
    std::map<std::string, Descriptor> gone;
    for (const auto& [id, suffixes] : earlier) {
      if (std::optional<Descriptor> lock = LockIfGone(id)) gone.emplace(id, *std::move(lock));
    }
    // A sweep that begins after this listing sees every manifest that those servers wrote.
    ABSL_ASSIGN_OR_RETURN(const RunFiles servers, gone.empty() ? earlier : ListRunFiles());
    std::vector<std::string> marks;
    std::vector<std::string> left_over;
    for (const auto& [id, suffixes] : servers) {
      for (std::string_view name : suffixes) {
        if (!absl::ConsumePrefix(&name, kMarkInfix)) continue;
        (gone.contains(id) ? left_over : marks).emplace_back(name);
      }
    }
    if (std::ranges::count(marks, kSweepMark) > 0) {
      marks.insert(marks.end(), left_over.begin(), left_over.end());
    } else {
      for (const auto& [id, lock] : gone) Clear(id, lock, earlier.at(id));
    }
    return marks;
  }

  std::string Locate(std::string_view key) const override { return absl::StrCat(root_, "/", key); }

 private:
  using Naming = int (FileSystem::*)(const std::string&, const std::string&);
  // From each server's id to the rest of its files' names.
  using RunFiles = std::map<std::string, std::vector<std::string>>;

  std::string LockPath(std::string_view id) const {
    return absl::StrCat(root_, "/", kRunFolder, "/", id);
  }

  std::string OwnFile(std::string_view infix = "", const absl::AlphaNum& name = "") const {
    return absl::StrCat(LockPath(id_), infix, name);
  }

  absl::Status SyncFolder(const std::string& path) {
    const Descriptor folder(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    return folder.ok() && files_->Sync(folder.get()) == 0 ? absl::OkStatus() : FileError("sync");
  }

  absl::Status MakeFolders() {
    std::filesystem::path path;
    for (const std::filesystem::path& part : std::filesystem::path(root_)) {
      const std::string parent = path.empty() ? "." : path;
      path /= part;
      const bool made = access(path.c_str(), F_OK) != 0;
      if (made && files_->MakeFolder(path) != 0 && errno != EEXIST) return FileError("make");
      // A server that made it may have died before it synced, so any that can be synced is.
      if (absl::Status synced = SyncFolder(parent); made && !synced.ok()) return synced;
    }
    for (const std::string_view folder : kFolders) {
      if (files_->MakeFolder(Locate(folder)) != 0 && errno != EEXIST) return FileError("write to");
    }
    return SyncFolder(root_);
  }

  // Takes the lock: at first, and again if the folder has been removed.
  absl::Status Join() {
    const std::scoped_lock lock(mutex_);
    // Another server may also remove the file before it is locked.
    while (!IsLinked(lock_)) {
      ABSL_RETURN_IF_ERROR(MakeFolders());
      Descriptor file(files_->Create(OwnFile()));
      if (!file.ok()) return FileError("write to");
      if (flock(file.get(), LOCK_EX) != 0) return FileError("lock a file in");
      lock_ = std::move(file);
    }
    return absl::OkStatus();
  }

  absl::StatusOr<RunFiles> ListRunFiles() const {
    RunFiles servers;
    ABSL_RETURN_IF_ERROR(ForEachFile(Locate(kRunFolder), [&](int, std::string_view name) {
      const std::string_view id = name.substr(0, name.find('.'));
      if (ParseId(id)) servers[std::string(id)].emplace_back(name.substr(id.size()));
    }));
    return servers;
  }

  std::optional<Descriptor> LockIfGone(std::string_view id) const {
    Descriptor lock(open(LockPath(id).c_str(), O_RDWR | O_CLOEXEC));
    if (lock.ok() ? flock(lock.get(), LOCK_EX | LOCK_NB) != 0 : errno != ENOENT) {
      return std::nullopt;
    }
    return lock;
  }

  void Clear(std::string_view id, const Descriptor& lock, std::span<const std::string> suffixes) {
    for (const std::string& suffix : suffixes) {
      if (!suffix.empty()) files_->Unlink(LockPath(id) + suffix);
    }
    // Else a server that is still joining may have made it again.
    if (IsLinked(lock)) files_->Unlink(LockPath(id));
  }

  absl::Status Fill(const Descriptor& file, Producer producer) {
    for (int64_t offset = 0;;) {
      ABSL_ASSIGN_OR_RETURN(const std::span<const std::byte> piece, producer());
      if (piece.empty()) break;
      for (std::span<const std::byte> rest = piece; !rest.empty();) {
        const ssize_t count = files_->Write(file.get(), rest);
        if (count < 0) return FileError("write to");
        rest = rest.subspan(count);
      }
      // The disk then works while the next piece is made.
      if (std::ssize(piece) >= kLargePieceBytes) {
        sync_file_range(file.get(), offset, std::ssize(piece), SYNC_FILE_RANGE_WRITE);
      }
      offset += std::ssize(piece);
    }
    return files_->Sync(file.get()) == 0 ? absl::OkStatus() : FileError("sync");
  }

  absl::Status Publish(std::string_view key, Producer producer, Naming give_name) {
    ABSL_RETURN_IF_ERROR(Join());
    const std::string path = OwnFile(".put.", ++puts_);
    const absl::Cleanup removing = [&] { files_->Unlink(path); };
    const Descriptor file(files_->Create(path));
    if (!file.ok()) return FileError("write to");
    ABSL_RETURN_IF_ERROR(Fill(file, producer));
    if (((*files_).*give_name)(path, Locate(key)) == 0) return absl::OkStatus();
    return errno == EEXIST ? absl::AlreadyExistsError("the file exists") : FileError("write to");
  }

  const std::string root_;
  const std::shared_ptr<FileSystem> files_;
  const std::string id_ = Hex(RandomId());
  std::atomic<int64_t> puts_ = 0;
  std::mutex mutex_;
  Descriptor lock_;
};

}  // namespace

std::shared_ptr<ObjectStore> OpenFolder(const std::string& root,
                                        std::shared_ptr<FileSystem> files) {
  return std::make_shared<Folder>(root, std::move(files));
}

}  // namespace attnd::contexts
