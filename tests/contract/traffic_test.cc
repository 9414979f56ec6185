// Random requests, alone and in company: accuracy, repeatability, one answer each, clear refusals.
#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "tests/contract/contract.h"
#include "tests/contract/random_request.h"

namespace attnd::testing {
namespace {

TEST_P(AttentionContract, RandomRequestsMatchTheReference) {
  ExpectRandomRequestsRight(backend().random_cases, [](uint32_t seed) {
    return RandomRequest(dtype(), backend().random_work, seed);
  });
}

TEST_P(AttentionContract, FewQueriesGetTheirOwnKernelsOnAGpu) {
  const auto gets = [&](const std::string& kernel, int32_t queries, int32_t keys,
                        bool alibi = false) {
    Request request = Normal({.q_lens = {queries}, .kv_lens = {keys}, .heads = 4, .kv_heads = 1});
    if (alibi) Assign(request.mutable_alibi_slopes(), {0.5, 0.25, 0.1F, 0});
    const Answer answer = Attend(request);
    EXPECT_TRUE(MatchesReference(request, answer));
    return answer.ok() && answer->stats().kernel() == kernel;
  };
  const bool has_decode = OnGpu() && !backend().as_prefill;
  const bool tuned = has_decode && OnHopper() && dtype() != v1::DTYPE_FLOAT32;
  EXPECT_EQ(gets(tuned ? "few-keys" : "decode", 1, 3), has_decode);
  EXPECT_EQ(gets("decode", 4, 512), has_decode);
  EXPECT_EQ(gets("few-keys", 4, 4), tuned);
  EXPECT_EQ(gets("decode", 4, 4, /*alibi=*/true), tuned);
  EXPECT_FALSE(gets("decode", OnGpu() ? 800 : 17, 512));
}

TEST_P(AttentionContract, RequestsWithDifferentOptionsShareABatchAndKeepTheirBits) {
  uint32_t seed = 0;
  for (const int head_size : {20, 128, 200}) {
    // Only requests that get one kernel can share a batch.
    std::map<std::string, std::vector<Request>> by_kernel;
    for (int drawn = 0; drawn < 12;) {
      const Request request = RandomRequestLike(
          {.dtype = dtype(), .heads = 3, .kv_heads = 1, .key_size = head_size}, 1e5, ++seed);
      const int32_t queries = std::ranges::max(request.q_lens());
      if (queries == 0 || (queries == 1) != (drawn % 2 == 0)) continue;
      by_kernel[Attend(request).value().stats().kernel()].push_back(request);
      ++drawn;
    }
    for (const auto& [kernel, requests] : by_kernel) ExpectOneBatchAndTheSameBitsAsAlone(requests);
  }
}

// A tile that would leave a GPU idle is cut into strips, and one among many is not.
TEST_P(AttentionContract, ATileHasTheSameBitsWholeAndInStrips) {
  Request request = Normal({.q_lens = {120}, .kv_lens = {OnGpu() ? 1100 : 130}, .heads = 1});
  request.set_causal(true);
  ExpectOneBatchAndTheSameBitsAsAlone(std::vector(OnGpu() ? 70 : 2, request));
}

TEST_P(AttentionContract, ARequestHasTheSameBitsEveryTimeAmongOtherTraffic) {
  const RequestSpec spec = {.dtype = dtype(),
                            .q_lens = {backend().long_length / 20, 2},
                            .kv_lens = {140, 70},
                            .kv_heads = 1};
  Request request = NormalRequest(spec);
  request.set_causal(true);
  std::vector<Request> traffic(23);
  const double work = backend().random_work / 30;
  for (uint32_t seed = 0; seed < traffic.size(); ++seed) {
    traffic[seed] =
        seed % 3 == 0 ? RandomRequest(dtype(), work, seed) : RandomRequestLike(spec, work, seed);
  }
  ExpectTheSameBitsAmong(traffic, request, /*rounds=*/25);
}

TEST_P(AttentionContract, GoodBadAndCancelledRequestsEachEndOnce) {
  const Request good = Normal();
  Request bad = good;
  bad.set_scale(kNan);
  ExpectEachToEndOnce(good, bad, "scale");
}

TEST_P(AttentionContract, RefusalsNameTheFieldAndBothShapes) {
  Request request =
      Normal({.layout = v1::LAYOUT_BHLD, .q_lens = {5, 5}, .kv_lens = {7, 7}, .heads = 8});
  *request.mutable_mask() = RandomMask(v1::DTYPE_BOOL, {7, 5});
  EXPECT_TRUE(IsInvalid(Attend(request), {"mask", "[7, 5]", "[2, 8, 5, 7]"}));
  *request.mutable_mask() = RandomMask(dtype(), {3, 5, 7});
  EXPECT_TRUE(IsInvalid(Attend(request), {"mask", "[3, 5, 7]", "[2, 8, 5, 7]"}));
  // The contract has no integer dtype, so an integer mask can come only under an unknown one.
  *request.mutable_mask() = RandomMask(v1::DTYPE_FLOAT32, {5, 7});
  request.mutable_mask()->set_dtype(static_cast<v1::DType>(9));
  EXPECT_TRUE(IsInvalid(Attend(request), {"mask", "dtype", "9"}));
  EXPECT_TRUE(IsInvalid(Attend(Normal({.heads = 6, .kv_heads = 4})),
                        {"q", "k", "[5, 6, 16]", "[7, 4, 16]"}));
}

}  // namespace
}  // namespace attnd::testing
