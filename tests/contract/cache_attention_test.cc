// Attention over a cache gives what one call with all the keys would.
#include <algorithm>
#include <deque>
#include <functional>

#include "tests/contract/cache_contract.h"

namespace attnd::testing {
namespace {

using Option = std::function<void(Request&, int64_t queries, int64_t keys)>;

// Each option by itself, and then all at once.
std::vector<Option> EveryOption(int64_t heads) {
  const auto by_head = [=](float first, float step) {
    std::vector<float> values(heads);
    for (int64_t h = 0; h < heads; ++h) values[h] = first + step * static_cast<float>(h % 4);
    return values;
  };
  std::vector<Option> options = {
      [](Request& r, int64_t, int64_t) { r.set_causal(false), r.set_return_lse(false); },
      [](Request& r, int64_t, int64_t keys) { r.set_window_left(keys / 2 + 5); },
      [](Request& r, int64_t, int64_t) { r.set_causal(false), r.set_window_right(1); },
      [](Request& r, int64_t queries, int64_t keys) { r.add_q_offsets(keys - queries - 7); },
      [](Request& r, int64_t, int64_t) { r.set_scale(0.05F); },
      [](Request& r, int64_t, int64_t) { r.set_softcap(2); },
      [=](Request& r, int64_t, int64_t) { Assign(r.mutable_sinks(), by_head(-1, 1.5F)); },
      [=](Request& r, int64_t, int64_t) { Assign(r.mutable_alibi_slopes(), by_head(0, 0.01F)); },
      [](Request& r, int64_t, int64_t keys) {
        *r.mutable_mask() = RandomMask(v1::DTYPE_BOOL, {keys});
      },
      [=](Request& r, int64_t queries, int64_t keys) {
        *r.mutable_mask() = RandomMask(v1::DTYPE_FLOAT32, {heads, queries, keys});
        r.set_max_bias(8);
      }};
  options.emplace_back([each = options](Request& request, int64_t queries, int64_t keys) {
    for (const Option& option : each) option(request, queries, keys);
    request.set_return_lse(true);
  });
  return options;
}

TEST_P(CacheContract, StepAppendsAndThenAttendsToTheWholeLayer) {
  Serve(4);
  RawCache& cache = raw().Open();
  // Equal scores, so the query averages the values so far: 0 1 2 3, then 0 1 2 3 0 1.
  for (const auto& [keys, mean] : {std::pair(4, 1.5), {2, 7.0 / 6}}) {
    const Answer answer = raw().Call(On({&cache}, FlatRequest(dtype(), 1, keys)));
    ASSERT_EQ(answer.status(), absl::OkStatus());
    ExpectNear("out", answer->out(), {mean}, Tolerance(dtype()));
    EXPECT_EQ(answer->stats().device(), device().name());
  }
  EXPECT_EQ(raw().Layer(cache).length(), 6);
}

TEST_P(CacheContract, TokenByTokenDecodeEqualsOneShot) {
  constexpr int32_t kTokens = 140;
  Serve(16);
  PoisonAndScatter();
  const Request whole = Draw(kTokens);
  RawCache& cache = raw().Open();
  v1::AttentionReply joined;
  for (int32_t token = 0; token < kTokens; ++token) {
    Request step = Draw(1);
    *step.mutable_q() = Rows(whole.q(), token, 1);
    *step.mutable_k() = Rows(whole.k(), token, 1);
    *step.mutable_v() = Rows(whole.v(), token, 1);
    const Answer answer = raw().Call(On({&cache}, step));
    ASSERT_EQ(answer.status(), absl::OkStatus());
    AppendRows(*joined.mutable_out(), answer->out());
    AppendRows(*joined.mutable_lse(), answer->lse());
  }
  EXPECT_TRUE(MatchesReference(whole, joined));
}

TEST_P(CacheContract, EveryOptionWorksOnShortAndLongContexts) {
  Serve(32, {.heads = 4, .kv_heads = 2, .key_size = 32});
  PoisonAndScatter();
  // The steps cross the end of a page, and in the second context the end of a split of the keys.
  for (const int32_t context : {62, 1022}) {
    Mirrored cache = Open(context);
    for (const Option& option : EveryOption(4)) {
      for (const int32_t tokens : {1, 3, context < 100 ? 70 : 1}) {
        Request step = Draw(tokens);
        option(step, tokens, cache.host.length() + tokens);
        EXPECT_TRUE(StepIsRight({&cache}, step));
      }
      Request query = AttendOnly(Draw(2));
      option(query, 2, cache.host.length());
      EXPECT_TRUE(StepIsRight({&cache}, query));
      Truncate(cache, context);
    }
  }
}

TEST_P(CacheContract, TreeOfDraftsIsScoredAndThenRolledBack) {
  constexpr int32_t kContext = 125;
  constexpr std::array kParents = {-1, 0, 0, 1, 1, 2, 5};
  constexpr int32_t kDrafts = kParents.size();
  constexpr int32_t kKeys = kContext + kDrafts;
  const auto hidden = [&](int64_t i) {
    const int64_t key = i % kKeys - kContext;
    int64_t ancestor = i / kKeys;
    while (ancestor > key && ancestor >= 0) ancestor = kParents[ancestor];
    return key >= 0 && ancestor != key;
  };
  Serve(8);
  PoisonAndScatter();
  Mirrored cache = Open(kContext);
  for (const v1::DType mask : kMaskDTypes) {
    Request drafts = Draw(kDrafts);
    drafts.set_causal(false);
    *drafts.mutable_mask() = MaskWhere(mask, {kDrafts, kKeys}, hidden);
    EXPECT_TRUE(StepIsRight({&cache}, drafts));
    Truncate(cache, kContext + 2);
    EXPECT_TRUE(StepIsRight({&cache}, Draw(1)));
    Truncate(cache, kContext);
  }
}

TEST_P(CacheContract, OneCallStepsManyCachesInEveryLayout) {
  Serve(48, {.heads = 4, .kv_heads = 2, .key_size = 21, .value_size = 40});
  PoisonAndScatter();
  for (const v1::Layout layout : kLayouts) {
    std::array caches = {Open(), Open(63), Open(64), Open(130), Open()};
    const std::vector<Mirrored*> all = {caches.data(), &caches[1], &caches[2], &caches[3],
                                        &caches[4]};
    // The last cache has a query before it has a key.
    Request ragged = Draw(layout, {3, 1, 0, 20, 1}, {3, 2, 5, 0, 0});
    ragged.set_causal(true);
    EXPECT_TRUE(StepIsRight(all, ragged));

    Request masked = Draw(layout, {1, 2, 1, 1, 2}, {1, 1, 1, 1, 1});
    if (layout == v1::LAYOUT_PACKED) {
      *masked.mutable_masks() = PackMaskList({RandomMask(v1::DTYPE_BOOL, {2, 66}),
                                              RandomMask(v1::DTYPE_FLOAT16, {4, 1, 131})},
                                             {-1, 0, -1, 1, -1})
                                    .value();
    } else {
      *masked.mutable_mask() = RandomMask(dtype(), {5, 1, 2, 131});
    }
    EXPECT_TRUE(StepIsRight(all, masked));

    if (layout != v1::LAYOUT_PACKED) {
      EXPECT_TRUE(StepIsRight(all, Draw(layout, {1, 1, 1, 1, 1}, {4, 4, 2, 4, 0}, true)));
    }
    // A call that changes nothing may name a cache twice.
    EXPECT_TRUE(StepIsRight({all[3], all[0], all[3]}, AttendOnly(Draw(layout, {2, 5, 1}, {}))));
    for (const Mirrored& cache : caches) EXPECT_TRUE(IsIntact(cache));
  }
}

TEST_P(CacheContract, StoreOnlyTakesEveryLayoutAndSkipsPadding) {
  Serve(16, {.heads = 3, .key_size = 5, .value_size = 9});
  for (const v1::Layout layout : kLayouts) {
    std::array caches = {Open(60), Open()};
    Request step = Draw(layout, {0, 0}, {7, 66});
    if (layout != v1::LAYOUT_PACKED) {
      FillTokens(*step.mutable_k(), layout, kNan,
                 [](int64_t batch, int64_t token) { return batch == 0 && token >= 7; });
    }
    ASSERT_EQ(raw().Call(On({caches[0].cache, caches[1].cache}, StoreOnly(step))).status(),
              absl::OkStatus());
    for (int i = 0; i < 2; ++i) {
      caches[i].host.Append(step, i);
      EXPECT_TRUE(IsIntact(caches[i]));
    }
  }
}

TEST_P(CacheContract, LongContextsAndPrefillsAtEveryHeadSize) {
  std::vector<RequestSpec> geometries = {
      {.heads = 2, .kv_heads = 2, .key_size = 64},
      {.heads = 3, .kv_heads = 1, .key_size = 80},
      {.heads = 4, .kv_heads = 1, .key_size = 128},
      {.heads = 2, .kv_heads = 1, .key_size = 256},
      {.heads = 2, .kv_heads = 1, .key_size = 576, .value_size = 512}};
  if (OnGpu()) {
    geometries.insert(geometries.end(),
                      {{.heads = 32, .kv_heads = 8, .key_size = 128},
                       {.heads = 71, .kv_heads = 1, .key_size = 64},
                       {.heads = 6, .kv_heads = 2, .key_size = 192, .value_size = 128},
                       {.heads = 16, .kv_heads = 1, .key_size = 576, .value_size = 512}});
  }
  for (const RequestSpec& geometry : geometries) {
    Serve(56, geometry);
    PoisonAndScatter();
    // The steps end a page, and start the next.
    Mirrored cache = Open(1023);
    EXPECT_TRUE(StepIsRight({&cache}, Draw(1)));
    EXPECT_TRUE(StepIsRight({&cache}, Draw(1)));
    Store(cache, 1022);
    // The first of these queries sees nothing of the last split, which starts at key 2,048.
    EXPECT_TRUE(StepIsRight({&cache}, Draw(3)));

    Mirrored other = Open(5);
    Request windowed = Draw(v1::LAYOUT_PACKED, {1, 1}, {1, 1});
    windowed.set_window_left(1000);
    Assign(windowed.mutable_sinks(), std::vector<float>(geometry.heads, 3));
    EXPECT_TRUE(StepIsRight({&other, &cache}, windowed));

    Truncate(cache, std::min(backend().long_length / 3, 1100));
    EXPECT_TRUE(StepIsRight({&cache}, Draw(OnGpu() ? 300 : 40), /*stride=*/7));
    EXPECT_TRUE(IsIntact(cache));
  }
}

TEST_P(CacheContract, WherePagesLieAndWhatSurroundsThemChangesNoBit) {
  for (const int64_t head_size : {24, 128}) {
    const RequestSpec geometry{.dtype = dtype(), .heads = 2, .kv_heads = 1, .key_size = head_size};
    const std::array steps = {NormalStep(70, 1, geometry), NormalStep(1, 2, geometry),
                              NormalStep(60, 3, geometry)};
    Serve(12, geometry);
    RawCache& clean = raw().Open();
    std::vector<Answer> answers(steps.size());
    for (size_t i = 0; i < steps.size(); ++i) answers[i] = raw().Call(On({&clean}, steps[i]));

    Serve(12, geometry);
    PoisonAndScatter();
    RawCache& dirty = raw().Open();
    for (size_t i = 0; i < steps.size(); ++i) {
      EXPECT_TRUE(SameBits(answers[i], raw().Call(On({&dirty}, steps[i])))) << "step " << i;
      // A rollback leaves its tokens behind in the last page.
      const int32_t length = raw().Layer(dirty).length();
      Request dropped = NormalStep(9, 4, geometry);
      for (v1::Tensor* tensor : {dropped.mutable_k(), dropped.mutable_v()}) {
        FillTokens(*tensor, dropped.layout(), kInf, [](int64_t, int64_t) { return true; });
      }
      ASSERT_EQ(raw().Call(On({&dirty}, StoreOnly(dropped))).status(), absl::OkStatus());
      ASSERT_EQ(raw().Truncate(dirty, length), absl::OkStatus());
    }
  }
}

TEST_P(CacheContract, StepsOfDifferentCallersShareABatchWithTheSameBitsAsAlone) {
  const RequestSpec geometry{.dtype = dtype(), .heads = 4, .kv_heads = 2, .key_size = 64};
  std::deque<RawClient> callers;
  std::vector<Request> steps;
  std::vector<Answer> alone;
  for (const int32_t context : {1, 64, 200, 1100}) {
    RawClient& caller = callers.emplace_back(server().server());
    RawCache& cache = caller.Open();
    ASSERT_TRUE(caller.Call(On({&cache}, StoreOnly(NormalStep(context, 1, geometry)))).ok());
    Request step = NormalStep(1, context, geometry);
    if (context == 200) step.set_window_left(90);
    alone.push_back(caller.Call(On({&caller.Fork(cache)}, step)));
    steps.push_back(On({&cache}, step));
  }
  std::vector<RawCall<v1::AttentionReply>> calls;
  WhileSlotsAreBusy([&] {
    for (size_t i = 0; i < steps.size(); ++i) calls.push_back(callers[i].Start(steps[i]));
    EXPECT_TRUE(server().WaitUntilQueued(std::ssize(steps)));
  });
  for (size_t i = 0; i < steps.size(); ++i) {
    const Answer together = calls[i].answer.get();
    ASSERT_TRUE(SameBits(alone[i], together)) << "caller " << i;
    EXPECT_EQ(together->stats().batch_size(), steps.size());
  }
  for (RawClient& caller : callers) caller.CloseAll();
}

TEST_P(CacheContract, StepsOnNestedForksHaveTheBitsOfStepsThatShareNothing) {
  const RequestSpec geometry{.dtype = dtype(), .heads = 4, .kv_heads = 1, .key_size = 16};
  RawClient caller(server().server());
  // Each stretch of a context is the same wherever it has the same length.
  const auto with = [&](RawCache& cache, const std::vector<int32_t>& stretches) {
    for (const int32_t tokens : stretches) {
      EXPECT_TRUE(caller.Call(On({&cache}, StoreOnly(NormalStep(tokens, tokens, geometry)))).ok());
    }
    return &cache;
  };
  RawCache* root = with(caller.Open(), {2100});
  RawCache* branch = with(caller.Fork(*root), {2150});
  // In an order that has to be changed for the forks to lie side by side.
  const std::vector<RawCache*> forks = {
      with(caller.Fork(*branch), {3}), with(caller.Open(), {2500}),
      with(caller.Fork(*root), {2160}), with(caller.Fork(*branch), {70}),
      with(caller.Fork(*root), {})};
  const std::vector<RawCache*> copies = {
      with(caller.Open(), {2100, 2150, 3}), with(caller.Open(), {2500}),
      with(caller.Open(), {2100, 2160}), with(caller.Open(), {2100, 2150, 70}),
      with(caller.Open(), {2100})};

  RequestSpec all = geometry;
  all.q_lens = all.kv_lens = std::vector<int32_t>(forks.size(), 2);
  Request step = NormalRequest(all);
  step.set_causal(true);
  step.set_return_lse(true);
  step.set_verify(true);
  ASSERT_TRUE(SameBits(caller.Call(On(copies, step)), caller.Call(On(forks, step))));

  // And as requests of their own, each with its own options.
  std::vector<Request> steps;
  std::vector<Answer> alone;
  for (size_t i = 0; i < forks.size(); ++i) {
    step = NormalStep(1, i, geometry);
    step.set_return_lse(i % 2 == 0);
    if (i == 2) step.set_softcap(5);
    for (int head = 0; head < 4 && i == 3; ++head) step.add_sinks(static_cast<float>(head));
    alone.push_back(caller.Call(On({copies[i]}, step)));
    steps.push_back(On({forks[i]}, step));
  }
  std::vector<RawCall<v1::AttentionReply>> calls;
  WhileSlotsAreBusy([&] {
    for (const Request& own : steps) calls.push_back(caller.Start(own));
    EXPECT_TRUE(server().WaitUntilQueued(std::ssize(steps)));
  });
  for (size_t i = 0; i < steps.size(); ++i) {
    const Answer together = calls[i].answer.get();
    ASSERT_TRUE(SameBits(alone[i], together)) << "step " << i;
    EXPECT_EQ(together->stats().batch_size(), steps.size());
  }
  caller.CloseAll();
}

TEST_P(CacheContract, ForksWithWindowsAlibiOrPaddingHaveTheBitsOfStepsThatShareNothing) {
  const RequestSpec geometry{.dtype = dtype(), .heads = 4, .kv_heads = 1, .key_size = 16};
  constexpr int32_t kKeys = 4200;
  RawClient caller(server().server());
  const auto filled = [&] {
    RawCache& cache = caller.Open();
    EXPECT_TRUE(caller.Call(On({&cache}, StoreOnly(NormalStep(kKeys, 1, geometry)))).ok());
    return &cache;
  };
  const std::vector<RawCache*> copies = {filled(), filled(), filled(), filled()};
  const std::vector<RawCache*> forks = {&caller.Fork(*copies[0]), &caller.Fork(*copies[0]),
                                        &caller.Fork(*copies[0]), &caller.Fork(*copies[0])};
  RequestSpec all = geometry;
  all.layout = v1::LAYOUT_BHLD;
  all.q_lens = all.kv_lens = {1, 1, 1, 1};
  const auto padded = [](auto hidden) {
    return [=](Request& r) {
      *r.mutable_mask() = MaskWhere(v1::DTYPE_BOOL, {4, 1, 1, kKeys},
                                    [&](int64_t i) { return hidden(i / kKeys, i % kKeys); });
    };
  };
  const std::vector<std::function<void(Request&)>> options = {
      [](Request& r) { r.set_window_left(4000); },
      [](Request& r) { Assign(r.mutable_alibi_slopes(), std::vector{0.0F, 1e-4F, 1e-3F, 0.5F}); },
      padded([](int64_t row, int64_t key) { return key < (row % 2 == 0 ? 0 : 70 * row + 3); }),
      padded([](int64_t row, int64_t key) { return key < 9 || (row == 1 && key == 3000); }),
      padded([](int64_t row, int64_t key) { return row == 2 ? key >= 0 : key >= kKeys - row; })};
  for (size_t i = 0; i < options.size(); ++i) {
    Request step = AttendOnly(NormalRequest(all));
    step.set_return_lse(true);
    step.set_verify(true);
    options[i](step);
    const Answer shared = caller.Call(On(forks, step));
    ASSERT_TRUE(SameBits(caller.Call(On(copies, step)), shared)) << "option " << i;
    EXPECT_TRUE(shared->verification().passed()) << "option " << i;
  }
  caller.CloseAll();
}

TEST_P(CacheContract, VerifyChecksAStepAgainstTheWholeLayer) {
  Serve(16);
  PoisonAndScatter();
  std::array caches = {Open(130), Open(200, {{0, 80}})};
  std::array forks = {Fork(caches[0]), Fork(caches[1])};
  const Request appending = Draw(v1::LAYOUT_BHLD, {3, 3}, {3, 2});
  for (Request step : {appending, AttendOnly(appending)}) {
    step.set_window_left(70);
    const Answer plain = Step({forks.data(), &forks[1]}, step);
    step.set_verify(true);
    const Answer verified = Step({caches.data(), &caches[1]}, step);
    ASSERT_TRUE(SameBits(plain, verified));
    const v1::Verification& report = verified->verification();
    EXPECT_TRUE(report.passed());
    EXPECT_GT(report.relative_error(), 0);
    EXPECT_LT(report.relative_error(), Tolerance(dtype()));
    EXPECT_EQ(report.rows_checked(), 6 * 4);
  }
}

}  // namespace
}  // namespace attnd::testing
