// Power cuts, SIGKILL and failing disks, at every system call that changes the folder.
#include <sys/mman.h>
#include <sys/wait.h>

#include <csignal>
#include <functional>
#include <map>
#include <random>

#include "net/descriptor.h"
#include "tests/contexts/node.h"

namespace attnd::contexts {
namespace {

// Asks before each call for an errno with which to fail it, or 0. Writes go in two halves.
class WatchedFiles : public QuickFiles {
 public:
  enum class Call : uint8_t { kWrite, kOther };
  using Watcher = std::function<int(Call)>;

  int MakeFolder(const std::string& path) override {
    return Fails() ? -1 : FileSystem::MakeFolder(path);
  }
  int Create(const std::string& path) override { return Fails() ? -1 : FileSystem::Create(path); }
  ssize_t Write(int file, std::span<const std::byte> bytes) override {
    if (Fails(Call::kWrite)) return -1;
    halves_ = !halves_;
    return FileSystem::Write(file, halves_ ? bytes.first((bytes.size() + 1) / 2) : bytes);
  }
  int Sync(int /*file*/) override { return Fails() ? -1 : 0; }
  int Link(const std::string& from, const std::string& to) override {
    return Fails() ? -1 : FileSystem::Link(from, to);
  }
  int Rename(const std::string& from, const std::string& to) override {
    return Fails() ? -1 : FileSystem::Rename(from, to);
  }
  int Unlink(const std::string& path) override { return Fails() ? -1 : FileSystem::Unlink(path); }

  Watcher watcher;

 private:
  bool Fails(Call call = Call::kOther) const {
    const int error = watcher ? watcher(call) : 0;
    errno = error;
    return error != 0;
  }

  bool halves_ = false;
};

// What each of three names holds, as a number from which its ids follow, or 0 for nothing. It has
// no pointers, so that it can lie in memory that a child shares.
struct Ledger {
  static constexpr int kNames = 3;
  static Ids IdsOf(int32_t version) { return Counting(version, version % 90, Counting(0, 70)); }
  static Model ModelOf(int32_t version) { return static_cast<Model>(version % 3); }

  // One save, replacement or deletion, and then a sweep. A save often shares another's blobs.
  void Change(Node& node, std::mt19937& random) {
    const auto index = static_cast<int32_t>(random() % kNames);
    const std::string name = std::to_string(index);
    const bool exists = acknowledged[index] != 0;
    const int32_t version =
        exists && random() % 3 == 0 ? 0 : 100 + static_cast<int32_t>(random() % 9000);
    attempted[index] = version;
    absl::Status status;
    if (version == 0) {
      status = node.Delete(name);
    } else {
      const Ids start = Counting(0, 64);
      const absl::StatusOr<Opened> parent = node.contexts.OpenPrefix({}, {"m", start});
      const bool forks = parent.ok() && parent->length > 0 && ModelOf(version) == Model::kKeys &&
                         parent->cache.layers.size() == 2;
      const std::string cache =
          node.Fork(forks ? parent->cache.id : "", IdsOf(version), ModelOf(version));
      status = node.Save(cache, name, IdsOf(version), /*replace=*/exists);
      node.Close(cache);
      if (parent.ok()) node.Close(parent->cache.id);
    }
    if (status.ok()) {
      acknowledged[index] = version;
      ++changes;
    } else {
      ++failures;
    }
    node.contexts.Tidy().IgnoreError();
  }

  // Each name must hold what was acknowledged or, whole, what was under way. Returns which.
  std::array<int32_t, kNames> Check(const Path& folder) const {
    Node node(folder);
    std::array<int32_t, kNames> found{};
    std::vector<std::string> names;
    for (int index = 0; index < kNames; ++index) {
      const std::string name = std::to_string(index);
      const auto check = [&](int32_t version) {
        absl::Status status = node.Opens(name, IdsOf(version));
        if (version != 0) return status;
        return absl::IsNotFound(status) ? absl::OkStatus() : absl::UnknownError("it is there");
      };
      const absl::Status status = check(acknowledged[index]);
      found[index] = status.ok() ? acknowledged[index] : attempted[index];
      EXPECT_TRUE(status.ok() || check(attempted[index]).ok()) << name << ": " << status;
      if (found[index] != 0) names.push_back(name);
    }
    EXPECT_EQ(node.Names(), names);
    return found;
  }

