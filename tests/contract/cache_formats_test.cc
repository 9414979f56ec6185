// 8-bit and latent caches.
#include <algorithm>
#include <array>
#include <cmath>
#include <span>
#include <utility>
#include <vector>

#include "tests/contract/cache_contract.h"
#include "tests/support/stored_format.h"

namespace attnd::testing {
namespace {

constexpr StoredFormat kEightBits = kStoredFormats[1];
constexpr StoredFormat kLatent = kStoredFormats[4];

// A cache in some format, and the tokens that its layer 0 was sent.
struct FormattedCache {
  FormattedCache(RawClient& raw, const StoredFormat& format)
      : raw(&raw), format(format), cache(&raw.Open({}, format.key_bits, format.value_bits)) {}

  Answer Step(const Request& step) {
    sent.Append(step);
    return raw->Call(On({cache}, format.AsSent(step)));
  }

  // Against the stored values, by the test's reference and by the server's.
  ::testing::AssertionResult StepIsRight(Request step, int64_t stride = 1) {
    step.set_verify(true);
    const Answer answer = Step(step);
    if (answer.ok() && !answer->verification().passed()) {
      return ::testing::AssertionFailure() << answer->verification().ShortDebugString();
    }
    const HostLayer seen = format.Values(sent);
    return MatchesReference(OneShot(step, {&seen}), answer, stride);
  }

  void Store(const Request& step) {
    sent.Append(step);
    EXPECT_EQ(raw->Call(On({cache}, format.AsSent(StoreOnly(step)))).status(), absl::OkStatus());
  }

  ::testing::AssertionResult IsIntact() const {
    return format.IsStored(raw->Read(*cache, 0, /*codes=*/true), sent);
  }

