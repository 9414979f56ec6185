// What Softmax computes and promises.
#include <cfloat>
#include <cmath>
#include <set>
#include <string_view>

#include "absl/strings/str_join.h"
#include "tests/contract/contract.h"

namespace attnd::testing {
namespace {

using std::log;
using v1::SoftmaxRequest;
using Sizes = std::vector<int64_t>;

class SoftmaxContract : public Contract {
 protected:
  static SoftmaxRequest Normal(Shape shape) { return NormalSoftmax(dtype(), shape); }

  static SoftmaxRequest Of(Shape shape, const std::vector<float>& x) {
    SoftmaxRequest request;
    *request.mutable_x() = TensorFromFloats(dtype(), shape, x);
    return request;
  }

  ::testing::AssertionResult IsRight(const SoftmaxRequest& request) {
    return MatchesReference(request, Call(request)) << ": " << Describe(request);
  }

  void ExpectResult(const SoftmaxRequest& request, const std::vector<double>& out) {
    const SoftmaxAnswer answer = Call(request);
    ASSERT_EQ(answer.status(), absl::OkStatus());
    ExpectNear("out", answer->out(), out, Tolerance(dtype()));
  }

  // A second row starts at another alignment, but doubles the reference's time.
  static int32_t RowsOf(int32_t length) { return length < 500'000 ? 2 : 1; }

  std::string_view StrategyOf(int32_t length) const {
    const SoftmaxIndex shape = {1, 1, RowsOf(length), length};
    const SoftmaxProblem problem = {.dtype = KernelDType(dtype()),
                                    .shape = shape,
                                    .x_strides = DenseStrides(shape),
                                    .out_strides = DenseStrides(shape)};
    return device().kernels().Plan(problem).value().kernels.front();
  }

  // Bisects between `low` and `high`, in steps of `step`, and adds the lengths on both sides of
  // each change of strategy and the one halfway between them.
  void AddChanges(int32_t low, int32_t high, int32_t step, std::set<int32_t>& lengths) const {
    if (StrategyOf(low) == StrategyOf(high)) return;
    if (high - low == step) {
      lengths.insert({low, low + step / 2, high});
      return;
    }
    const int32_t middle = low + (high - low) / step / 2 * step;
    AddChanges(low, middle, step, lengths);
    AddChanges(middle, high, step, lengths);
  }
};

ATTND_INSTANTIATE_CONTRACT(SoftmaxContract);

TEST_P(SoftmaxContract, ScaleComesBeforeTheMask) {
  SoftmaxRequest request = Of({2}, {0, 2});
  ExpectResult(request, {1 / (1 + std::exp(2)), 1 / (1 + std::exp(-2))});
  request.set_scale(0.5);
  *request.mutable_mask() = TensorFromFloats(dtype(), {2}, {1, 0});
  ExpectResult(request, {0.5, 0.5});
}

TEST_P(SoftmaxContract, RowsOfMinusInfinityOrWhollyHiddenAreZeros) {
  SoftmaxRequest request = Of({3, 2}, {-kInf, -kInf, 0, 0, -kInf, 5});
  ExpectResult(request, {0, 0, 0.5, 0.5, 0, 1});
  for (const v1::DType mask : kMaskDTypes) {
    *request.mutable_mask() = MaskWhere(mask, {3, 1}, [](int64_t row) { return row == 1; });
    ExpectResult(request, {0, 0, 0, 0, 0, 1});
  }
  // In a long row, whole slices are empty too.
  std::vector<float> x(2 * 60'001, -kInf);
  x.back() = 1;
  EXPECT_TRUE(IsRight(Of({2, 60'001}, x)));
}

TEST_P(SoftmaxContract, ExtremeValuesDoNotOverflow) {
  ExpectResult(Of({2, 3}, {-6e4, 6e4, 6e4, -6e4, -6e4, -kInf}), {0, 0.5, 0.5, 0.5, 0.5, 0});
  SoftmaxRequest request = Of({2, 2}, {0, 0, 0, 0});
  *request.mutable_mask() =
      TensorFromFloats(v1::DTYPE_FLOAT32, {2, 2}, {-FLT_MAX, -FLT_MAX, -FLT_MAX, 0});
  ExpectResult(request, {0.5, 0.5, 0, 1});
}

TEST_P(SoftmaxContract, MaxBiasGivesSixHeadsTheirSlopes) {
  SoftmaxRequest request = Of({6, 1, 2}, std::vector<float>(12));
  request.set_max_bias(8);
  *request.mutable_mask() = TensorFromFloats(dtype(), {2}, {0, 4});
  std::vector<double> out;
  for (const double slope : {1. / 4, 1. / 16, 1. / 64, 1. / 256, 1. / 2, 1. / 8}) {
    out.insert(out.end(), {1 / (1 + std::exp(4 * slope)), 1 / (1 + std::exp(-4 * slope))});
  }
  ExpectResult(request, out);
}

TEST_P(SoftmaxContract, SinkTakesAShareThatIsNotReturned) {
  SoftmaxRequest request = Of({2, 1, 2}, {0, 0, 0, 0});
  Assign(request.mutable_sinks(), {static_cast<float>(log(6)), -kInf});
  ExpectResult(request, {0.125, 0.125, 0.5, 0.5});
}

TEST_P(SoftmaxContract, TakesEveryAxisOfEveryRank) {
  SoftmaxRequest hand = Of({2, 3}, {0, 0, 0, 0, 0, -kInf});
  hand.set_axis(0);
  ExpectResult(hand, {0.5, 0.5, 1, 0.5, 0.5, 0});

  const Sizes shape = {4, 6, 5, 19};
  const Sizes mask = {2, 3, 5, 19};
  for (int rank = 1; rank <= 4; ++rank) {
    SoftmaxRequest request = Normal(Shape(shape).last(rank));
    request.set_max_bias(4);
    for (int axis = -rank; axis < rank; ++axis) {
      request.set_axis(axis);
      *request.mutable_mask() =
          RandomMask(axis < 0 ? v1::DTYPE_BOOL : dtype(), Shape(mask).last(rank));
      EXPECT_TRUE(IsRight(request));
      ExpectVerified(request, Tolerance(dtype()),
                     ElementCount(request.x().shape()) / request.x().shape((axis + rank) % rank));
    }
  }
}

TEST_P(SoftmaxContract, TakesRowsOfAnyLength) {
  for (const int64_t length : {1, 2, 77, 517, 781, 1025, 12'289, 60'000, 643'251}) {
    SoftmaxRequest request = Normal({length > 100'000 ? 1 : 3, length});
    EXPECT_TRUE(IsRight(request));
    *request.mutable_mask() = RandomMask(kMaskDTypes[(length + dtype()) % 4], {length});
    request.add_sinks(2);
    EXPECT_TRUE(IsRight(request));
  }
}

TEST_P(SoftmaxContract, IsRightOnBothSidesOfEachChangeOfStrategy) {
  // A strategy may also go by whether rows are aligned, so those and odd ones are searched apart.
  std::set<int32_t> lengths;
  for (int32_t low = 2; low < 1 << 21; low *= 2) {
    AddChanges(low - 1, 2 * low - 1, 2, lengths);
    if (low >= 8) AddChanges(low, 2 * low, 8, lengths);
  }
  std::set<std::string> strategies;
  for (const int32_t length : lengths) {
    const SoftmaxRequest request = Normal({RowsOf(length), length});
    const SoftmaxAnswer answer = Call(request);
    ASSERT_TRUE(MatchesReference(request, answer)) << length;
    EXPECT_EQ(answer->stats().kernel(), StrategyOf(length)) << length;
    strategies.insert(answer->stats().kernel());
  }
  // Short rows, registers, shared memory, a cluster, and two passes.
  EXPECT_GE(strategies.size(), OnHopper() ? 5 : 2) << ::testing::PrintToString(strategies);
}

TEST_P(SoftmaxContract, MaskBatchesAndHeadsRepeat) {
  SoftmaxRequest hand = Of({4, 1, 2}, std::vector<float>(8));
  *hand.mutable_mask() = PackBoolMask({2, 1, 2}, {1, 0, 0, 1}).value();
  ExpectResult(hand, {1, 0, 0, 1, 1, 0, 0, 1});

  SoftmaxRequest request = Normal({6, 4, 5, 33});
  for (const v1::DType mask : kMaskDTypes) {
    for (const Sizes& shape : std::vector<Sizes>{{3, 2, 5, 33}, {1, 4, 1, 33}, {33}, {5, 1}, {}}) {
      *request.mutable_mask() = RandomMask(mask, shape);
      EXPECT_TRUE(IsRight(request));
    }
  }
}

TEST_P(SoftmaxContract, EmptyTensorsGiveEmptyResults) {
  for (const Sizes& shape : std::vector<Sizes>{{0}, {0, 5}, {5, 0}, {3, 0, 2, 7}, {0, 0, 0, 0}}) {
    SoftmaxRequest request = Normal(shape);
    EXPECT_TRUE(IsRight(request));
    *request.mutable_mask() = RandomMask(v1::DTYPE_BOOL, shape);
    request.set_axis(0);
    request.set_verify(true);
    EXPECT_TRUE(IsRight(request));
  }
}

TEST_P(SoftmaxContract, VerifyAllowsForARowThatUnderflows) {
  SoftmaxRequest request = Normal({200'000});
  request.set_verify(true);
  const SoftmaxAnswer answer = Call(request);
  ASSERT_TRUE(MatchesReference(request, answer));
  EXPECT_TRUE(answer->verification().passed());
}

TEST_P(SoftmaxContract, PoisonInHiddenElementsOrOtherRowsChangesNoBit) {
  for (const int64_t length : {13, 520, 20'001}) {
    const auto hidden = [&](int64_t i) { return i % length % 3 == 1; };
    for (const v1::DType mask : {v1::DTYPE_BOOL, dtype()}) {
      SoftmaxRequest request = Normal({3, length});
      *request.mutable_mask() = MaskWhere(mask, {length}, hidden);
      const auto middle_row = [&] {
        const absl::Cord out = Call(request).value().out().data();
        return out.Subcord(out.size() / 3, out.size() / 3);
      };
      const absl::Cord clean = middle_row();
      std::vector<float> x = Floats(request.x());
      for (const float poison : kPoisons) {
        for (int64_t i = 0; i < std::ssize(x); ++i) {
          if (hidden(i) || i / length != 1) x[i] = poison;
        }
        *request.mutable_x() = TensorFromFloats(dtype(), {3, length}, x);
        EXPECT_TRUE(clean == middle_row()) << poison << " in " << Describe(request);
      }
    }
  }
}

TEST_P(SoftmaxContract, VisibleNanOrInfinityShowsInItsLine) {
  for (const int64_t length : {7, 517, 60'001}) {
    for (const float poison : {kNan, INFINITY}) {
      std::vector<float> x(length);
      x[3] = poison;
      EXPECT_TRUE(std::isnan(Floats(Call(Of({length}, x)).value().out())[3]))
          << poison << " among " << length;
    }
  }
}

TEST_P(SoftmaxContract, PoisonInAnotherRequestChangesNoBit) {
  const SoftmaxRequest neighbour = Of({3, 7}, std::vector(21, kNan));
  for (const int64_t length : {7, 517, 60'001}) {
    const SoftmaxRequest request = Normal({3, length});
    const SoftmaxAnswer alone = Call(request);
    EXPECT_TRUE(SameBits(alone, CallTogether<SoftmaxRequest>({neighbour, request, neighbour})[1]));
    ASSERT_TRUE(Call(Of({4, length}, std::vector(4 * length, kNan))).ok());
    EXPECT_TRUE(SameBits(alone, Call(request))) << "after one that used the same memory";
  }
}

TEST_P(SoftmaxContract, RandomRequestsMatchTheReference) {
  ExpectRandomRequestsRight(backend().random_cases * 2 / 3,
                            [](uint32_t seed) { return RandomSoftmax(dtype(), 70'000, seed); });
}

TEST_P(SoftmaxContract, AnySmallRequestsShareABatchAndKeepTheirBits) {
  std::vector<SoftmaxRequest> requests = {Normal({2, 77}), Normal({0, 3}), Normal({5, 77}),
                                          Normal({200'001})};
  for (uint32_t seed = 0; seed < 12; ++seed) {
    requests.push_back(RandomSoftmax(seed % 3 == 0 ? v1::DTYPE_FLOAT16 : dtype(), 9000, seed));
  }
  requests.push_back(Normal({170'003}));
  ExpectOneBatchAndTheSameBitsAsAlone(requests);
}

TEST_P(SoftmaxContract, ARequestHasTheSameBitsEveryTimeAmongOtherTraffic) {
  std::vector<SoftmaxRequest> traffic(23);
  for (uint32_t i = 0; i < traffic.size(); ++i) traffic[i] = RandomSoftmax(dtype(), 3000, i);
  ExpectTheSameBitsAmong(traffic, Normal({3, 781}), /*rounds=*/25);
}

TEST_P(SoftmaxContract, GoodBadAndCancelledRequestsEachEndOnce) {
  SoftmaxRequest bad = Normal({5, 33});
  bad.set_axis(2);
  ExpectEachToEndOnce(Normal({5, 33}), bad, "axis");
}

TEST_P(SoftmaxContract, MaskThatDoesNotBroadcastIsRefusedWithBothShapes) {
  SoftmaxRequest request = Normal({6, 4, 5, 33});
  for (const Sizes& shape : std::vector<Sizes>{{4, 4, 5, 33}, {3, 5, 33}, {33, 5}, {11}}) {
    *request.mutable_mask() = RandomMask(dtype(), shape);
    EXPECT_TRUE(IsInvalid(Call(request),
                          {"mask", "[" + absl::StrJoin(shape, ", ") + "]", "[6, 4, 5, 33]"}));
  }
}

// Float32 alone, which shows an error in the sum that the other dtypes' rounding would hide.
class HugeSoftmaxContract : public Contract {};

TEST_P(HugeSoftmaxContract, TakesARowOfSixteenMillion) {
  TestServer server(backend().open(160 << 20, 1 << 20).value());
  const SoftmaxRequest request = NormalSoftmax(dtype(), {1 << 24});
  EXPECT_TRUE(MatchesReference(request, server.Call(request)));
}

INSTANTIATE_TEST_SUITE_P(Fake, HugeSoftmaxContract, ::testing::Values(OnBackend("Fake").front()),
                         NameOfDType);
INSTANTIATE_TEST_SUITE_P(Cpu, HugeSoftmaxContract, ::testing::Values(OnBackend("Cpu").front()),
                         NameOfDType);
INSTANTIATE_TEST_SUITE_P(Cuda, HugeSoftmaxContract, ::testing::Values(OnBackend("Cuda").front()),
                         NameOfDType);

}  // namespace
}  // namespace attnd::testing