  std::array<int32_t, kNames> acknowledged{};
  std::array<int32_t, kNames> attempted{};
  int changes = 0;
  int failures = 0;
};

// Knows what a disk has promised to keep: a file's bytes and a folder's names, as of their last
// sync.
class PowerCutFiles final : public WatchedFiles {
 public:
  int Sync(int file) override {
    WatchedFiles::Sync(file);
    const Path path = std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(file));
    if (!is_directory(path)) {
      bytes_[InodeOf(path)] = ReadFile(path);
    } else if (path.string().starts_with(root.string())) {
      names_[path] = NamesIn(path);
    }
    return 0;
  }

  // Writes what is left of `folder` to `image`. The folder `lucky` has kept its latest names too.
  void Recover(const Path& folder, const Path& image, std::string_view lucky) {
    const bool is_lucky = folder.filename() == lucky && exists(folder);
    for (const auto& [name, inode] : is_lucky ? NamesIn(folder) : names_[folder]) {
      if (name == "run") continue;
      if (is_directory(folder / name)) {
        create_directory(image / name);
        Recover(folder / name, image / name, lucky);
      } else {
        WriteFile(image / name, bytes_[inode]);
      }
    }
  }

  Path root;

 private:
  // It stays open, so that its number is not used again.
  ino_t InodeOf(const Path& path) {
    Descriptor file(open(path.c_str(), O_PATH | O_CLOEXEC));
    struct stat status{};
    fstat(file.get(), &status);
    return open_.try_emplace(status.st_ino, std::move(file)).first->first;
  }

  std::map<Path, ino_t> NamesIn(const Path& folder) {
    std::map<Path, ino_t> names;
    for (const Path& path : FilesIn(folder)) names[path.filename()] = InodeOf(path);
    return names;
  }

