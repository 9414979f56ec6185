#include <algorithm>
#include <map>
#include <random>

#include "absl/time/clock.h"
#include "server/contexts/token_chain.h"
#include "tests/contexts/node.h"

namespace attnd::contexts {
namespace {

struct KnownSequence : PrefixTree::Sequence {
  Ids ids;
};

TEST(PrefixTree, AgreesWithComparingAgainstEverySequence) {
  std::mt19937 random(1);
  std::list<KnownSequence> all;
  const auto read = [](const PrefixTree::Sequence& sequence, int32_t block) {
    const Ids& ids = static_cast<const KnownSequence&>(sequence).ids;
    return Ids(ids.begin() + block * kBlockTokens,
               ids.begin() + std::min(sequence.length, (block + 1) * kBlockTokens));
  };
  // Part of another, often cut at or beside the end of a block, and then a few more ids.
  const auto draw = [&] {
    Ids ids = all.empty() ? Ids() : std::next(all.begin(), random() % all.size())->ids;
    const std::array<size_t, 4> cuts = {ids.size(), random() % (ids.size() + 1), random() % 4,
                                        kBlockTokens * (1 + random() % 2) - 1 + random() % 3};
    ids.resize(cuts[random() % cuts.size()]);
    for (size_t more = random() % 3; more > 0 || ids.empty(); more -= more > 0 ? 1 : 0) {
      ids.push_back(static_cast<int32_t>(random() % 3));
    }
    return ids;
  };
  const auto shared = [](const Ids& a, const Ids& b) {
    return static_cast<int32_t>(std::ranges::mismatch(a, b).in1 - a.begin());
  };
  PrefixTree tree;
  for (int step = 0; step < 1500; ++step) {
    if (all.size() > 10 + random() % 40) {
      const auto gone = std::next(all.begin(), random() % all.size());
      tree.Remove(*gone);
      all.erase(gone);
    } else {
      const Ids ids = draw();
      all.push_back({{static_cast<int32_t>(ids.size()), ChainOf(ids)}, ids});
      tree.Insert(all.back(), read);
      ASSERT_NE(all.back().node, nullptr);
    }
    const Ids asked = draw();
    for (const bool whole : {false, true}) {
      const auto usable = [&](const KnownSequence& known) {
        const int32_t length = shared(asked, known.ids);
        return whole && length < known.length ? 0 : length;
      };
      int32_t best = 0;
      for (const KnownSequence& known : all) best = std::max(best, usable(known));
      const PrefixTree::Match match = tree.Find(asked, ChainOf(asked), whole, read);
      ASSERT_EQ(match.length, best) << "step " << step;
      ASSERT_TRUE(best == 0 || usable(static_cast<KnownSequence&>(*match.sequence)) == best);
    }
  }
  for (KnownSequence& known : all) tree.Remove(known);
  EXPECT_TRUE(tree.empty());
}

class Prefixes : public ::testing::Test {
 protected:
  TemporaryFolder data;
  Node node{data.path()};
};

TEST_F(Prefixes, KeysAreCutAnywhere) {
  ASSERT_THAT(node.SaveNew("a", Counting(0, 1100)), IsOk());
  for (const int32_t length : {0, 1, 60, 64, 1024, 1025, 1100}) {
    EXPECT_EQ(node.Match(Counting(5000, 10, Counting(0, length))), length);
    EXPECT_EQ(node.Match(Counting(0, length)), length);
  }
  const Ids ids = Counting(0, 1100);
  for (const auto& [leave, length] : {std::pair(1, 1099), std::pair(2000, 0)}) {
    EXPECT_EQ(node.contexts.OpenPrefix({}, {"m", ids, static_cast<uint32_t>(leave)})->length,
              length);
  }
}

TEST_F(Prefixes, AStateOrFreedKeysMatchOnlyWhole) {
  for (const Model model : {Model::kHybrid, Model::kWindow}) {
    ASSERT_THAT(node.SaveNew("a", Counting(0, 100), model, /*replace=*/true), IsOk());
    EXPECT_EQ(node.Match(Counting(5000, 100, Counting(0, 60))), 0);
    EXPECT_EQ(node.Match(Counting(0, 99)), 0);
    EXPECT_EQ(node.Match(Counting(0, 150)), 100);
  }
  // This window has freed nothing yet.
  ASSERT_THAT(node.SaveNew("b", Counting(0, 65), Model::kWindow), IsOk());
  EXPECT_EQ(node.Match(Counting(0, 60)), 60);
  EXPECT_EQ(node.Match(Counting(0, 99)), 65);
  EXPECT_EQ(node.Match(Counting(0, 100)), 100);
}

TEST_F(Prefixes, AnotherModelOrOwnerMatchesNothing) {
  const Ids ids = Counting(0, 100);
  ASSERT_THAT(node.SaveNew("a", ids), IsOk());
  EXPECT_EQ(node.Match(ids, "n"), 0);
  node.user.owner = "other";
  EXPECT_EQ(node.Match(ids), 0);
}

TEST_F(Prefixes, AnIndexThatIsOutOfDateGivesNoWrongMatch) {
  ASSERT_THAT(node.SaveNew("a", Counting(0, 2048)), IsOk());
  ASSERT_THAT(node.SaveNew("b", Counting(0, 1024)), IsOk());
  ASSERT_THAT(node.SaveNew("c", Counting(0, 100)), IsOk());
  Node other(data.path());
  const Ids changed = Counting(5000, 2038, Counting(0, 10));
  ASSERT_THAT(other.SaveNew("a", changed, Model::kKeys, /*replace=*/true), IsOk());
  ASSERT_THAT(other.Delete("b"), IsOk());
  EXPECT_EQ(node.Match(Counting(0, 2048)), 100);
  ASSERT_THAT(node.contexts.Tidy(), IsOk());
  EXPECT_EQ(node.Match(changed), 2048);
  EXPECT_EQ(node.contexts.usage().damaged, 0);
}

// Files and folders are known by their times only once those are 2 s old.
TEST_F(Prefixes, AChangeIsNoticedInAFolderThatHasLongBeenStill) {
  ASSERT_THAT(node.SaveNew("a", Counting(0, 100)), IsOk());
  const auto store = OpenFolder(data.path());
  while (store->Version(kManifestFolder).empty()) absl::SleepFor(absl::Milliseconds(50));
  EXPECT_THAT(node.Names(), ::testing::ElementsAre("a"));
  ASSERT_THAT(Node(data.path()).SaveNew("a", Counting(1, 100), Model::kKeys, true), IsOk());
  ASSERT_THAT(node.contexts.Tidy(), IsOk());
  EXPECT_EQ(node.Match(Counting(1, 100)), 100);
}

}  // namespace
}  // namespace attnd::contexts
