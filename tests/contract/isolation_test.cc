// No bit of a result depends on what its row cannot see, or on other requests.
#include <array>
#include <functional>

#include "tests/contract/contract.h"

namespace attnd::testing {
namespace {

// One for each size of tile.
constexpr std::array kHeadSizes = {24, 128, 160};

Request Poisoned(Request request, float poison) {
  for (v1::Tensor* tensor : {request.mutable_q(), request.mutable_k(), request.mutable_v()}) {
    FillTokens(*tensor, request.layout(), poison, [](int64_t, int64_t) { return true; });
  }
  return request;
}

// The bytes of one token of a packed result.
absl::Cord Token(const v1::Tensor& tensor, int64_t token) {
  const size_t bytes = tensor.data().size() / tensor.shape(0);
  return tensor.data().Subcord(token * bytes, bytes);
}

TEST_P(AttentionContract, PoisonInPaddingChangesNoBit) {
  for (const v1::Layout layout : kLayouts) {
    Request request =
        Normal({.layout = layout, .q_lens = {5, 0, 13}, .kv_lens = {131, 9, 20}, .spare_rows = 3});
    const Answer clean = Attend(request);
    EXPECT_TRUE(MatchesReference(request, clean));
    for (const float poison : kPoisons) {
      const auto fill = [&](v1::Tensor& tensor, const auto& lens, int64_t packed_rows) {
        FillTokens(tensor, layout, poison, [&](int64_t batch, int64_t token) {
          return token >=
                 (layout == v1::LAYOUT_PACKED ? packed_rows : lens.Get(static_cast<int>(batch)));
        });
      };
      fill(*request.mutable_q(), request.q_lens(), 18);
      fill(*request.mutable_k(), request.kv_lens(), 160);
      fill(*request.mutable_v(), request.kv_lens(), 160);
      EXPECT_TRUE(SameBits(clean, Attend(request))) << v1::Layout_Name(layout) << ", " << poison;
    }
  }
}

TEST_P(AttentionContract, PoisonInAMasksPaddingChangesNoBit) {
  Request request =
      Normal({.layout = v1::LAYOUT_BHLD, .q_lens = {5}, .kv_lens = {11}, .spare_rows = 2});
  *request.mutable_mask() = RandomMask(dtype(), {7, 13});
  const Answer clean = Attend(request);
  std::vector<float> mask = Floats(request.mask());
  for (const float poison : kPoisons) {
    for (int i = 0; i < 7 * 13; ++i) {
      if (i / 13 >= 5 || i % 13 >= 11) mask[i] = poison;
    }
    *request.mutable_mask() = TensorFromFloats(dtype(), {7, 13}, mask);
    EXPECT_TRUE(SameBits(clean, Attend(request))) << poison;
  }
}

TEST_P(AttentionContract, SpareBitsOfABoolMaskAreIgnored) {
  Request request = Flat(1, 3);
  *request.mutable_mask() = PackBoolMask({3}, {1, 0, 1}).value();
  const Answer clean = Attend(request);
  request.mutable_mask()->set_data("\xfd");
  EXPECT_TRUE(SameBits(clean, Attend(request)));
}

TEST_P(AttentionContract, PoisonInKeysAndValuesThatAPaddingMaskHidesChangesNoBit) {
  // Padded on the left past a whole tile, on the right, here and there, and throughout.
  const auto hidden = [](int64_t batch, int64_t key) {
    return std::array{key < 133, key >= 70, key % 3 == 0, true}[batch];
  };
  for (const int head_size : kHeadSizes) {
    const Request unmasked = Normal({.layout = v1::LAYOUT_BHLD,
                                     .q_lens = {3, 3, 3, 3},
                                     .kv_lens = {150, 150, 150, 150},
                                     .kv_heads = 1,
                                     .key_size = head_size});
    const auto filled = [&](float value) {
      Request request = unmasked;
      FillTokens(*request.mutable_k(), request.layout(), value, hidden);
      FillTokens(*request.mutable_v(), request.layout(), value, hidden);
      return request;
    };
    std::array requests = {filled(0), filled(kNan), filled(kInf)};
    for (const v1::DType mask : kMaskDTypes) {
      SCOPED_TRACE(::testing::Message() << v1::DType_Name(mask) << ", head size " << head_size);
      for (Request& request : requests) {
        *request.mutable_mask() =
            MaskWhere(mask, {4, 1, 1, 150}, [&](int64_t i) { return hidden(i / 150, i % 150); });
      }
      const Answer clean = Attend(requests[0]);
      EXPECT_TRUE(MatchesReference(requests[0], clean));
      EXPECT_TRUE(SameBits(clean, Attend(requests[1])));
      EXPECT_TRUE(SameBits(clean, Attend(requests[2])));
    }
  }
}

// No promise, but the one sign of skipping that is not a time.
TEST_P(AttentionContract, TilesThatAMaskHidesWholeAreNotRead) {
  constexpr int64_t kQueries = 70;
  constexpr int64_t kKeys = 3860;
  // Every kernel's tiles start at both ends.
  const auto hidden = [](int64_t /*batch*/, int64_t key) { return key >= 1920 && key < 3840; };
  for (const int head_size : kHeadSizes) {
    Request request = Normal({.layout = v1::LAYOUT_BHLD,
                              .q_lens = {kQueries},
                              .kv_lens = {kKeys},
                              .heads = 1,
                              .key_size = head_size});
    Request poisoned = request;
    FillTokens(*poisoned.mutable_v(), request.layout(), kNan, hidden);
    for (const v1::DType mask : kMaskDTypes) {
      *poisoned.mutable_mask() = *request.mutable_mask() =
          MaskWhere(mask, {kQueries, kKeys}, [&](int64_t i) { return hidden(0, i % kKeys); });
      EXPECT_TRUE(SameBits(Attend(request), Attend(poisoned))) << v1::DType_Name(mask);
    }
    if (!OnGpu()) break;
  }
}

TEST_P(AttentionContract, PoisonInAKeyReachesOnlyTheRowsThatSeeIt) {
  // The queries are at positions 120 to 139. Each way hides the key from the first 10 or last 10.
  constexpr int64_t kQueries = 20;
  constexpr int64_t kKeys = 140;
  constexpr int64_t kKey = 130;
  const auto mask = [](v1::DType mask_dtype) {
    return [=](Request& request) {
      *request.mutable_mask() = MaskWhere(mask_dtype, {kQueries, kKeys}, [](int64_t i) {
        return i % kKeys == kKey && i / kKeys < 10;
      });
    };
  };
  struct Hiding {
    const char* name;
    int64_t first_blind_row;
    std::function<void(Request&)> apply;
  };
  for (const Hiding& hiding : std::vector<Hiding>{
           {"causal", 0, [](Request& r) { r.set_causal(true); }},
           {"window_right", 0, [](Request& r) { r.set_window_right(3), r.add_q_offsets(117); }},
           {"window_left", 10, [](Request& r) { r.set_window_left(3), r.add_q_offsets(124); }},
           {"bool mask", 0, mask(v1::DTYPE_BOOL)},
           {"float32 mask", 0, mask(v1::DTYPE_FLOAT32)},
           {"float16 mask", 0, mask(v1::DTYPE_FLOAT16)}}) {
    for (const float softcap : {0.0f, 20.0f}) {
      Request request = Normal({.q_lens = {kQueries}, .kv_lens = {kKeys}, .kv_heads = 1});
      request.set_softcap(softcap);
      hiding.apply(request);
      const Answer clean = Attend(request);
      for (const float poison : kPoisons) {
        SCOPED_TRACE(::testing::Message()
                     << hiding.name << ", softcap " << softcap << ", " << poison);
        FillTokens(*request.mutable_k(), request.layout(), poison,
                   [](int64_t, int64_t key) { return key == kKey; });
        const Answer dirty = Attend(request);
        ASSERT_TRUE(clean.ok() && dirty.ok());
        EXPECT_FALSE(SameBits(clean, dirty)) << "the other rows do see the key";
        for (int64_t row = hiding.first_blind_row; row < hiding.first_blind_row + 10; ++row) {
          ASSERT_TRUE(Token(clean->out(), row) == Token(dirty->out(), row)) << "row " << row;
          ASSERT_TRUE(Token(clean->lse(), row) == Token(dirty->lse(), row)) << "row " << row;
        }
      }
    }
  }
}

TEST_P(AttentionContract, PoisonInAnotherRequestOfTheBatchChangesNoBit) {
  for (const int32_t queries : {1, 3}) {
    for (const int head_size : kHeadSizes) {
      const Request request = Normal(
          {.q_lens = {1, queries}, .kv_lens = {5, 83}, .kv_heads = 1, .key_size = head_size});
      const Answer alone = Attend(request);
      for (const float poison : {kNan, kInf}) {
        const Request neighbour = Poisoned(
            Normal({.q_lens = {queries}, .kv_lens = {120}, .kv_heads = 1, .key_size = head_size}),
            poison);
        EXPECT_TRUE(SameBits(alone, CallTogether<Request>({neighbour, request, neighbour})[1]))
            << queries << " queries, head size " << head_size << ", " << poison;
      }
    }
  }
}

TEST_P(AttentionContract, PoisonLeftByAnEarlierRequestChangesNoBit) {
  // On a GPU, these get a kernel for prefill and the one for decode.
  for (const int32_t queries : {OnGpu() ? 6000 : 3, 1}) {
    // An odd head size, so that stale bytes could lie in the padding of each head as well.
    const Request request = Normal({.q_lens = {queries, 1}, .kv_lens = {5, 2}, .key_size = 21});
    TestServer fresh(backend().open(16 << 20, 1 << 20).value());
    const Answer first = fresh.Attend(request);
    for (const float poison : {kNan, kInf}) {
      Request earlier =
          Poisoned(Normal({.q_lens = {70}, .kv_lens = {140}, .key_size = 24}), poison);
      *earlier.mutable_mask() = RandomMask(v1::DTYPE_FLOAT32, {70, 140});
      ASSERT_EQ(fresh.Attend(earlier).status(), absl::OkStatus());
      EXPECT_TRUE(SameBits(first, fresh.Attend(request))) << poison;
    }
    // The fresh server chooses kernels freely.
    if (backend().as_prefill) continue;
    EXPECT_TRUE(SameBits(first, Attend(request)));
  }
}

}  // namespace
}  // namespace attnd::testing
