// Selecting, and truncating several layers at once. The model test does both at random.
#include <optional>
#include <vector>

#include "tests/contract/cache_contract.h"
#include "tests/support/stored_format.h"

namespace attnd::testing {
namespace {

using absl::StatusCode;

TEST_P(CacheContract, SelectKeepsABranchInEveryLayerAndLeavesAForkAlone) {
  Serve(40);
  PoisonAndScatter();
  Mirrored cache = Open(70);
  HostLayer other_layer;
  const Request more = Draw(70);
  other_layer.Append(more);
  ASSERT_EQ(raw().Call(On({cache.cache}, StoreOnly(more), 3)).status(), absl::OkStatus());
  const Mirrored fork = Fork(cache);

  const std::vector positions = {61, 63, 64, 65, 69};
  const auto request = On({cache.cache}, Selecting(61, positions), std::nullopt);
  // A repeat would be refused if it ran again, as position 69 is then gone.
  for (int attempt = 0; attempt < 2; ++attempt)
    ASSERT_EQ(raw().Call(request).status(), absl::OkStatus());
  Select(cache.host, 61, positions);
  Select(other_layer, 61, positions);
  EXPECT_EQ(cache.host.length(), 66);
  EXPECT_TRUE(IsIntact(cache));
  EXPECT_TRUE(Holds(raw().Read(*cache.cache, 3), other_layer));
  EXPECT_TRUE(IsIntact(fork));
  EXPECT_TRUE(StepIsRight({&cache}, Draw(1)));

  ASSERT_EQ(raw().Close(*fork.cache), absl::OkStatus());
  EXPECT_EQ(UsedPages(), 4);
}

TEST_P(CacheContract, SelectChangesAllOfItsCachesOrNone) {
  Serve(20);
  Mirrored a = Open(10);
  Mirrored b = Open(130);
  v1::SelectCacheRequest request;
  Assign(request.mutable_starts(), {8, 2});
  Assign(request.mutable_counts(), {1, 2});
  Assign(request.mutable_positions(), {9, 100, 130});
  EXPECT_TRUE(FailsWith(raw().Call(On({a.cache, b.cache}, request)).status(),
                        StatusCode::kFailedPrecondition, {"caches[1]", "position 130"}));
  EXPECT_TRUE(IsIntact(a));

  request.set_positions(2, 129);
  ASSERT_EQ(raw().Call(On({a.cache, b.cache}, request)).status(), absl::OkStatus());
  Select(a.host, 8, std::vector{9});
  Select(b.host, 2, std::vector{100, 129});
  EXPECT_TRUE(IsIntact(a));
  EXPECT_TRUE(IsIntact(b));
  EXPECT_EQ(UsedPages(), 2);
}

TEST_P(CacheContract, SelectRefusesWhatItCannotDoAndChangesNothing) {
  Serve(20);
  const Mirrored cache = Open(100, {{0, 10}});
  ASSERT_EQ(raw().Call(On({cache.cache}, NormalDeltaStep(100, 1), 1)).status(), absl::OkStatus());
  const auto select = [&](const v1::SelectCacheRequest& request, std::optional<int32_t> layer = 0) {
    return raw().Call(On({cache.cache}, request, layer)).status();
  };
  EXPECT_TRUE(FailsWith(select(Selecting(95, {97}), std::nullopt), StatusCode::kFailedPrecondition,
                        {"layer 1", "state"}));
  EXPECT_TRUE(
      FailsWith(select(Selecting(80, {89, 95})), StatusCode::kFailedPrecondition, {"freed", "89"}));
  EXPECT_TRUE(IsInvalid(select(Selecting(95, {0, 2})), {"positions[0]", "first token"}));
  EXPECT_TRUE(IsInvalid(select(Selecting(95, {97, 97})), {"positions[1]", "rise"}));
  EXPECT_TRUE(IsInvalid(select(Selecting(-1, {})), {"starts[0]"}));
  EXPECT_TRUE(IsInvalid(select({}), {"starts has 0"}));
  v1::SelectCacheRequest bad = Selecting(95, {97});
  bad.add_counts(2);
  EXPECT_TRUE(IsInvalid(select(bad), {"counts", "add up to 2"}));
  bad.add_layers(0);
  EXPECT_TRUE(IsInvalid(select(bad), {"layers", "both"}));
  // It keeps every token, and so cuts no state.
  EXPECT_EQ(select(Selecting(98, {98, 99}), std::nullopt), absl::OkStatus());
  EXPECT_TRUE(IsIntact(cache, 90));
}

TEST_P(CacheContract, OneTruncationGivesEachCacheAndLayerItsOwnLength) {
  Serve(20);
  const std::vector caches = {&raw().Open(), &raw().Open()};
  for (const int32_t layer : {0, 1, 5}) {
    const Request tokens = Draw(v1::LAYOUT_PACKED, {0, 0}, {9, 9});
    ASSERT_EQ(raw().Call(On(caches, StoreOnly(tokens), layer)).status(), absl::OkStatus());
  }
  v1::TruncateCacheRequest request;
  Assign(request.mutable_layers(), {0, 2, 5});
  Assign(request.mutable_lengths(), {1, 2, 3, 4, 5});
  EXPECT_TRUE(IsInvalid(raw().Call(On(caches, request, std::nullopt)), {"lengths has 5", "6"}));
  request.add_lengths(6);
  ASSERT_EQ(raw().Call(On(caches, request, std::nullopt)).status(), absl::OkStatus());
  std::vector<int32_t> lengths;
  for (const RawCache* cache : caches) {
    for (const int32_t layer : {0, 1, 5}) lengths.push_back(raw().Layer(*cache, layer).length());
  }
  EXPECT_THAT(lengths, ::testing::ElementsAre(1, 9, 3, 4, 9, 6));
}

}  // namespace
}  // namespace attnd::testing
