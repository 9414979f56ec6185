// Hand-overs whose store fails, and whose servers die, at each point.
#include <functional>
#include <mutex>
#include <optional>

#include "absl/time/clock.h"
#include "server/contexts/family_record.h"
#include "tests/contexts/interrupted_store.h"
#include "tests/contexts/node.h"

namespace attnd::contexts {
namespace {

using ::testing::IsEmpty;
using enum absl::StatusCode;

class HandingOver : public ::testing::Test {
 protected:
  void TearDown() override {
    EXPECT_TRUE(IsSweptClean(data.path()));
    for (const std::string_view folder : kFolders) {
      EXPECT_THAT(FilesIn(data.path() / folder), IsEmpty());
    }
  }

  static int64_t Leave(Node& node, absl::Duration within = absl::Minutes(1)) {
    HandOver& hand_over = node.contexts.hand_over();
    const int64_t sent = hand_over.Leave([](uint64_t) { return ""; }, absl::Now() + within, within);
    hand_over.FinishLeaving();
    return sent;
  }
  static absl::StatusOr<Whereabouts> Resume(Node& node, std::string_view id, uint64_t change = 0) {
    return node.contexts.hand_over().Resume(node.user, id, change);
  }
  std::string HandOverNew() {
    Node node(data.path());
    std::string id = node.Make(prompt, Model::kHybrid);
    EXPECT_EQ(Leave(node), 1);
    return id;
  }