  RawClient* raw;
  StoredFormat format;
  RawCache* cache;
  HostLayer sent;
};

void ScaleToken(v1::Tensor& tensor, int64_t token, float largest) {
  std::vector<float> values = Floats(tensor);
  const std::span row = std::span(values).subspan(token * tensor.shape(1) * tensor.shape(2),
                                                  tensor.shape(1) * tensor.shape(2));
  for (float& value : row) value = std::clamp(value, -1.0F, 1.0F) * largest;
  tensor = TensorFromFloats(tensor.dtype(), tensor.shape(), values);
}

TEST_P(CacheContract, EveryFormatIsRightWithEveryOption) {
  for (const auto& [key_size, value_size] : {std::pair(64, 64), {136, 21}}) {
    Serve(24, {.heads = 2, .kv_heads = 1, .key_size = key_size, .value_size = value_size});
    PoisonAndScatter();
    for (const StoredFormat& format : kStoredFormats) {
      SCOPED_TRACE(::testing::Message() << format.name << " of size " << key_size);
      FormattedCache cache(raw(), format);
      cache.Store(Draw(30));
      EXPECT_TRUE(cache.StepIsRight(Draw(v1::LAYOUT_BHLD, {40}, {40})));
      EXPECT_TRUE(cache.StepIsRight(Draw(1)));
      Request step = Draw(3);
      step.set_window_left(50);
      step.set_softcap(5);
      step.set_max_bias(4);
      Assign(step.mutable_alibi_slopes(), {0.01F, 0.1F});
      Assign(step.mutable_sinks(), {1, -1});
      *step.mutable_mask() = RandomMask(dtype(), {2, 3, 74});
      EXPECT_TRUE(cache.StepIsRight(step));
      EXPECT_TRUE(cache.StepIsRight(AttendOnly(Draw(2))));
      EXPECT_TRUE(cache.IsIntact());
      EXPECT_EQ(raw().Close(*cache.cache), absl::OkStatus());
    }
  }
}

TEST_P(CacheContract, EveryFormatIsRightAtRealModelsSizes) {
  for (const RequestSpec& geometry :
       {RequestSpec{.heads = 8, .kv_heads = 2, .key_size = 128},
        {.heads = 16, .kv_heads = 1, .key_size = 576, .value_size = 512}}) {
    const int32_t length = OnGpu() ? 3000 : 66;
    Serve(length / 16 + 8, geometry);
    PoisonAndScatter();
    for (const StoredFormat& format : kStoredFormats) {
      if (format.latent != (geometry.kv_heads == 1)) continue;
      SCOPED_TRACE(format.name);
      FormattedCache cache(raw(), format);
      cache.Store(Draw(v1::LAYOUT_PACKED, {0}, {length}));
      EXPECT_TRUE(cache.StepIsRight(Draw(1)));
      if (OnGpu()) {
        EXPECT_TRUE(cache.StepIsRight(Draw(150), 37));
      }
      EXPECT_EQ(raw().Close(*cache.cache), absl::OkStatus());
    }
  }
}

TEST_P(CacheContract, CodesAndLatentLayersTakeTheirShareOfThePool) {
  Serve(4, {.heads = 1, .key_size = 576, .value_size = 512});
  const int64_t element = dtype() == v1::DTYPE_FLOAT32 ? 4 : 2;
  const std::vector<int64_t> bytes_of_a_token = {
      1088 * element, 596 + 528, 596 + 512 * element, 576 * element + 528, 576 * element, 596};
  for (size_t i = 0; i < kStoredFormats.size(); ++i) {
    FormattedCache cache(raw(), kStoredFormats[i]);
    cache.Store(Draw(64));
    EXPECT_TRUE(Eventually([&] { return raw().UsedBytes() == 64 * bytes_of_a_token[i]; }))
        << kStoredFormats[i].name;
    EXPECT_EQ(raw().Close(*cache.cache), absl::OkStatus());
  }
}

TEST_P(CacheContract, ZerosAndHugeValuesAreCodedRightly) {
  Serve(4, {.heads = 1, .key_size = 72});
  const float largest = dtype() == v1::DTYPE_FLOAT16 ? 65504 : 1e30F;
  Request step = Draw(3);
  ScaleToken(*step.mutable_k(), 0, 0);
  ScaleToken(*step.mutable_v(), 0, 0);
  ScaleToken(*step.mutable_v(), 1, largest);
  // Each query sees only its own token.
  step.set_window_left(0);
  FormattedCache cache(raw(), kEightBits);
  const std::vector<float> sent = Floats(step.v());
  for (const v1::Tensor& result :
       {cache.Step(step).value().out(), raw().Read(*cache.cache).value().v()}) {
    const std::vector<float> values = Floats(result);
    for (size_t i = 0; i < sent.size(); ++i) {
      ASSERT_NEAR(values[i], sent[i], 0.04 * (std::array{0.0F, largest, 1.0F}[i / 72])) << i;
    }
  }
  EXPECT_TRUE(cache.IsIntact());
}

TEST_P(CacheContract, ANanStaysInItsOwnCodedToken) {
  Serve(8, {.heads = 2, .kv_heads = 1, .key_size = 64});
  for (const int32_t queries : {1, 70}) {
    Request step = Draw(v1::LAYOUT_PACKED, {queries}, {70});
    *step.mutable_mask() = MaskWhere(v1::DTYPE_BOOL, {70}, [](int64_t key) { return key == 9; });
    const Answer clean = FormattedCache(raw(), kEightBits).Step(step);
    const auto ninth = [](int64_t /*batch*/, int64_t token) { return token == 9; };
    FillTokens(*step.mutable_k(), step.layout(), kNan, ninth);
    FillTokens(*step.mutable_v(), step.layout(), kInf, ninth);
    FormattedCache cache(raw(), kEightBits);
    EXPECT_TRUE(SameBits(clean, cache.Step(step)));
    EXPECT_TRUE(cache.IsIntact());
    step.clear_mask();
    const std::vector<float> out = Floats(cache.Step(AttendOnly(step)).value().out());
    EXPECT_TRUE(std::ranges::all_of(out, [](float value) { return std::isnan(value); }));
    raw().CloseAll();
  }
}

TEST_P(CacheContract, LargeScoresOnCodesAreVerified) {
  Serve(8, {.heads = 2, .kv_heads = 1, .key_size = 64});
  FormattedCache cache(raw(), kEightBits);
  // Enough keys for the maximum of a row to move after it has weighed some.
  cache.Store(Draw(130));
  for (const int32_t tokens : {70, 8, 1}) {
    Request step = Draw(tokens);
    step.set_scale(3);
    step.set_verify(true);
    const v1::Verification report = cache.Step(step).value().verification();
    EXPECT_TRUE(report.passed()) << report.ShortDebugString();
  }
}

TEST_P(CacheContract, StepsThatShareCodesOrLatentsHaveTheBitsOfStepsThatShareNothing) {
  Serve(100, {.heads = 4, .kv_heads = 1, .key_size = 16});
  // It has a whole split on every device.
  const Request context = Draw(v1::LAYOUT_PACKED, {0}, {2100});
  const Request step = AttendOnly(Draw(v1::LAYOUT_PACKED, {1, 1, 1}, {}));
  for (const StoredFormat& format : {kEightBits, kLatent}) {
    const auto filled = [&] {
      RawCache* cache = &raw().Open({}, format.key_bits, format.value_bits);
      EXPECT_EQ(raw().Call(On({cache}, format.AsSent(StoreOnly(context)))).status(),
                absl::OkStatus());
      return cache;
    };
    RawCache* root = filled();
    const Answer shared = raw().Call(On({root, &raw().Fork(*root), &raw().Fork(*root)}, step));
    EXPECT_TRUE(SameBits(raw().Call(On({root, filled(), filled()}, step)), shared)) << format.name;
    raw().CloseAll();
  }
}

TEST_P(CacheContract, FormatsThatDoNotGoTogetherAreRefusedByName) {
  Serve(8, {.heads = 1, .key_size = 12, .value_size = 5});
  v1::OpenCacheRequest open;
  open.set_value_bits(4);
  EXPECT_TRUE(IsInvalid(raw().Call(open), {"value_bits is 4"}));
  FormattedCache plain(raw(), {});
  FormattedCache coded(raw(), kEightBits);
  FormattedCache latent(raw(), kLatent);
  const Request both = Draw(v1::LAYOUT_PACKED, {1, 1}, {1, 1});
  EXPECT_TRUE(IsInvalid(raw().Call(On({plain.cache, coded.cache}, both)), {"key_bits"}));
  for (FormattedCache* cache : {&plain, &coded, &latent}) cache->Store(Draw(2));
  EXPECT_TRUE(
      IsInvalid(raw().Call(On({plain.cache, coded.cache}, AttendOnly(both))), {"key_bits"}));

  Request step = Draw(1);
  EXPECT_TRUE(IsInvalid(raw().Call(On({latent.cache}, step)), {"latent"}));
  step.set_value_size(5);
  EXPECT_TRUE(IsInvalid(raw().Call(step), {"v and value_size"}));
  EXPECT_TRUE(IsInvalid(raw().Call(On({plain.cache}, AttendOnly(step))), {"value_size is 5"}));
  step.clear_v();
  step.set_value_size(13);
  EXPECT_TRUE(IsInvalid(raw().Call(step), {"value_size is 13", "12"}));

  v1::WriteCacheRequest write =
      WriteBack(raw().Read(*coded.cache, 0, true).value(), raw().Layer(*coded.cache));
  EXPECT_TRUE(IsInvalid(raw().Call(On({plain.cache}, write, 1)), {"codes", "key_bits"}));
  write.mutable_k_coded()->set_size(17);
  EXPECT_TRUE(IsInvalid(raw().Call(On({coded.cache}, write, 1)), {"k_coded", "28"}));
  write.clear_k_coded();
  EXPECT_TRUE(IsInvalid(raw().Call(On({coded.cache}, write, 1)), {"k_coded"}));
  *step.mutable_k() = write.k();
  EXPECT_TRUE(IsInvalid(raw().Call(step), {"k has dtype codes"}));
}

TEST_P(CacheContract, LatentAttentionNeedsNoCache) {
  Serve(1, {.heads = 4, .kv_heads = 2, .key_size = 40, .value_size = 33});
  for (const v1::Layout layout : kLayouts) {
    Request step = Draw(layout, {3, 1}, {20, 70});
    *step.mutable_mask() = RandomMask(v1::DTYPE_BOOL, {2, 1, 3, 70});
    if (layout == v1::LAYOUT_PACKED) step.clear_mask();
    std::array<HostLayer, 2> seen;
    for (int i = 0; i < 2; ++i) {
      seen[i].Append(step, i);
      seen[i] = kLatent.Values(seen[i]);
    }
    step.set_verify(true);
    const Answer answer = raw().Call(kLatent.AsSent(step));
    ASSERT_TRUE(MatchesReference(OneShot(step, {seen.data(), &seen[1]}), answer));
    EXPECT_TRUE(answer->verification().passed());
  }
}

}  // namespace
}  // namespace attnd::testing
