// Random requests, alone and in company: accuracy, repeatability, one answer each, clear refusals.
#include <algorithm>
#include <atomic>
#include <latch>

#include "tests/contract/contract.h"
#include "tests/contract/random_request.h"

namespace attnd::testing {
namespace {

TEST_P(AttentionContract, RandomRequestsMatchTheReference) {
  int failures = 0;
  for (uint32_t i = 0; i < backend().random_cases && failures < 5; ++i) {
    const uint32_t seed = 1000 * dtype() + i;
    const Request request = RandomRequest(dtype(), backend().random_work, seed);
    const ::testing::AssertionResult right = IsRight(request);
    EXPECT_TRUE(right) << "seed " << seed << ": " << Describe(request);
    if (!right) ++failures;
  }
}

TEST_P(AttentionContract, RequestsWithDifferentOptionsShareABatchAndKeepTheirBits) {
  uint32_t seed = 0;
  for (const int head_size : {20, 128, 200}) {
    std::vector<Request> requests;
    while (requests.size() < 6) {
      const Request request = RandomRequestLike(
          {.dtype = dtype(), .heads = 3, .kv_heads = 1, .key_size = head_size}, 1e5, ++seed);
      if (std::ranges::max(request.q_lens()) > 0) requests.push_back(request);
    }
    const std::vector<Answer> together = AttendTogether(requests);
    for (size_t i = 0; i < requests.size(); ++i) {
      EXPECT_TRUE(MatchesReference(requests[i], together[i])) << Describe(requests[i]);
      EXPECT_TRUE(SameBits(Attend(requests[i]), together[i])) << Describe(requests[i]);
    }
  }
}

TEST_P(AttentionContract, ARequestHasTheSameBitsEveryTimeAmongOtherTraffic) {
  const RequestSpec spec = {.dtype = dtype(),
                            .q_lens = {backend().long_length / 20, 2},
                            .kv_lens = {140, 70},
                            .kv_heads = 1};
  Request request = NormalRequest(spec);
  request.set_causal(true);
  const Answer first = Attend(request);
  ASSERT_TRUE(MatchesReference(request, first));
  std::vector<Request> traffic(23);
  const double work = backend().random_work / 30;
  for (uint32_t seed = 0; seed < traffic.size(); ++seed) {
    traffic[seed] =
        seed % 3 == 0 ? RandomRequest(dtype(), work, seed) : RandomRequestLike(spec, work, seed);
  }

  size_t next = 0;
  for (int round = 0; round < 25; ++round) {
    std::vector<Pending> repeats;
    std::vector<Pending> others;
    for (int i = 0; i < 10; ++i) {
      others.push_back(Send(client(), traffic[next++ % traffic.size()]));
      repeats.push_back(Send(client(), request));
    }
    for (Pending& other : others) ASSERT_EQ(other.answer.get().status(), absl::OkStatus());
    for (Pending& repeat : repeats) ASSERT_TRUE(SameBits(first, repeat.answer.get()));
  }
}

TEST_P(AttentionContract, GoodBadAndCancelledRequestsEachEndOnce) {
  const Request good = Normal();
  Request bad = good;
  bad.set_scale(kNan);
  const Answer expected = Attend(good);
  constexpr int kCalls = 90;
  std::vector<Answer> answers(kCalls);
  std::vector<std::atomic<int>> endings(kCalls);
  {
    std::latch ended(kCalls);
    Client caller({.address = address()});
    for (int i = 0; i < kCalls; ++i) {
      const CallHandle call = caller.AttentionAsync(i % 3 == 0 ? bad : good, [&, i](Answer answer) {
        answers[i] = std::move(answer);
        ++endings[i];
        ended.count_down();
      });
      if (i % 3 == 1) call.Cancel();
    }
    ended.wait();
  }
  for (int i = 0; i < kCalls; ++i) {
    EXPECT_EQ(endings[i], 1);
    if (i % 3 == 0) {
      EXPECT_TRUE(IsInvalid(answers[i], {"scale"}));
    } else if (i % 3 == 2 || !absl::IsCancelled(answers[i].status())) {
      EXPECT_TRUE(SameBits(expected, answers[i]));
    }
  }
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