  TemporaryFolder data;
  const Ids prompt = Counting(0, 130);
};

TEST_F(HandingOver, ACacheIsNeverTakenForLostOrTakenTwiceOnItsWay) {
  const auto store = std::make_shared<InterruptedStore>(data.path());
  Node leaving(store);
  Node taker(data.path());
  const std::string id = leaving.Make(prompt, Model::kWindow);
  int moving = 0;
  store->before_each = [&] {
    EXPECT_THAT(taker.contexts.Tidy(), IsOk());
    if (leaving.caches.Describe(id).ok()) return;
    moving += Resume(taker, id).value().moving ? 1 : 0;
  };
  EXPECT_EQ(Leave(leaving), 1);
  store->before_each = nullptr;
  EXPECT_GT(moving, 3);
  EXPECT_THAT(taker.Holds(id, prompt), IsOk());
  EXPECT_THAT(leaving.Holds(id, prompt), Is(kUnavailable, "handed over"));
  Node late(data.path());
  EXPECT_THAT(Resume(late, id).status(), Is(kNotFound, "--advertise"));
}

TEST_F(HandingOver, OfTwoServersOneTakesItAtAnyPoint) {
  for (int point = 0; point < 12; ++point) {
    const std::string id = HandOverNew();
    const auto store = std::make_shared<InterruptedStore>(data.path());
    Node one(store);
    Node other(data.path());
    store->before_each = [&, calls = 0]() mutable {
      if (calls++ == point) Resume(other, id).IgnoreError();
    };
    Resume(one, id).IgnoreError();
    store->before_each = nullptr;
    EXPECT_NE(one.Holds(id, prompt).ok(), other.Holds(id, prompt).ok()) << point;
  }
}

TEST_F(HandingOver, AnyOneFailureOfTheStoreLosesNothing) {
  for (const bool takes_effect : {false, true}) {
    for (int point = 0; point < 14; ++point) {
      const auto store = std::make_shared<InterruptedStore>(data.path());
      Node taker(store);
      const std::string id = HandOverNew();
      store->FailCall(point, takes_effect);
      if (!Resume(taker, id).ok()) {
        ASSERT_THAT(Resume(taker, id).status(), IsOk()) << point;
      }
      store->FailCall(-1, false);
      ASSERT_THAT(taker.contexts.Tidy(), IsOk());
      ASSERT_THAT(taker.Holds(id, prompt), IsOk()) << point;

      store->FailCall(point, takes_effect);
      ASSERT_EQ(Leave(taker), 1) << point;
      Node next(data.path());
      ASSERT_THAT(Resume(next, id).status(), IsOk()) << point;
      ASSERT_THAT(next.Holds(id, prompt), IsOk()) << point;
    }
  }
}

TEST_F(HandingOver, ACacheWhoseTakerDiesDoesNotComeBackAsItWas) {
  const std::string id = HandOverNew();
  const Path manifest = FilesIn(data.path() / kManifestFolder).front();
  const std::string bytes = ReadFile(manifest);
  {
    Node taker(data.path());
    ASSERT_THAT(Resume(taker, id).status(), IsOk());
    // As if it could not be deleted.
    WriteFile(manifest, bytes);
  }
  Node node(data.path());
  EXPECT_THAT(Resume(node, id).status(), Is(kNotFound, "killed"));
  ASSERT_THAT(node.contexts.Tidy(), IsOk());
  EXPECT_THAT(Resume(node, id).status(), Is(kNotFound, "killed"));
}

TEST_F(HandingOver, ACacheThatLacksAChangeIsClosed) {
  const std::string id = HandOverNew();
  Node node(data.path());
  EXPECT_THAT(Resume(node, id, 1).status(), Is(kNotFound, "change 0"));
  EXPECT_THAT(node.Holds(id, prompt), Is(kNotFound));
}

TEST_F(HandingOver, OnlyItsOwnerFindsItAndItIsNoSavedContext) {
  const std::string id = HandOverNew();
  Node node(data.path(), {.contexts = 0});
  EXPECT_THAT(node.Names(), IsEmpty());
  EXPECT_EQ(node.contexts.usage().contexts, 0);
  node.user.owner = "other";
  EXPECT_THAT(Resume(node, id).status(), Is(kNotFound));
  node.user.owner = "";
  EXPECT_THAT(Resume(node, id).status(), IsOk());
}

TEST_F(HandingOver, CachesExpireInTheStoreAsTheyWouldHave) {
  const Node node(data.path());
  const auto store = OpenFolder(data.path(), std::make_shared<QuickFiles>());
  const auto hand_over_at = [&](absl::Duration root_idle, absl::Duration fork_idle) {
    absl::Time now = absl::Now() - root_idle;
    store::CacheStore caches({.cache_idle_seconds = 1e6}, node.devices, [&] { return now; });
    const std::string root = caches.Open({}, {}).value().id;
    const std::string fork = caches.Fork(root).value().id;
    now = absl::Now() - fork_idle;
    EXPECT_TRUE(caches.Describe(fork).ok());
    Contexts contexts(store, caches);
    EXPECT_EQ(contexts.hand_over().Leave([](uint64_t) { return ""; }, absl::InfiniteFuture(), {}),
              2);
    contexts.hand_over().FinishLeaving();
    return std::pair(root, fork);
  };
  const auto [root, fork] = hand_over_at(absl::Minutes(61), absl::Minutes(59));
  const auto [old_root, old_fork] = hand_over_at(absl::Minutes(62), absl::Minutes(61));
  Node taker(data.path());
  ASSERT_THAT(taker.contexts.Tidy(), IsOk());
  EXPECT_EQ(FilesIn(data.path() / kManifestFolder).size(), 1);
  EXPECT_THAT(Resume(taker, old_fork).status(), Is(kNotFound, "expired"));
  EXPECT_THAT(Resume(taker, root).status(), Is(kNotFound, "expired"));
  EXPECT_THAT(Resume(taker, fork).status(), IsOk());
}

TEST_F(HandingOver, AChangeUnderWayIsWaitedFor) {
  Node node(data.path());
  const std::string id = node.Make(prompt);
  auto hold = node.caches.Acquire({.ids = id, .changes = {1}}, store::Access::kChange).value();
  EXPECT_EQ(Leave(node, absl::Milliseconds(20)), 0);
  EXPECT_THAT(node.caches.Fork(id).status(), Is(kUnavailable));
  node.caches.Release(std::move(hold.uses), nullptr);
  EXPECT_EQ(Leave(node), 1);
  Node taker(data.path());
  EXPECT_THAT(Resume(taker, id).status(), IsOk());
}

TEST_F(HandingOver, ARecordThatIsCutShortOrDamagedIsRefusedOrHarmless) {
  Node node(data.path());
  const std::string id = node.Make(prompt, Model::kWindow);
  const FamilyRecord whole = EncodeFamily(node.caches.Freeze(store::FamilyOf(id)).value());
  ASSERT_THAT(DecodeFamily(whole, node.caches.budget()).status(), IsOk());
  for (size_t at = 0; at < whole.bytes.size(); ++at) {
    FamilyRecord record = whole;
    record.bytes[at] ^= std::byte{0x80};
    DecodeFamily(record, node.caches.budget()).IgnoreError();
    record.bytes.resize(at);
    EXPECT_THAT(DecodeFamily(record, node.caches.budget()).status(), Is(kDataLoss));
  }
}

}  // namespace
}  // namespace attnd::contexts
