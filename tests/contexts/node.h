// A server's caches and saved contexts, without its engine and its network. The bytes of a cache
// are a function of its tokens, so any process can tell whether they are right.
#ifndef ATTND_TESTS_CONTEXTS_NODE_H_
#define ATTND_TESTS_CONTEXTS_NODE_H_

#include <gmock/gmock.h>

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "server/contexts/contexts.h"
#include "server/contexts/folder.h"
#include "tests/support/temporary_folder.h"

namespace attnd::contexts {

using Ids = std::vector<int32_t>;
using Path = std::filesystem::path;
using testing::FilesIn;
using testing::TemporaryFolder;

// `count` ids from `first` on, after `start`.
Ids Counting(int32_t first, int32_t count, Ids start = {});

// Layers 0 and 1 keep all keys. The others add layer 2.
enum class Model : uint8_t { kKeys, kHybrid, kWindow };
inline constexpr int32_t kWindowTokens = 70;
inline constexpr int64_t kKeyPageBytes = 6144;
// What pages hold where they have no token.
inline constexpr char kGarbage = '\xEE';

// Syncs nothing, for tests in which the power stays on.
class QuickFiles : public FileSystem {
 public:
  int Sync(int /*file*/) override { return 0; }
};

class Node {
 public:
  explicit Node(std::shared_ptr<ObjectStore> store, const Quota& quota = {});
  explicit Node(const Path& folder, const Quota& quota = {})
      : Node(OpenFolder(folder, std::make_shared<QuickFiles>()), quota) {}

  // These return a cache's id. A fork shares the full pages of its parent, whose ids it starts
  // with.
  std::string Make(const Ids& ids, Model model = Model::kKeys);
  std::string Fork(std::string_view parent, const Ids& ids, Model model = Model::kKeys);
  void Close(std::string_view cache);

  absl::Status Save(std::string_view cache, std::string_view name, const Ids& ids,
                    bool replace = false);
  // Of a new cache, which is then closed.
  absl::Status SaveNew(std::string_view name, const Ids& ids, Model model = Model::kKeys,
                       bool replace = false);
  absl::StatusOr<Opened> Open(std::string_view name) { return contexts.Open(user, name); }
  absl::Status Delete(std::string_view name) { return contexts.Delete(user, name); }
  // The length of the match, whose pages it checks.
  int32_t Match(const Ids& ids, std::string_view model = "m");
  std::vector<std::string> Names();

  // UNKNOWN if it holds something else.
  absl::Status Holds(std::string_view cache, const Ids& ids);
  absl::Status Opens(std::string_view name, const Ids& ids);
  std::vector<store::PageRef> Pages(std::string_view cache, int32_t layer = 0);

  User user;
  const std::vector<std::unique_ptr<Device>> devices;
  store::CacheStore caches;
  Contexts contexts;
};

// That a sweep by a new server leaves exactly the blobs that manifests name, and nothing else.
::testing::AssertionResult IsSweptClean(const Path& folder);

inline ::testing::Matcher<absl::Status> IsOk() { return ::testing::Eq(absl::OkStatus()); }
::testing::Matcher<absl::Status> Is(absl::StatusCode code, const std::string& words = "");

std::string ReadFile(const Path& path);
void WriteFile(const Path& path, std::string_view bytes);

}  // namespace attnd::contexts

#endif  // ATTND_TESTS_CONTEXTS_NODE_H_
