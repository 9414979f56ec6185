// Each malformed cache request is refused by name, and leaves the cache as it was.
#include <limits>

#include "tests/service/cache_fixture.h"
#include "tests/service/faults.h"

namespace attnd::testing {
namespace {

using absl::StatusCode;
using v1::GatedDeltaRequest;
using v1::ReadCacheRequest;
using v1::TruncateCacheRequest;
using v1::WriteCacheRequest;

constexpr int32_t kLargest = std::numeric_limits<int32_t>::max();
constexpr int32_t kLongest = 2'147'418'112;

class CacheInput : public CacheFixture {
 protected:
  template <typename AnyRequest>
  void ExpectRefused(const AnyRequest& good, const std::vector<Fault<AnyRequest>>& faults,
                     StatusCode code = StatusCode::kInvalidArgument) {
    const int64_t uploads = server.device().uploads();
    for (const Fault<AnyRequest>& fault : faults) {
      AnyRequest request = good;
      fault.spoil(request);
      EXPECT_TRUE(FailsWith(raw.Call(request).status(), code, fault.words)) << fault.name;
    }
    EXPECT_EQ(server.device().uploads(), uploads);
    EXPECT_TRUE(IsIntact());
  }

  // Ends by sending `good`, which must work.
  template <typename AnyRequest>
  void ExpectBadCachesRefused(const AnyRequest& good) {
    using R = AnyRequest;
    ExpectRefused<R>(
        good,
        {{"short id",
          [](R& r) { r.mutable_caches()->mutable_ids()->pop_back(); },
          {"ids", "23", "24"}},
         {"long id", [](R& r) { *r.mutable_caches()->mutable_ids() += 'x'; }, {"ids", "25", "24"}},
         {"a number too many", [](R& r) { r.mutable_caches()->add_changes(99); }, {"changes"}},
         {"negative layer", [](R& r) { r.mutable_caches()->set_layer(-1); }, {"layer", "-1"}}});
    if (!good.caches().changes().empty()) {
      ExpectRefused<R>(
          good, {{"no number", [](R& r) { r.mutable_caches()->clear_changes(); }, {"changes"}}});
    }
    EXPECT_EQ(raw.Call(good).status(), absl::OkStatus());
  }
};

TEST_F(CacheInput, Attention) {
  using R = Request;
  const R good = On({&cache}, NormalStep(2, 2));
  ExpectRefused<R>(
      good,
      {{"no caches", [](R& r) { r.mutable_caches()->Clear(); }, {"caches"}},
       {"two sequences",
        [](R& r) { Assign(r.mutable_q_lens(), {1, 1}), r.clear_kv_lens(); },
        {"caches", "2"}},
       {"k without v", [](R& r) { r.clear_v(); }, {"v"}},
       {"v without k", [](R& r) { r.clear_k(); }, {"k"}},
       {"kv_lens alone",
        [](R& r) { r.clear_k(), r.clear_v(), r.mutable_caches()->clear_changes(); },
        {"kv_lens"}},
       {"mask of the new keys", [](R& r) { *r.mutable_mask() = Half({2, 2}); }, {"mask", "62"}},
       {"mask of the old keys", [](R& r) { *r.mutable_mask() = Half({2, 60}); }, {"mask", "62"}},
       {"short k", [](R& r) { Resize(r.mutable_k(), 8); }, {"k", "8"}}});

  for (const RequestSpec& other : std::vector<RequestSpec>{{.dtype = v1::DTYPE_FLOAT16},
                                                           {.heads = 3},
                                                           {.key_size = 15, .value_size = 16},
                                                           {.value_size = 15}}) {
    R step = NormalStep(1, 2, other);
    *step.mutable_caches() = good.caches();
    EXPECT_TRUE(IsInvalid(raw.Call(step), {"layer"}));
    WriteCacheRequest write = StoreOnly(step);
    *write.mutable_caches() = good.caches();
    EXPECT_TRUE(IsInvalid(raw.Call(write), {"layer"}));
    if (other.value_size == 15) continue;
    EXPECT_TRUE(IsInvalid(raw.Call(On({&cache}, AttendOnly(NormalStep(1, 2, other)))), {"q"}));
  }
  ExpectBadCachesRefused(On({&cache}, AttendOnly(NormalStep(2, 2))));
  ExpectBadCachesRefused(good);
}

TEST_F(CacheInput, GatedDelta) {
  using R = GatedDeltaRequest;
  const R good = On({&cache}, NormalDeltaStep(2, 2), kStateLayer);
  ExpectRefused<R>(
      good, {{"two sequences", [](R& r) { Assign(r.mutable_lens(), {1, 1}); }, {"caches", "2"}},
             {"initial state",
              [](R& r) { *r.mutable_initial_state() = NormalGatedDelta().initial_state(); },
              {"initial_state"}},
             {"positive g",
              [](R& r) { *r.mutable_g() = TensorFromFloats(v1::DTYPE_FLOAT32, {2, 1}, {0, 0.9F}); },
              {"g"}},
             {"other value size",
              [](R& r) { *r.mutable_v() = NormalTensor(v1::DTYPE_FLOAT32, {2, 2, 31}, 1); },
              {"layer", "31", "32"}},
             {"other heads",
              [](R& r) {
                r.clear_g(), r.clear_beta(),
                    *r.mutable_v() = NormalTensor(v1::DTYPE_FLOAT32, {2, 4, 32}, 1);
              },
              {"layer"}}});
  ExpectBadCachesRefused(good);
}

TEST_F(CacheInput, WriteOfKeys) {
  using R = WriteCacheRequest;
  const R good = On({&cache}, StoreOnly(NormalStep(2, 2)));
  ExpectRefused<R>(
      good,
      {{"no caches", [](R& r) { r.clear_caches(); }, {"caches"}},
       {"nothing", [](R& r) { r.clear_k(), r.clear_v(); }, {"k"}},
       {"k without v", [](R& r) { r.clear_v(); }, {"v"}},
       {"a state too",
        [](R& r) { *r.mutable_state() = NormalGatedDelta().initial_state(); },
        {"state"}},
       {"other rows", [](R& r) { *r.mutable_v() = NormalStep(3, 1).v(); }, {"v"}},
       {"rank 2", [](R& r) { Reshape(r.mutable_k(), {2, 32}); }, {"k"}},
       {"bool", [](R& r) { r.mutable_k()->set_dtype(v1::DTYPE_BOOL); }, {"k"}},
       {"huge", [](R& r) { Reshape(r.mutable_k(), {int64_t{1} << 62, 2, 16}); }, {"k"}},
       {"short v", [](R& r) { Resize(r.mutable_v(), 8); }, {"v", "8"}},
       {"two sequences", [](R& r) { Assign(r.mutable_lens(), {1, 1}); }, {"caches", "2"}},
       {"too long", [](R& r) { r.set_lens(0, 3); }, {"lens", "3"}},
       {"negative length", [](R& r) { r.set_lens(0, -1); }, {"lens", "-1"}},
       {"unknown layout", [](R& r) { r.set_layout(static_cast<v1::Layout>(9)); }, {"layout"}},
       {"negative position", [](R& r) { r.set_first_position(-1); }, {"first_position", "-1"}}});
  for (const int64_t size : {0, 577}) {
    const auto write = StoreOnly(NormalStep(1, 1, {.key_size = size}));
    EXPECT_TRUE(IsInvalid(raw.Call(On({&raw.Open()}, write)), {"576"}));
  }
  ExpectRefused<R>(good,
                   {{"a gap", [](R& r) { r.set_first_position(61); }, {"first_position", "60"}}},
                   StatusCode::kFailedPrecondition);
  ExpectBadCachesRefused(good);
}

TEST_F(CacheInput, WriteOfAState) {
  using R = WriteCacheRequest;
  R good;
  *good.mutable_state() = NormalGatedDelta().initial_state();
  good = On({&cache}, good, kStateLayer);
  ExpectRefused<R>(
      good,
      {{"float16", [](R& r) { *r.mutable_state() = Half({1, 2, 32, 32}); }, {"state", "float32"}},
       {"rank 3", [](R& r) { Reshape(r.mutable_state(), {2, 32, 32}); }, {"state"}},
       {"two sequences", [](R& r) { Reshape(r.mutable_state(), {2, 1, 32, 32}); }, {"2"}},
       {"other sizes", [](R& r) { Reshape(r.mutable_state(), {1, 2, 64, 16}); }, {"layer"}},
       {"too large", [](R& r) { Reshape(r.mutable_state(), {1, 1, 4, 512}); }, {"256"}},
       {"short", [](R& r) { Resize(r.mutable_state(), 8); }, {"state", "8"}},
       {"two lengths", [](R& r) { Assign(r.mutable_lens(), {1, 1}); }, {"2 sequences"}},
       {"negative length", [](R& r) { r.add_lens(-1); }, {"lens", "-1"}}});
  ExpectBadCachesRefused(good);
}

TEST_F(CacheInput, Read) {
  using R = ReadCacheRequest;
  const R good = On({&cache}, R());
  ExpectRefused<R>(good, {{"no caches", [](R& r) { r.clear_caches(); }, {"caches"}},
                          {"two caches",
                           [](R& r) { *r.mutable_caches()->mutable_ids() += r.caches().ids(); },
                           {"caches"}},
                          {"negative first", [](R& r) { r.set_first(-1); }, {"first", "-1"}},
                          {"negative count", [](R& r) { r.set_count(-1); }, {"count", "-1"}}});
  ExpectRefused<R>(good,
                   {{"first past the end", [](R& r) { r.set_first(61); }, {"60"}},
                    {"count past the end", [](R& r) { r.set_first(1), r.set_count(60); }, {"60"}},
                    {"overflow", [](R& r) { r.set_first(1), r.set_count(kLargest); }, {"60"}}},
                   StatusCode::kFailedPrecondition);
  RawCache& kept = raw.Open({{0, 1}});
  ASSERT_TRUE(raw.Call(On({&kept}, NormalStep(3, 1))).ok());
  R freed = On({&kept}, R());
  freed.set_first(1);
  EXPECT_TRUE(FailsWith(raw.Call(freed).status(), StatusCode::kFailedPrecondition));
  ExpectBadCachesRefused(good);
}

TEST_F(CacheInput, Truncate) {
  using R = TruncateCacheRequest;
  R good = On({&cache}, R());
  good.add_lengths(5);
  ExpectRefused<R>(good, {{"no caches", [](R& r) { r.clear_caches(); }, {"caches"}},
                          {"no length", [](R& r) { r.clear_lengths(); }, {"lengths"}},
                          {"two lengths", [](R& r) { r.add_lengths(5); }, {"lengths", "2"}},
                          {"negative", [](R& r) { r.set_lengths(0, -1); }, {"lengths", "-1"}}});
  ExpectBadCachesRefused(good);
}

TEST_F(CacheInput, OpenAndTheCallsThatTakeOneId) {
  using R = v1::OpenCacheRequest;
  R good;
  good.add_keep_layers(3);
  good.add_keep_tokens(10);
  ExpectRefused<R>(
      good,
      {{"counts differ", [](R& r) { r.add_keep_layers(4); }, {"keep_layers", "keep_tokens"}},
       {"negative layer", [](R& r) { r.set_keep_layers(0, -1); }, {"keep_layers", "-1"}},
       {"negative tokens", [](R& r) { r.set_keep_tokens(0, -1); }, {"keep_tokens", "-1"}},
       {"twice", [](R& r) { r.add_keep_layers(3), r.add_keep_tokens(9); }, {"keep_layers", "3"}}});
  for (const std::string& id : {std::string(), cache.id.substr(1), cache.id + cache.id}) {
    EXPECT_TRUE(IsInvalid(raw.Describe({id}), {"id", "24"}));
    EXPECT_TRUE(IsInvalid(raw.TryFork({id}), {"id", "24"}));
    EXPECT_TRUE(IsInvalid(raw.Close({id}), {"id", "24"}));
  }
  EXPECT_EQ(raw.Info().devices(0).caches(), 1);
}

TEST_F(CacheInput, ChangeMayNameACacheOnlyOnce) {
  const std::vector<RawCache*> twice = {&cache, &raw.Open(), &cache};
  const Request step = NormalRequest({.q_lens = {1, 1, 1}, .kv_lens = {1, 1, 1}});
  GatedDeltaRequest delta = NormalGatedDelta({.lens = {1, 1, 1}});
  delta.clear_initial_state();
  TruncateCacheRequest truncate;
  truncate.add_lengths(0);
  for (const absl::Status& status :
       {raw.Call(On(twice, step)).status(), raw.Call(On(twice, StoreOnly(step))).status(),
        raw.Call(On(twice, delta, kStateLayer)).status(), raw.Call(On(twice, truncate)).status()}) {
    EXPECT_TRUE(IsInvalid(status, {"caches"}));
  }
  EXPECT_FALSE(raw.Describe(cache).value().busy());
  EXPECT_TRUE(IsIntact());
}

TEST_F(CacheInput, LayerMustExistAndBeOfTheRightKind) {
  const Request step = NormalStep(1, 2);
  WriteCacheRequest state;
  *state.mutable_state() = NormalGatedDelta().initial_state();
  for (const absl::Status& status :
       {raw.Call(On({&cache}, AttendOnly(step), 9)).status(), raw.Read(cache, 9).status(),
        raw.Call(On({&cache}, step, kStateLayer)).status(),
        raw.Call(On({&cache}, AttendOnly(step), kStateLayer)).status(),
        raw.Call(On({&cache}, StoreOnly(step), kStateLayer)).status(),
        raw.Call(On({&cache}, NormalDeltaStep(1, 2), 0)).status(),
        raw.Call(On({&cache}, state, 0)).status()}) {
    EXPECT_TRUE(FailsWith(status, StatusCode::kFailedPrecondition, {"layer"}));
  }
  EXPECT_TRUE(IsIntact());
}

TEST_F(CacheInput, LengthMayReachButNotPassTheLargest) {
  const Request stored = NormalStep(2, 2);
  WriteCacheRequest write = StoreOnly(stored);
  write.set_first_position(kLongest - 1);
  EXPECT_TRUE(IsInvalid(raw.Call(On({&cache}, write, kLargest)), {"2147418112"}));
  write.set_first_position(kLongest - 3);
  ASSERT_EQ(raw.Call(On({&cache}, write, kLargest)).status(), absl::OkStatus());

  Request step = NormalStep(1, 3);
  step.set_window_left(2);
  HostLayer last;
  last.Append(stored);
  last.Append(step);
  EXPECT_TRUE(MatchesReference(OneShot(step, {&last}), raw.Call(On({&cache}, step, kLargest))));
  EXPECT_TRUE(IsInvalid(raw.Call(On({&cache}, step, kLargest)), {"2147418112"}));
  EXPECT_EQ(raw.Layer(cache, kLargest).length(), kLongest);
  EXPECT_TRUE(Holds(raw.Read(cache, kLargest), last));

  WriteCacheRequest state;
  *state.mutable_state() = NormalGatedDelta().initial_state();
  state.add_lens(kLongest);
  ASSERT_EQ(raw.Call(On({&cache}, state, 5)).status(), absl::OkStatus());
  EXPECT_TRUE(IsInvalid(raw.Call(On({&cache}, NormalDeltaStep(1, 2), 5)), {"2147418112"}));
}

TEST_F(CacheInput, CallWithNoSequencesIsEmptyAndNoError) {
  Request step = NormalRequest({.layout = v1::LAYOUT_BHLD, .q_lens = {}, .kv_lens = {}});
  EXPECT_TRUE(MatchesReference(step, raw.Call(On({}, step))));
}

}  // namespace
}  // namespace attnd::testing
