// What GatedDelta computes and promises, on each path that a device has.
#include <algorithm>
#include <cmath>
#include <functional>
#include <iterator>
#include <string>

#include "tests/contract/contract.h"
#include "tests/support/oracle.h"

namespace attnd::testing {
namespace {

using v1::GatedDeltaRequest;
using Chosen = absl::FunctionRef<bool(int64_t token)>;

std::array<v1::Tensor*, 5> TokenTensors(GatedDeltaRequest& request) {
  return {request.mutable_q(), request.mutable_k(), request.mutable_v(), request.mutable_g(),
          request.mutable_beta()};
}

GatedDeltaRequest Poisoned(GatedDeltaRequest request, float poison,
                           absl::FunctionRef<bool(int64_t batch, int64_t token)> chosen) {
  for (v1::Tensor* tensor : TokenTensors(request)) {
    FillTokens(*tensor, request.layout(), poison, chosen);
  }
  return request;
}

// Of a packed tensor.
v1::Tensor OnlyTokens(const v1::Tensor& tensor, Chosen chosen) {
  const std::string all(tensor.data());
  const size_t bytes = all.size() / tensor.shape(0);
  std::string kept;
  for (int64_t token = 0; token < tensor.shape(0); ++token) {
    if (chosen(token)) kept.append(all, token * bytes, bytes);
  }
  v1::Tensor result = tensor;
  result.set_shape(0, static_cast<int64_t>(kept.size() / bytes));
  result.set_data(kept);
  return result;
}

// Of one packed sequence.
GatedDeltaRequest OnlyTokens(GatedDeltaRequest request, Chosen chosen) {
  for (v1::Tensor* tensor : TokenTensors(request)) *tensor = OnlyTokens(*tensor, chosen);
  request.clear_lens();
  request.clear_token_mask();
  return request;
}

std::vector<double> Doubles(const v1::Tensor& tensor) {
  const std::vector<float> values = Floats(tensor);
  return {values.begin(), values.end()};
}

class GatedDeltaContract : public Contract {
 protected:
  static GatedDeltaRequest Normal(GatedDeltaSpec spec = {}) {
    spec.dtype = dtype();
    return NormalGatedDelta(spec);
  }

  ::testing::AssertionResult IsRight(const GatedDeltaRequest& request) {
    return MatchesReference(request, Call(request)) << ": " << Describe(request);
  }

  // Runs `check` on variants of `spec`, which has one sequence, that between them take every path
  // of a GPU, and checks that they do.
  void OnEveryPath(GatedDeltaSpec spec, absl::FunctionRef<void(const GatedDeltaSpec&)> check) {
    spec.dtype = dtype();
    spec.q_heads = spec.k_heads = spec.v_heads = 1;
    std::vector<GatedDeltaSpec> variants;
    for (const bool per_channel : {false, true}) {
      spec.g_per_channel = per_channel;
      GatedDeltaSpec decode = spec;
      decode.lens = {1};
      decode.v_heads = 4;
      GatedDeltaSpec many_heads = spec;
      while (PathOf(many_heads) == "context-parallel") many_heads.v_heads *= 2;
      // A segment's state must outlast the next segment for a wrong join to show.
      GatedDeltaSpec long_memory = spec;
      long_memory.lens[0] += OnGpu() ? 4096 : 256;
      long_memory.least_g = -0.002F;
      long_memory.most_beta = 0.1F;
      variants.insert(variants.end(), {decode, many_heads, long_memory});
    }

    std::vector<std::string> paths;
    for (const GatedDeltaSpec& variant : variants) {
      SCOPED_TRACE(paths.emplace_back(PathOf(variant)));
      check(variant);
    }
    if (!OnGpu()) return;
    const bool chunks = dtype() != v1::DTYPE_FLOAT32;
    const std::string whole = chunks ? "chunked" : "recurrent";
    const std::string cut = chunks ? "context-parallel" : "recurrent";
    EXPECT_THAT(paths, ::testing::ElementsAre("recurrent", whole, cut, "recurrent", whole, cut));
  }

