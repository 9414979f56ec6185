// Several servers on one folder. Whole calls of one are put between the store calls of another.
#include <functional>
#include <random>

#include "tests/contexts/node.h"

namespace attnd::contexts {
namespace {

class InterruptedStore final : public ObjectStore {
 public:
  explicit InterruptedStore(const Path& folder)
      : store_(OpenFolder(folder, std::make_shared<QuickFiles>())) {}

  absl::Status Put(std::string_view key, Producer from) override { return Next().Put(key, from); }
  absl::Status PutIfAbsent(std::string_view key, Producer from) override {
    return Next().PutIfAbsent(key, from);
  }
  absl::Status Delete(std::string_view key) override { return Next().Delete(key); }
  absl::Status Sync(std::string_view folder) override { return Next().Sync(folder); }
  absl::StatusOr<int64_t> Get(std::string_view key, int64_t at, std::span<std::byte> to) override {
    return Next().Get(key, at, to);
  }
  absl::StatusOr<std::vector<Object>> List(std::string_view folder) override {
    return Next().List(folder);
  }
  std::string Version(std::string_view folder) override { return store_->Version(folder); }
  absl::Status Mark(std::string_view name) override { return Next().Mark(name); }
  absl::Status Unmark(std::string_view name) override { return Next().Unmark(name); }
  absl::StatusOr<std::vector<std::string>> ListMarks() override { return Next().ListMarks(); }
  std::string Locate(std::string_view key) const override { return store_->Locate(key); }

  std::function<void()> before_each;

 private:
  ObjectStore& Next() {
    if (before_each) before_each();
    return *store_;
  }

  std::shared_ptr<ObjectStore> store_;
};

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
  const auto change_hands = [&] {
    if (cache.empty()) {
      cache = other->Open("a").value().cache.id;
      EXPECT_THAT(other->Delete("a"), IsOk());
    } else {
      EXPECT_THAT(other->Save(cache, "a", prompt), IsOk());
      other->Close(std::exchange(cache, ""));
      EXPECT_THAT(other->contexts.Tidy(), IsOk());
    }
  };
  std::mt19937 random(1);
  store->before_each = [&] {
    if (random() % 4 != 0) change_hands();
  };
  for (int round = 0; round < 60 && !HasFailure(); ++round) {
    ASSERT_THAT(node->contexts.Tidy(), IsOk());
    ASSERT_THAT(cache.empty() ? other->Opens("a", prompt) : other->Holds(cache, prompt), IsOk());
  }
  store->before_each = nullptr;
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
