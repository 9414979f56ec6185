// What contexts share, what limits them, and what damage does.
#include <thread>

#include "tests/contexts/node.h"

namespace attnd::contexts {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::SizeIs;
using enum absl::StatusCode;

class Saving : public ::testing::Test {
 protected:
  int64_t BlobBytes() const {
    int64_t bytes = 0;
    for (const Path& path : FilesIn(data / kBlobFolder)) bytes += file_size(path);
    return bytes;
  }

  static constexpr int64_t kStoredPage = kKeyPageBytes + 8;
  TemporaryFolder temporary;
  const Path data = temporary.path() / "data";
  const Ids prompt = Counting(0, 650);
};

TEST_F(Saving, EveryKindOfLayerAndLengthOpensOnAnotherServer) {
  for (const Model model : {Model::kKeys, Model::kHybrid, Model::kWindow}) {
    for (const int32_t length : {0, 1, 63, 64, 65, 134, 200, 1025}) {
      const Ids ids = Counting(length, length);
      EXPECT_THAT(Node(data).SaveNew("a", ids, model, /*replace=*/true), IsOk());
      EXPECT_THAT(Node(data).Opens("a", ids), IsOk()) << length;
    }
  }
  EXPECT_THAT(Node(data).Open("a")->cache.options.keep, ElementsAre(std::pair(2, kWindowTokens)));
  EXPECT_TRUE(IsSweptClean(data));
}

TEST_F(Saving, RowsWithoutATokenNeverReachTheDisk) {
  ASSERT_THAT(Node(data).SaveNew("a", Counting(0, 100), Model::kWindow), IsOk());
  ASSERT_THAT(FilesIn(data / kBlobFolder), SizeIs(2));
  for (const Path& path : FilesIn(data / kBlobFolder)) {
    EXPECT_EQ(ReadFile(path).find(std::string(8, kGarbage)), std::string::npos);
  }
}

TEST_F(Saving, SavingAShorterForkLeavesItsParentsRowsAlone) {
  Node node(data);
  const std::string parent = node.Make(prompt);
  ASSERT_THAT(node.Save(node.Fork(parent, Counting(0, 70)), "short", Counting(0, 70)), IsOk());
  EXPECT_THAT(node.Holds(parent, prompt), IsOk());
  ASSERT_THAT(node.Save(parent, "long", prompt), IsOk());
  EXPECT_THAT(Node(data).Opens("long", prompt), IsOk());
}

TEST_F(Saving, AForkAddsOnlyItsOwnPagesAndAllShareThemAfterARestart) {
  const Ids longer = Counting(5000, 100, prompt);
  ASSERT_THAT(Node(data).SaveNew("prompt", prompt), IsOk());
  EXPECT_EQ(BlobBytes(), 2 * 11 * kStoredPage);
  {
    Node node(data);
    const std::string fork = node.Fork(node.Open("prompt")->cache.id, longer);
    ASSERT_THAT(node.Save(fork, "longer", longer), IsOk());
    EXPECT_EQ(BlobBytes(), 2 * 13 * kStoredPage);
    EXPECT_EQ(node.Pages(node.Open("longer")->cache.id)[10], node.Pages(fork)[10]);
  }
  Node node(data);
  const auto pages = node.Pages(node.Open("prompt")->cache.id);
  EXPECT_EQ(node.Pages(node.Open("prompt")->cache.id), pages);
  EXPECT_EQ(node.Pages(node.Open("longer")->cache.id)[9], pages[9]);
  EXPECT_EQ(node.contexts.read_bytes(), 0);
  ASSERT_THAT(node.Delete("prompt"), IsOk());
  ASSERT_THAT(node.contexts.Tidy(), IsOk());
  EXPECT_THAT(Node(data).Opens("longer", longer), IsOk());
}

TEST_F(Saving, AConversationThatIsSavedEachTurnKeepsNoOldStateOrWindow) {
  for (const Model model : {Model::kHybrid, Model::kWindow}) {
    Node node(data);
    std::string cache = node.Make({}, model);
    for (int32_t length = 50; length <= 1500; length += 50) {
      const Ids ids = Counting(0, length);
      node.Close(std::exchange(cache, node.Fork(cache, ids, model)));
      ASSERT_THAT(node.Save(cache, "chat", ids, /*replace=*/true), IsOk());
    }
    ASSERT_THAT(node.contexts.Tidy(), IsOk());
    EXPECT_EQ(BlobBytes(), 48 * kStoredPage + (model == Model::kHybrid ? 128 : 2 * kStoredPage));
  }
}

TEST_F(Saving, AFewPagesDoNotKeepALargeBlob) {
  Node node(data);
  const std::string cache = node.Make(prompt);
  ASSERT_THAT(node.Save(cache, "a", prompt), IsOk());
  const std::string start = node.Fork(cache, Counting(0, 64));
  node.Close(cache);
  ASSERT_THAT(node.Save(start, "a", Counting(0, 64), /*replace=*/true), IsOk());
  ASSERT_THAT(node.contexts.Tidy(), IsOk());
  EXPECT_EQ(BlobBytes(), 2 * kStoredPage);
  EXPECT_THAT(node.Holds(start, Counting(0, 64)), IsOk());
}

TEST_F(Saving, ARetryIsNoConflictButAnyOtherSaveIs) {
  const std::string state(100'000, 's');
  SaveRequest request = {.change = 0, .name = "a", .metadata = "x", .client_state = state};
  std::string cache;
  {
    Node node(data);
    request.cache = cache = node.Make(prompt);
    const Summary first = node.contexts.Save({}, request).value();
    EXPECT_EQ(node.contexts.Save({}, request).value().saved_at, first.saved_at);
    const std::string fork = node.Fork(cache, prompt);
    std::vector others(5, request);
    others[0].cache = fork;
    others[1].metadata = "y";
    others[2].client_state.remove_suffix(1);
    others[3].whole_only = true;
    others[4].model = "m";
    for (const SaveRequest& other : others) {
      EXPECT_THAT(node.contexts.Save({}, other).status(), Is(kAlreadyExists, "replace"));
    }
    others[1].change = 1;
    EXPECT_THAT(node.contexts.Save({}, others[1]).status(), Is(kAborted, "change is 1"));
  }
  Node restarted(data);
  EXPECT_THAT(restarted.contexts.Save({}, request).status(), IsOk());
  EXPECT_EQ(restarted.Open("a")->client_state, state);
  request.name = "b";
  EXPECT_THAT(restarted.contexts.Save({}, request).status(), Is(kNotFound, "cache"));
}

TEST_F(Saving, OfServersThatSaveOneNameOneWins) {
  std::array<absl::Status, 4> statuses;
  {
    std::vector<std::jthread> threads;
    threads.reserve(statuses.size());
    for (int32_t i = 0; i < std::ssize(statuses); ++i) {
      threads.emplace_back([&, i] { statuses[i] = Node(data).SaveNew("a", Counting(i, 650)); });
    }
  }
  ASSERT_EQ(std::ranges::count_if(statuses, absl::IsAlreadyExists), 3);
  const auto winner = std::ranges::find(statuses, absl::OkStatus()) - statuses.begin();
  EXPECT_THAT(Node(data).Opens("a", Counting(static_cast<int32_t>(winner), 650)), IsOk());
  EXPECT_TRUE(IsSweptClean(data));
}

TEST_F(Saving, ListingsComeInOrderAPieceAtATime) {
  Node node(data);
  const std::string cache = node.Make({});
  const std::string metadata(kMaxMetadataBytes, 'm');
  std::vector<std::string> names;
  for (int i = 1000; i < 2100; ++i) {
    const SaveRequest request = {
        .cache = cache,
        .name = names.emplace_back(std::to_string(i)),
        .metadata = std::string_view(metadata).substr(0, i < 1040 ? -1 : 0)};
    ASSERT_THAT(node.contexts.Save({}, request).status(), IsOk());
  }
  EXPECT_THAT(node.contexts.List({})->contexts, SizeIs(33));
  EXPECT_THAT(node.contexts.List({}, "1040")->contexts, SizeIs(1000));
  EXPECT_EQ(Node(data).Names(), names);
}

TEST_F(Saving, QuotasCountWhatIsSharedOnceAndEachOwnerApart) {
  Node node(data, {.contexts = 3, .bytes = 30 * kStoredPage});
  const std::string cache = node.Make(prompt);
  EXPECT_THAT(node.Save(cache, "a", prompt), IsOk());
  EXPECT_THAT(node.Save(cache, "b", prompt), IsOk());
  EXPECT_THAT(node.SaveNew("c", prompt), Is(kResourceExhausted, "--max-saved-bytes-per-caller"));
  EXPECT_THAT(node.SaveNew("c", {}), IsOk());
  EXPECT_THAT(node.SaveNew("d", {}), Is(kResourceExhausted, "--max-contexts-per-caller"));
  int64_t bytes = BlobBytes();
  for (const Path& path : FilesIn(data / kManifestFolder)) bytes += file_size(path);
  EXPECT_EQ(node.contexts.List({})->saved_bytes, bytes);
  // A replacement has the room of what it replaces.
  EXPECT_THAT(node.Delete("b"), IsOk());
  EXPECT_THAT(node.SaveNew("a", Counting(1, 650), Model::kKeys, /*replace=*/true), IsOk());
  node.user.owner = "other";
  EXPECT_THAT(node.SaveNew("a", prompt), IsOk());
}

TEST_F(Saving, DeletedContextsThatAreKeptOpenCannotFillTheDisk) {
  Node node(data, {.bytes = 30 * kStoredPage});
  std::string cache;
  for (int i = 0; i < 2; ++i) {
    cache = node.Make(prompt);
    ASSERT_THAT(node.Save(cache, "a", prompt), IsOk());
    ASSERT_THAT(node.Delete("a"), IsOk());
  }
  EXPECT_THAT(node.SaveNew("a", prompt), Is(kResourceExhausted, "close some"));
  node.Close(cache);
  EXPECT_THAT(node.SaveNew("a", prompt), IsOk());
}

TEST_F(Saving, AnyChangedByteOrShortFileIsDataLossForThatContextAlone) {
  const Ids ids = Counting(0, 70);
  const Ids sound = Counting(1000, 70);
  Node node(data);
  const std::string cache = node.Make(ids, Model::kHybrid);
  const SaveRequest request = {
      .cache = cache, .name = "a", .model = "m", .tokens = ids, .client_state = "state"};
  ASSERT_THAT(node.contexts.Save({}, request).status(), IsOk());
  node.Close(cache);
  std::vector<Path> files = FilesIn(data / kBlobFolder);
  files.push_back(FilesIn(data / kManifestFolder).front());
  ASSERT_THAT(node.SaveNew("b", sound), IsOk());

  for (const Path& path : files) {
    const std::string whole = ReadFile(path);
    std::vector<std::string> versions = {"", whole.substr(0, 20), whole.substr(0, whole.size() - 1),
                                         whole + '\0'};
    // Every byte of the small files, and of a blob's checksums.
    for (size_t at = 0; at < whole.size(); at += whole.size() - at > 1300 ? 601 : 1) {
      if (whole.size() > 1300 && whole.size() - at <= 1300) at = std::max(at, whole.size() - 17);
      versions.push_back(whole);
      versions.back()[at] ^= static_cast<char>(1 << at % 8);
    }
    for (const std::string& version : versions) {
      WriteFile(path, version);
      ASSERT_THAT(node.Opens("a", ids), Is(kDataLoss)) << path;
    }
    EXPECT_THAT(node.Opens("b", sound), IsOk());
    EXPECT_EQ(node.Match(ids), 0);
    EXPECT_EQ(node.Match(sound), 70);
    // Nothing of it is swept, so restoring the file mends it.
    ASSERT_THAT(Node(data).contexts.Tidy(), IsOk());
    WriteFile(path, whole);
    EXPECT_THAT(node.Opens("a", ids), IsOk());
  }
}

TEST_F(Saving, AFileInAnothersPlaceIsDamage) {
  ASSERT_THAT(Node(data).SaveNew("a", Counting(0, 64)), IsOk());
  const Path blob = FilesIn(data / kBlobFolder).front();
  const Path manifest = FilesIn(data / kManifestFolder).front();
  ASSERT_THAT(Node(data).SaveNew("b", Counting(1, 64)), IsOk());
  for (const Path& path : {blob, manifest}) {
    for (const Path& other : FilesIn(path.parent_path())) WriteFile(other, ReadFile(path));
    EXPECT_THAT(Node(data).Opens("b", Counting(1, 64)), Is(kDataLoss));
  }
  Node node(data);
  EXPECT_THAT(node.Names(), ElementsAre("a"));
  EXPECT_EQ(node.contexts.usage().damaged, 1);
  EXPECT_THAT(node.SaveNew("b", prompt), Is(kAlreadyExists));
  EXPECT_THAT(node.Delete("b"), IsOk());
  EXPECT_EQ(node.contexts.usage().damaged, 0);
}

TEST_F(Saving, ASaveNamesNoBlobThatIsGone) {
  Node node(data);
  ASSERT_THAT(node.SaveNew("a", prompt), IsOk());
  const std::string cache = node.Open("a")->cache.id;
  remove_all(data);
  EXPECT_THAT(node.Save(cache, "b", prompt), Is(kDataLoss, "missing"));
  EXPECT_THAT(node.Names(), IsEmpty());
  EXPECT_THAT(node.SaveNew("b", prompt), IsOk());
  EXPECT_THAT(Node(data).Opens("b", prompt), IsOk());
}

TEST_F(Saving, AFolderThatCannotBeWrittenStillOpens) {
  class ReadOnly : public QuickFiles {
    int Create(const std::string& /*path*/) override {
      errno = EROFS;
      return -1;
    }
  };
  ASSERT_THAT(Node(data).SaveNew("a", prompt), IsOk());
  Node node(OpenFolder(data, std::make_shared<ReadOnly>()));
  EXPECT_THAT(node.Opens("a", prompt), IsOk());
  EXPECT_THAT(node.SaveNew("b", prompt), Is(kFailedPrecondition, "Read-only file system"));
}

}  // namespace
}  // namespace attnd::contexts