  std::map<ino_t, Descriptor> open_;
  std::map<ino_t, std::string> bytes_;
  std::map<Path, std::map<Path, ino_t>> names_;
};

TEST(Crashes, APowerCutAtAnyPointLosesNothingThatWasAcknowledged) {
  const TemporaryFolder disk;
  const auto files = std::make_shared<PowerCutFiles>();
  files->root = disk.path();
  Ledger ledger;
  const auto cut_power = [&](WatchedFiles::Call call) {
    if (call == WatchedFiles::Call::kWrite || ::testing::Test::HasFailure()) return 0;
    for (const std::string_view lucky : {kManifestFolder, kBlobFolder}) {
      const TemporaryFolder image;
      files->Recover(disk.path(), image.path(), lucky);
      ledger.Check(image.path() / "new/data");
    }
    return 0;
  };
  Node node(OpenFolder(disk.path() / "new/data", files));
  files->watcher = cut_power;
  std::mt19937 random(3);
  while (ledger.changes + ledger.failures < 10) {
    ledger.Change(node, random);
    cut_power(WatchedFiles::Call::kOther);
  }
  files->watcher = nullptr;
  EXPECT_EQ(ledger.failures, 0);
}

TEST(Crashes, ASweepDoesNotGetAheadOfADeletionThatAPowerCutCouldUndo) {
  const TemporaryFolder disk;
  const auto files = std::make_shared<PowerCutFiles>();
  files->root = disk.path();
  Node node(OpenFolder(disk.path(), files));
  ASSERT_THAT(node.SaveNew("a", Counting(0, 70)), IsOk());
  // As another server's delete leaves it, until that syncs.
  remove(FilesIn(disk.path() / kManifestFolder).at(0));
  ASSERT_THAT(node.contexts.Tidy(), IsOk());
  ASSERT_THAT(FilesIn(disk.path() / kBlobFolder), ::testing::IsEmpty());
  const TemporaryFolder image;
  files->Recover(disk.path(), image.path(), kBlobFolder);
  EXPECT_THAT(Node(image.path()).Opens("a", Counting(0, 70)), Is(absl::StatusCode::kNotFound));
}

TEST(Crashes, AThousandSigkillsLoseNothingThatWasAcknowledged) {
  const TemporaryFolder data;
  void* shared =
      mmap(nullptr, sizeof(Ledger), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  Ledger& ledger = *new (shared) Ledger;
  for (int kill = 0; kill < ATTND_KILLS && !HasFailure(); ++kill) {
    const pid_t child = fork();
    if (child == 0) {
      std::mt19937 random(kill);
      const auto files = std::make_shared<WatchedFiles>();
      files->watcher = [left = 8 + random() % 70](WatchedFiles::Call) mutable {
        return --left == 0 ? raise(SIGKILL) : 0;
      };
      Node node(OpenFolder(data.path(), files));
      while (ledger.failures == 0) ledger.Change(node, random);
      std::_Exit(1);
    }
    int status = 0;
    ASSERT_EQ(waitpid(child, &status, 0), child);
    ASSERT_TRUE(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL) << "kill " << kill;
    ledger.acknowledged = ledger.attempted = ledger.Check(data.path());
    // Mostly the next child has the leftovers to clear, and may die doing that.
    if (kill % 10 == 9) {
      ASSERT_TRUE(IsSweptClean(data.path())) << "kill " << kill;
    }
  }
  EXPECT_GT(ledger.changes, ATTND_KILLS / 4);
  munmap(shared, sizeof(Ledger));
}

TEST(Crashes, AFailureOfAnyCallLeavesTheOldContextOrTheNewAndARetrySucceeds) {
  const TemporaryFolder data;
  const Ids old_ids = Counting(0, 70);
  const Ids new_ids = Counting(1, 70);
  for (int point = 0, calls = 1; point < calls; ++point) {
    ASSERT_THAT(Node(data.path()).SaveNew("a", old_ids, Model::kKeys, /*replace=*/true), IsOk());
    const auto files = std::make_shared<WatchedFiles>();
    Node node(OpenFolder(data.path(), files));
    const std::string cache = node.Make(new_ids);
    calls = 0;
    files->watcher = [&](WatchedFiles::Call) { return calls++ == point ? EIO : 0; };
    const absl::Status status = node.Save(cache, "a", new_ids, /*replace=*/true);
    files->watcher = nullptr;
    calls += status.ok() ? 0 : 1;
    EXPECT_TRUE(status.ok() || absl::IsUnavailable(status)) << status;
    EXPECT_TRUE(node.Opens("a", new_ids).ok() || (!status.ok() && node.Opens("a", old_ids).ok()));
    EXPECT_THAT(node.Save(cache, "a", new_ids, /*replace=*/true), IsOk());
  }
  EXPECT_TRUE(IsSweptClean(data.path()));
}

TEST(Crashes, AFullDiskRefusesTheSaveAndKeepsNothingOfIt) {
  const TemporaryFolder data;
  const auto files = std::make_shared<WatchedFiles>();
  files->watcher = [&](WatchedFiles::Call call) {
    uintmax_t used = 0;
    for (const auto& entry : std::filesystem::recursive_directory_iterator(data.path())) {
      if (entry.is_regular_file()) used += entry.file_size();
    }
    return call == WatchedFiles::Call::kWrite && used > 42 * kKeyPageBytes ? ENOSPC : 0;
  };
  Node node(OpenFolder(data.path(), files));
  const Ids old_ids = Counting(0, 650);
  const Ids new_ids = Counting(1, 650);
  ASSERT_THAT(node.SaveNew("a", old_ids), IsOk());
  const std::string cache = node.Make(new_ids);
  EXPECT_THAT(node.Save(cache, "a", new_ids, /*replace=*/true),
              Is(absl::StatusCode::kResourceExhausted, "No space left"));
  EXPECT_THAT(FilesIn(data.path() / kBlobFolder), ::testing::SizeIs(2));
  EXPECT_THAT(node.Opens("a", old_ids), IsOk());
  // Nobody need wait for a sweep.
  ASSERT_THAT(node.Delete("a"), IsOk());
  EXPECT_THAT(node.Save(cache, "b", new_ids), IsOk());
}

}  // namespace
}  // namespace attnd::contexts
