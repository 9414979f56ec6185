// Several servers on one folder. Whole calls of one are put between the store calls of another.
#include <random>

#include "tests/contexts/interrupted_store.h"
#include "tests/contexts/node.h"

namespace attnd::contexts {
namespace {

class Sweeping : public ::testing::Test {
 protected:
  void TearDown() override {
    node.reset();
    other.reset();
    store.reset();
    EXPECT_TRUE(IsSweptClean(data.path()));
  }

  TemporaryFolder data;
  std::shared_ptr<InterruptedStore> store = std::make_shared<InterruptedStore>(data.path());
  std::optional<Node> node{store};
  std::optional<Node> other{data.path()};
  const Ids prompt = Counting(0, 130);
};

TEST_F(Sweeping, AnOpenCacheThatHasLoadedNothingOutlivesItsContext) {
  ASSERT_THAT(other->SaveNew("a", prompt), IsOk());
  const std::string cache = node->Open("a")->cache.id;
  ASSERT_THAT(other->Delete("a"), IsOk());
  for (Node* sweeper : {&*other, &*node}) ASSERT_THAT(sweeper->contexts.Tidy(), IsOk());
  EXPECT_EQ(node->contexts.read_bytes(), 0);
  EXPECT_THAT(node->Holds(cache, prompt), IsOk());
  node->Close(cache);
  ASSERT_THAT(node->contexts.Tidy(), IsOk());
  EXPECT_THAT(FilesIn(data.path() / kBlobFolder), ::testing::IsEmpty());
}

TEST_F(Sweeping, ASaveIsNotSweptAtAnyPoint) {
  store->before_each = [&] { EXPECT_THAT(other->contexts.Tidy(), IsOk()); };
  ASSERT_THAT(node->SaveNew("a", prompt, Model::kHybrid), IsOk());
  EXPECT_THAT(other->Opens("a", prompt), IsOk());
}

TEST_F(Sweeping, AnOpenGetsTheOldContextOrTheNewAtAnyPoint) {
  const Ids newer = Counting(1, 140);
  for (int point = 0; point < 8; ++point) {
    ASSERT_THAT(other->SaveNew("a", prompt, Model::kKeys, /*replace=*/true), IsOk());
    store->before_each = [&, calls = 0]() mutable {
      if (calls++ != point) return;
      EXPECT_THAT(other->SaveNew("a", newer, Model::kKeys, /*replace=*/true), IsOk());
      EXPECT_THAT(other->contexts.Tidy(), IsOk());
    };
    const Opened opened = node->Open("a").value();
    EXPECT_THAT(node->Holds(opened.cache.id, opened.length == 130 ? prompt : newer), IsOk());
    node->Close(opened.cache.id);
  }
  store->before_each = nullptr;
}

// The blobs pass from a manifest to a hold and back, and are never in both for long.
TEST_F(Sweeping, BlobsThatKeepChangingHandsAreNotMissed) {
  ASSERT_THAT(other->SaveNew("a", prompt), IsOk());
  std::string cache;
  std::mt19937 random(1);
  const auto change_hands = [&] {
    if (cache.empty()) {
      cache = other->Open("a").value().cache.id;
      EXPECT_THAT(other->Delete("a"), IsOk());
    } else {
      EXPECT_THAT(other->Save(cache, "a", prompt), IsOk());
      other->Close(std::exchange(cache, ""));
      // It lets go of them, or it ends.
      if (random() % 2 == 0) {
        EXPECT_THAT(other->contexts.Tidy(), IsOk());
      } else {
        other.emplace(data.path());
      }
    }
  };
  store->before_each = [&] {
    if (random() % 4 != 0) change_hands();
  };
  for (int round = 0; round < 60 && !HasFailure(); ++round) {
    ASSERT_THAT(node->contexts.Tidy(), IsOk());
    ASSERT_THAT(cache.empty() ? other->Opens("a", prompt) : other->Holds(cache, prompt), IsOk());
  }
  store->before_each = nullptr;
}

TEST_F(Sweeping, ADamagedManifestKeepsOnlyTheBlobsThatItMayName) {
  ASSERT_THAT(Node(data.path()).SaveNew("a", prompt), IsOk());
  const Path manifest = FilesIn(data.path() / kManifestFolder).front();
  const std::string whole = ReadFile(manifest);
  const std::vector<Path> its_blobs = FilesIn(data.path() / kBlobFolder);
  WriteFile(manifest, "damage");
  ASSERT_THAT(node->contexts.Tidy(), IsOk());
  ASSERT_THAT(node->SaveNew("b", prompt), IsOk());
  ASSERT_THAT(node->Delete("b"), IsOk());
  ASSERT_THAT(node->contexts.Tidy(), IsOk());
  EXPECT_THAT(FilesIn(data.path() / kBlobFolder), ::testing::UnorderedElementsAreArray(its_blobs));

  // Its replacement has newer blobs, and is damaged before this server has seen it.
  ASSERT_THAT(Node(data.path()).SaveNew("a", Counting(1, 9), Model::kKeys, true), IsOk());
  const std::string newer = ReadFile(manifest);
  WriteFile(manifest, "more damage");
  ASSERT_THAT(node->contexts.Tidy(), IsOk());
  WriteFile(manifest, whole);
  EXPECT_THAT(node->Opens("a", prompt), IsOk());
  WriteFile(manifest, newer);
  EXPECT_THAT(node->Opens("a", Counting(1, 9)), IsOk());
}

TEST_F(Sweeping, AServerThatWasTakenForGoneTrustsNoneOfItsEarlierMarks) {
  const std::string cache = node->Make(prompt);
  ASSERT_THAT(node->Save(cache, "a", prompt), IsOk());
  const size_t blobs = FilesIn(data.path() / kBlobFolder).size();
  ++store->term;
  ASSERT_THAT(node->Save(cache, "b", prompt), IsOk());
  EXPECT_EQ(FilesIn(data.path() / kBlobFolder).size(), 2 * blobs);

  store->before_each = [&] { ++store->term; };
  EXPECT_THAT(node->SaveNew("c", prompt), Is(absl::StatusCode::kUnavailable, "gone"));
  EXPECT_THAT(node->contexts.Tidy(), Is(absl::StatusCode::kUnavailable, "gone"));
  EXPECT_EQ(FilesIn(data.path() / kBlobFolder).size(), 3 * blobs);
  EXPECT_THAT(other->Names(), ::testing::ElementsAre("a", "b"));
}

TEST_F(Sweeping, FilesThatAreNotOursAreLeftAlone) {
  ASSERT_THAT(other->SaveNew("a", prompt), IsOk());
  for (const char* name : {"blobs/photo", "contexts/notes", "run/app.pid"}) {
    WriteFile(data.path() / name, "mine");
    ASSERT_THAT(other->SaveNew("a", prompt, Model::kKeys, /*replace=*/true), IsOk());
    ASSERT_THAT(other->contexts.Tidy(), IsOk());
    EXPECT_THAT(FilesIn(data.path() / kBlobFolder).size(), ::testing::Le(3));
    EXPECT_TRUE(remove(data.path() / name));
  }
}

}  // namespace
}  // namespace attnd::contexts