  std::string PathOf(const GatedDeltaSpec& spec) const {
    const auto view = [&]<typename Void>(Void* data, int64_t heads, int64_t size) {
      return TensorView<Void>{data, 0, static_cast<int32_t>(heads), static_cast<int32_t>(size),
                              KernelDType(spec.dtype)};
    };
    const void* in = nullptr;
    void* out = nullptr;
    const GatedDeltaProblem problem = {
        .q = view(in, spec.q_heads, spec.key_size),
        .k = view(in, spec.k_heads, spec.key_size),
        .v = view(in, spec.v_heads, spec.value_size),
        .out = view(out, std::max({spec.q_heads, spec.k_heads, spec.v_heads}), spec.value_size),
        .gate_per_channel = spec.g_per_channel,
        .lengths = spec.lens};
    return std::string(device().kernels().Plan(problem).value().kernels.front());
  }
};

ATTND_INSTANTIATE_CONTRACT(GatedDeltaContract);

TEST_P(GatedDeltaContract, TwoTokensOfOneKeyFollowTheFormula) {
  GatedDeltaRequest request;
  *request.mutable_q() = TensorFromFloats(dtype(), {2, 1, 1}, {1, 2});
  *request.mutable_k() = TensorFromFloats(dtype(), {2, 1, 1}, {1, 1});
  *request.mutable_v() = TensorFromFloats(dtype(), {2, 1, 1}, {4, 6});
  const auto expect = [&](const std::vector<double>& out, double state) {
    const GatedDeltaAnswer answer = Call(request);
    ASSERT_EQ(answer.status(), absl::OkStatus());
    ExpectNear("out", answer->out(), out, 2 * Tolerance(dtype()));
    ExpectNear("state", answer->state(), {state}, 2 * Tolerance(dtype()));
  };
  // The delta rule replaces the key's value, and without it the values add up.
  expect({4, 12}, 6);
  request.set_delta(false);
  expect({4, 20}, 10);
  // The state halves and then moves halfway to v: 8, 4, 4, 2, 4.
  request.set_delta(true);
  *request.mutable_initial_state() = TensorFromFloats(v1::DTYPE_FLOAT32, {1, 1, 1, 1}, {8});
  *request.mutable_g() =
      TensorFromFloats(v1::DTYPE_FLOAT32, {2, 1}, {std::log(0.5F), std::log(0.5F)});
  *request.mutable_beta() = TensorFromFloats(dtype(), {2, 1}, {0.5, 0.5});
  expect({4, 8}, 4);
  request.set_l2norm(true);
  request.set_scale(3);
  expect({12, 12}, 4);
}

TEST_P(GatedDeltaContract, PoisonPastTheEndOfASequenceChangesNoBit) {
  OnEveryPath({.lens = {517}, .spare_rows = 3}, [&](const GatedDeltaSpec& spec) {
    const auto valid = [&](int64_t token) { return token < spec.lens[0]; };
    const GatedDeltaRequest buffer = Normal(spec);
    const GatedDeltaRequest exact = OnlyTokens(buffer, valid);
    const GatedDeltaAnswer clean = Call(exact);
    ASSERT_TRUE(MatchesReference(exact, clean));
    EXPECT_EQ(clean->stats().kernel(), PathOf(spec));
    GatedDeltaAnswer dirty =
        Call(Poisoned(buffer, kNan, [&](int64_t, int64_t token) { return !valid(token); }));
    ASSERT_EQ(dirty.status(), absl::OkStatus());
    EXPECT_THAT(Floats(OnlyTokens(dirty->out(), std::not_fn(valid))), ::testing::Each(0));
    *dirty->mutable_out() = OnlyTokens(dirty->out(), valid);
    EXPECT_TRUE(SameBits(clean, dirty));
  });
}

TEST_P(GatedDeltaContract, PoisonInThePaddingOfAnyLayoutChangesNoBit) {
  const std::vector<int32_t> lens = {65, 0, 13};
  for (const v1::Layout layout : kLayouts) {
    const GatedDeltaRequest request = Normal({.layout = layout, .lens = lens, .spare_rows = 3});
    const GatedDeltaAnswer clean = Call(request);
    EXPECT_TRUE(MatchesReference(request, clean));
    for (const float poison : kPoisons) {
      const auto padding = [&](int64_t batch, int64_t token) {
        return token >= (layout == v1::LAYOUT_PACKED ? 78 : lens[batch]);
      };
      EXPECT_TRUE(SameBits(clean, Call(Poisoned(request, poison, padding))))
          << v1::Layout_Name(layout) << ", " << poison;
    }
  }
}

TEST_P(GatedDeltaContract, StrongDecayStaysFinite) {
  OnEveryPath({.lens = {300}}, [&](const GatedDeltaSpec& spec) {
    GatedDeltaRequest request = Normal(spec);
    FillTokens(*request.mutable_g(), spec.layout, -20, [](int64_t, int64_t) { return true; });
    EXPECT_TRUE(IsRight(request));
    // A decay of 0 forgets everything.
    request = Normal(spec);
    FillTokens(*request.mutable_g(), spec.layout, -kInf,
               [](int64_t, int64_t token) { return token % 100 == 0; });
    EXPECT_TRUE(IsRight(request));
  });
}

TEST_P(GatedDeltaContract, HiddenTokensAreAsIfAbsentWhateverTheyHold) {
  OnEveryPath({.lens = {300}}, [&](const GatedDeltaSpec& spec) {
    const auto hidden = [](int64_t token) { return token < 7 || (token >= 127 && token < 130); };
    GatedDeltaRequest request = Normal(spec);
    *request.mutable_token_mask() = MaskWhere(v1::DTYPE_BOOL, {spec.lens[0]}, hidden);
    const GatedDeltaAnswer masked = Call(request);
    ASSERT_TRUE(MatchesReference(request, masked));
    const GatedDeltaResult without = ExpectedResult(OnlyTokens(request, std::not_fn(hidden)));
    EXPECT_TRUE(IsCloseTo("state", masked->state(), without.state, dtype()));
    for (const float poison : {kNan, 6e4F}) {
      EXPECT_TRUE(SameBits(
          masked,
          Call(Poisoned(request, poison, [&](int64_t, int64_t token) { return hidden(token); }))))
          << poison;
    }
  });
}

TEST_P(GatedDeltaContract, TakesUnequalHeadSizes) {
  OnEveryPath({.lens = {130}, .key_size = 60, .value_size = 100},
              [&](const GatedDeltaSpec& spec) { EXPECT_TRUE(IsRight(Normal(spec))); });
  for (const auto& [key_size, value_size] : std::vector<std::pair<int, int>>{
           {1, 40}, {40, 1}, {64, 64}, {128, 128}, {256, 256}, {3, 255}}) {
    EXPECT_TRUE(IsRight(Normal({.lens = {66, 3}, .key_size = key_size, .value_size = value_size})));
  }
}

TEST_P(GatedDeltaContract, DecayThatWasNotLoggedIsRefused) {
  OnEveryPath({.lens = {300}}, [&](const GatedDeltaSpec& spec) {
    GatedDeltaRequest request = Normal(spec);
    FillTokens(*request.mutable_g(), spec.layout, 0.9F, [](int64_t, int64_t) { return true; });
    EXPECT_TRUE(IsInvalid(Call(request), {"g", "0.9", "token 0", "head 0", "logarithm"}));
  });
}

TEST_P(GatedDeltaContract, ASequenceMayComeInPartsWithItsStatePassedOn) {
  OnEveryPath({.lens = {1000}}, [&](const GatedDeltaSpec& spec) {
    const GatedDeltaRequest whole = Normal(spec);
    const GatedDeltaAnswer at_once = Call(whole);
    ASSERT_EQ(at_once.status(), absl::OkStatus());
    const auto early = [&](int64_t token) { return token < spec.lens[0] / 3; };
    const GatedDeltaAnswer first = Call(OnlyTokens(whole, early));
    ASSERT_EQ(first.status(), absl::OkStatus());
    GatedDeltaRequest rest = OnlyTokens(whole, std::not_fn(early));
    *rest.mutable_initial_state() = first->state();
    const GatedDeltaAnswer second = Call(rest);
    ASSERT_EQ(second.status(), absl::OkStatus());

    std::vector<double> out = Doubles(first->out());
    std::ranges::copy(Doubles(second->out()), std::back_inserter(out));
    EXPECT_TRUE(IsCloseTo("out", at_once->out(), out, dtype()));
    EXPECT_TRUE(IsCloseTo("state", at_once->state(), Doubles(second->state()), dtype()));
  });
}

TEST_P(GatedDeltaContract, AnyOfTheTensorsMayHaveTheMostHeads) {
  std::array<int64_t, 3> heads = {1, 2, 6};
  do {
    EXPECT_TRUE(IsRight(Normal({.layout = v1::LAYOUT_BHLD,
                                .lens = {63, 65},
                                .q_heads = heads[0],
                                .k_heads = heads[1],
                                .v_heads = heads[2]})));
  } while (std::ranges::next_permutation(heads).found);
}

TEST_P(GatedDeltaContract, EmptySequencesReturnTheirInitialState) {
  for (const v1::Layout layout : kLayouts) {
    for (const std::vector<int32_t>& lens : {std::vector{0, 70, 0}, {0, 1, 0}, {0}, {0, 0}}) {
      GatedDeltaRequest request = Normal({.layout = layout, .lens = lens});
      const GatedDeltaAnswer answer = Call(request);
      ASSERT_TRUE(MatchesReference(request, answer)) << Describe(request);
      const auto first = [](int64_t sequence) { return sequence == 0; };
      EXPECT_TRUE(OnlyTokens(answer->state(), first).data() ==
                  OnlyTokens(request.initial_state(), first).data());
      request.clear_initial_state();
      EXPECT_TRUE(IsRight(request));
    }
  }
  EXPECT_TRUE(IsRight(Normal({.layout = v1::LAYOUT_BLHD, .lens = {}})));
}

TEST_P(GatedDeltaContract, LengthsDefaultToWholeRows) {
  GatedDeltaRequest request = Normal({.layout = v1::LAYOUT_BLHD, .lens = {3, 9}});
  request.clear_lens();
  EXPECT_TRUE(IsRight(request));
}

TEST_P(GatedDeltaContract, TakesMoreSequencesThanAGridHasRows) {
  EXPECT_TRUE(IsRight(Normal({.lens = std::vector(65536, 1), .q_heads = 1, .key_size = 4})));
}

TEST_P(GatedDeltaContract, RandomRequestsMatchTheReference) {
  ExpectRandomRequestsRight(backend().random_cases / 3, [](uint32_t seed) {
    return RandomGatedDelta(dtype(), backend().random_work / 4, seed);
  });
}

TEST_P(GatedDeltaContract, RequestsWithDifferentOptionsShareABatchAndKeepTheirBits) {
  uint32_t seed = 0;
  OnEveryPath({.lens = {130}}, [&](const GatedDeltaSpec& spec) {
    // Shorter and longer ones, so that not all are cut into the same segments.
    std::vector<GatedDeltaRequest> requests;
    const int32_t length = spec.lens[0];
    for (const std::vector<int32_t>& lens :
         {std::vector{length}, {std::min(length, 65), 0, 1}, {length / 2, length}}) {
      GatedDeltaSpec like = spec;
      like.lens = lens;
      requests.push_back(RandomGatedDeltaLike(like, ++seed));
    }
    ExpectOneBatchAndTheSameBitsAsAlone(requests);
  });
}

TEST_P(GatedDeltaContract, PoisonInAnotherRequestChangesNoBit) {
  OnEveryPath({.lens = {70}, .key_size = 21}, [&](const GatedDeltaSpec& spec) {
    const GatedDeltaRequest request = Normal(spec);
    const GatedDeltaAnswer alone = Call(request);
    GatedDeltaRequest neighbour = Poisoned(request, kNan, [](int64_t, int64_t) { return true; });
    *neighbour.mutable_g() = request.g();
    EXPECT_TRUE(
        SameBits(alone, CallTogether<GatedDeltaRequest>({neighbour, request, neighbour})[1]));
    ASSERT_EQ(Call(neighbour).status(), absl::OkStatus());
    EXPECT_TRUE(SameBits(alone, Call(request))) << "after one that used the same memory";
  });
}

TEST_P(GatedDeltaContract, ARequestHasTheSameBitsEveryTimeAmongOtherTraffic) {
  GatedDeltaSpec spec = {.dtype = dtype(), .lens = {70, 2}, .key_size = 8};
  const GatedDeltaRequest request = Normal(spec);
  std::vector<GatedDeltaRequest> traffic(23);
  for (int32_t i = 0; i < std::ssize(traffic); ++i) {
    spec.lens = {i % 3 == 0 ? 1 : 5 * i};
    traffic[i] = RandomGatedDeltaLike(spec, i);
  }
  ExpectTheSameBitsAmong(traffic, request, /*rounds=*/25);
}

TEST_P(GatedDeltaContract, GoodBadAndCancelledRequestsEachEndOnce) {
  GatedDeltaRequest bad = Normal();
  *bad.mutable_g() = bad.beta();
  ExpectEachToEndOnce(Normal(), bad, "logarithm");
}

TEST_P(GatedDeltaContract, VerifyReportsTheErrorAndChangesNoBit) {
  for (uint32_t seed = 0; seed < 12; ++seed) {
    const GatedDeltaSpec spec = {.dtype = dtype(),
                                 .lens = {9, 0, 70},
                                 .q_heads = seed % 2 == 0 ? 4 : 1,
                                 .k_heads = 2,
                                 .v_heads = seed % 2 == 0 ? 1 : 4,
                                 .key_size = 13,
                                 .value_size = 21,
                                 .g_per_channel = seed % 3 == 0};
    ExpectVerified(RandomGatedDeltaLike(spec, seed), 2 * Tolerance(dtype()), /*rows=*/79 * 4);
  }
}

}  // namespace
}  // namespace attnd::testing
