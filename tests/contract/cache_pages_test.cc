// What keep, fork, truncate and a full pool do to a cache's pages.
#include <algorithm>
#include <utility>

#include "tests/contract/cache_contract.h"

namespace attnd::testing {
namespace {

using absl::StatusCode;

Request Windowed(Request step, int32_t left) {
  step.set_window_left(left);
  return step;
}

TEST_P(CacheContract, KeepLetsASequenceOutgrowThePool) {
  Serve(8);
  PoisonAndScatter();
  Mirrored cache = Open(0, {{0, 100}});
  for (int i = 0; i < 24; ++i) {
    EXPECT_TRUE(StepIsRight({&cache}, Windowed(Draw(i % 3 == 0 ? 90 : 1), 100), /*stride=*/3));
    const int32_t length = cache.host.length();
    const int32_t first = std::max(0, length - 100);
    EXPECT_EQ(raw().Layer(*cache.cache).length(), length);
    EXPECT_EQ(raw().Layer(*cache.cache).first_kept(), first);
    EXPECT_EQ(UsedPages(), (length + 63) / 64 - first / 64) << "at length " << length;
    EXPECT_TRUE(IsIntact(cache, first));
  }
}

TEST_P(CacheContract, FreedKeysAreRefusedUnlessAWindowOrMaskHidesThem) {
  Serve(12);
  PoisonAndScatter();
  // Keys 0 to 169 are freed: two pages, and part of one that stays.
  const Mirrored parent = Open(200, {{0, 30}});
  const auto masked = [&](v1::DType mask, int64_t first_visible) {
    Request step = Draw(1);
    *step.mutable_mask() = MaskWhere(mask, {201}, [=](int64_t key) { return key < first_visible; });
    return step;
  };
  std::vector<std::pair<Request, Request>> cases = {
      {Windowed(Draw(1), 31), Windowed(Draw(1), 30)},
      {Draw(40), Windowed(Draw(40), 30)},
      {AttendOnly(Windowed(Draw(1), 30)), AttendOnly(Windowed(Draw(1), 29))}};
  for (const v1::DType mask : kMaskDTypes) cases.emplace_back(masked(mask, 169), masked(mask, 170));
  for (const auto& [refused, accepted] : cases) {
    Mirrored cache = Fork(parent);
    EXPECT_TRUE(FailsWith(Step({&cache}, refused).status(), StatusCode::kFailedPrecondition))
        << Describe(refused);
    EXPECT_TRUE(IsIntact(cache, 170));
    EXPECT_TRUE(StepIsRight({&cache}, accepted));
    ASSERT_EQ(raw().Close(*cache.cache), absl::OkStatus());
  }
}

TEST_P(CacheContract, TruncatingBelowWhatIsKeptLeavesNoKeys) {
  Serve(8);
  PoisonAndScatter();
  Mirrored cache = Open(200, {{0, 30}});
  Truncate(cache, 100);
  EXPECT_EQ(raw().Layer(*cache.cache).length(), 100);
  EXPECT_EQ(raw().Layer(*cache.cache).first_kept(), 100);
  EXPECT_EQ(UsedPages(), 0);
  EXPECT_TRUE(
      FailsWith(Step({&cache}, Windowed(Draw(1), 1)).status(), StatusCode::kFailedPrecondition));
  EXPECT_TRUE(StepIsRight({&cache}, Windowed(Draw(1), 0)));
  EXPECT_TRUE(StepIsRight({&cache}, Windowed(Draw(2), 1)));
}

TEST_P(CacheContract, LayerMayStartAtAnyPosition) {
  Serve(8);
  PoisonAndScatter();
  // Positions count from the first token, but a window and ALiBi see only their differences.
  Mirrored cache = Open();
  const Request stored = Draw(70);
  v1::WriteCacheRequest write = StoreOnly(stored);
  write.set_first_position(100'003);
  ASSERT_EQ(raw().Call(On({cache.cache}, write)).status(), absl::OkStatus());
  cache.host.Append(stored);
  EXPECT_EQ(UsedPages(), 2);
  for (const int32_t tokens : {1, 80}) {
    Request step = Windowed(Draw(tokens), 70);
    Assign(step.mutable_alibi_slopes(), {0.5, 0.25, 0.01F, 0});
    EXPECT_TRUE(StepIsRight({&cache}, step));
  }
  EXPECT_EQ(raw().Layer(*cache.cache).first_kept(), 100'003);
  EXPECT_EQ(raw().Layer(*cache.cache).length(), 100'154);
}

TEST_P(CacheContract, ForkSharesPagesUntilOneIsWritten) {
  Serve(12);
  PoisonAndScatter();
  Mirrored parent = Open(150);
  Mirrored left = Fork(parent);
  Mirrored right = Fork(parent);
  EXPECT_EQ(UsedPages(), 3);
  EXPECT_TRUE(StepIsRight({&left}, AttendOnly(Draw(1))));
  EXPECT_EQ(UsedPages(), 3);

  // Three caches write the same slot of the last page, two of them in one call.
  EXPECT_TRUE(StepIsRight({&left, &right}, Draw(v1::LAYOUT_PACKED, {1, 1}, {1, 2})));
  EXPECT_TRUE(StepIsRight({&parent}, Draw(1)));
  EXPECT_EQ(UsedPages(), 5);

  // After a rollback the next write is in the middle of what the others still read.
  Truncate(left, 70);
  EXPECT_TRUE(StepIsRight({&left}, Draw(3)));
  EXPECT_EQ(UsedPages(), 5);
  EXPECT_TRUE(IsIntact(parent));

  ASSERT_EQ(raw().Close(*parent.cache), absl::OkStatus());
  EXPECT_EQ(UsedPages(), 4);
  EXPECT_TRUE(IsIntact(left));
  EXPECT_TRUE(IsIntact(right));
}

TEST_P(CacheContract, TruncateFreesPagesAndTakesALengthForEachCache) {
  Serve(12);
  Mirrored a = Open(200);
  Mirrored b = Open(100);
  ASSERT_TRUE(raw().Call(On({a.cache}, StoreOnly(Draw(150)), 7)).ok());
  EXPECT_EQ(UsedPages(), 4 + 2 + 3);

  v1::TruncateCacheRequest each;
  Assign(each.mutable_lengths(), {128, 500});
  ASSERT_EQ(raw().Call(On({a.cache, b.cache}, each, 0)).status(), absl::OkStatus());
  a.host.Truncate(128);
  EXPECT_EQ(UsedPages(), 2 + 2 + 3);
  EXPECT_TRUE(IsIntact(a));
  EXPECT_TRUE(IsIntact(b));

  EXPECT_EQ(raw().Truncate(*a.cache, 0, /*layer=*/3), absl::OkStatus());
  EXPECT_EQ(raw().Describe(*a.cache).value().layers_size(), 2);
  Truncate(a, 0);
  EXPECT_EQ(raw().Layer(*a.cache, 7).length(), 0);
  EXPECT_EQ(UsedPages(), 2);
  EXPECT_TRUE(StepIsRight({&a}, AttendOnly(Draw(1))));
  EXPECT_TRUE(StepIsRight({&a}, Draw(2)));
}

TEST_P(CacheContract, ReadTakesAnyRange) {
  Serve(8, {.heads = 3, .key_size = 7, .value_size = 18});
  PoisonAndScatter();
  Mirrored cache = Open(200);
  for (const auto& [first, count] : {std::pair(199, 1), {60, 70}, {64, 64}, {5, 0}}) {
    v1::ReadCacheRequest read;
    read.set_first(first);
    read.set_count(count);
    HostLayer prefix = cache.host;
    prefix.Truncate(first + count);
    EXPECT_TRUE(Holds(raw().Call(On({cache.cache}, read)), prefix, first));
  }
}

TEST_P(CacheContract, FullPoolRefusesTheWholeCallAndEvictsNothing) {
  Serve(4);
  Mirrored a = Open(64);
  Mirrored b = Open(128);
  // Each needs a page, and there is one.
  const Request both = Draw(v1::LAYOUT_PACKED, {1, 1}, {1, 1});
  EXPECT_TRUE(
      FailsWith(Step({&a, &b}, both).status(), StatusCode::kResourceExhausted, {"--cache-memory"}));
  EXPECT_EQ(UsedPages(), 3);
  EXPECT_TRUE(IsIntact(a));
  EXPECT_TRUE(IsIntact(b));

  EXPECT_TRUE(StepIsRight({&a}, Draw(1)));
  // Reading and forking take no page, but writing to a fork does.
  Mirrored fork = Fork(b);
  EXPECT_TRUE(StepIsRight({&fork}, AttendOnly(Draw(1))));
  Truncate(fork, 100);
  EXPECT_TRUE(FailsWith(Step({&fork}, Draw(1)).status(), StatusCode::kResourceExhausted));
  EXPECT_TRUE(IsIntact(b));

  ASSERT_EQ(raw().Close(*a.cache), absl::OkStatus());
  EXPECT_TRUE(StepIsRight({&fork, &b}, both));
}

TEST_P(CacheContract, OneUnfitCacheFailsTheCallForAll) {
  Serve(16);
  Mirrored good = Open(10);
  Mirrored freed = Open(100, {{0, 5}});
  Mirrored other_size = Open();
  ASSERT_TRUE(raw().Call(On({other_size.cache}, NormalStep(1, 1, {.key_size = 8}))).ok());
  Mirrored closed = Open(10);
  ASSERT_EQ(raw().Close(*closed.cache), absl::OkStatus());
  Mirrored stale = Open(10);
  stale.cache->change = 0;

  for (const auto& [unfit, code] : {std::pair(&freed, StatusCode::kFailedPrecondition),
                                    {&other_size, StatusCode::kInvalidArgument},
                                    {&closed, StatusCode::kNotFound},
                                    {&stale, StatusCode::kAborted}}) {
    const double pages = UsedPages();
    EXPECT_TRUE(
        FailsWith(Step({&good, unfit}, Draw(v1::LAYOUT_PACKED, {1, 1}, {70, 1})).status(), code));
    EXPECT_EQ(UsedPages(), pages);
    EXPECT_EQ(raw().Describe(*good.cache).value().change(), 1);
    EXPECT_TRUE(IsIntact(good));
  }
  EXPECT_TRUE(StepIsRight({&good}, Draw(1)));
}

}  // namespace
}  // namespace attnd::testing
