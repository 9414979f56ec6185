// What Softmax and GatedDelta refuse, beyond the checks that they share with attention.
#include "tests/service/faults.h"

namespace attnd::testing {
namespace {

void SetElement(v1::Tensor* tensor, int64_t index, float value) {
  std::vector<float> values = Floats(*tensor);
  values[index] = value;
  *tensor = TensorFromFloats(tensor->dtype(), tensor->shape(), values);
}

TEST(BadInput, Softmax) {
  using R = v1::SoftmaxRequest;
  ExpectEachRefused(
      NormalSoftmax(v1::DTYPE_FLOAT16, {4, 5, 7}),
      {
          {"no x", [](R& r) { r.clear_x(); }, {"x", "missing"}},
          {"bool x", [](R& r) { r.mutable_x()->set_dtype(v1::DTYPE_BOOL); }, {"x", "bool"}},
          {"a scalar", [](R& r) { *r.mutable_x() = Half({}); }, {"x", "rank 0"}},
          {"rank 5",
           [](R& r) { Reshape(r.mutable_x(), {1, 1, 4, 5, 7}); },
           {"x", "[1, 1, 4, 5, 7]", "rank 5"}},
          {"sent as float32",
           [](R& r) { Resize(r.mutable_x(), 560); },
           {"x", "560", "280", "float32"}},
          {"negative sizes", [](R& r) { Reshape(r.mutable_x(), {-4, -5, 7}); }, {"x", "negative"}},
          {"overflowing sizes",
           [](R& r) { Reshape(r.mutable_x(), {INT32_MAX, INT32_MAX, INT32_MAX}); },
           {"x", "--max-request-bytes"}},
          {"too many empty lines",
           [](R& r) { *r.mutable_x() = Half({1 << 20, 1 << 20, 0}); },
           {"1073741824 lines"}},
          {"an axis past the last",
           [](R& r) { r.set_axis(3); },
           {"axis", "3", "[4, 5, 7]", "-3 to 2"}},
          {"an axis before the first",
           [](R& r) { r.set_axis(INT32_MIN); },
           {"axis", "-2147483648"}},
          {"NaN scale", [](R& r) { r.set_scale(kNan); }, {"scale", "nan"}},
          {"negative max_bias", [](R& r) { r.set_max_bias(-8); }, {"max_bias", "-8"}},
          {"one sink", [](R& r) { r.add_sinks(0); }, {"sinks", "1", "4 heads"}},
          {"infinite sink",
           [](R& r) { Assign(r.mutable_sinks(), {0, kInf, 0, 0}); },
           {"sinks[1]", "inf"}},
          {"sinks along the heads",
           [](R& r) { Assign(r.mutable_sinks(), {0, 0, 0, 0}), r.set_axis(0); },
           {"sinks", "head axis"}},
          {"a mask of higher rank",
           [](R& r) { *r.mutable_mask() = Half({2, 4, 5, 7}); },
           {"mask", "[2, 4, 5, 7]", "[4, 5, 7]"}},
          {"a short mask",
           [](R& r) { *r.mutable_mask() = Half({7}), Resize(r.mutable_mask(), 7); },
           {"mask", "7 bytes", "14"}},
      });
}

TEST(BadInput, GatedDelta) {
  using R = v1::GatedDeltaRequest;
  // q and k [8, 2, 16], v [8, 4, 12], gates [8, 4] and states [2, 4, 16, 12].
  const R good = NormalGatedDelta(
      {.dtype = v1::DTYPE_FLOAT16, .lens = {3, 5}, .v_heads = 4, .key_size = 16, .value_size = 12});
  ExpectEachRefused(
      good,
      {
          {"no v", [](R& r) { r.clear_v(); }, {"v", "missing"}},
          {"mixed dtypes",
           [](R& r) { r.mutable_k()->set_dtype(v1::DTYPE_BFLOAT16); },
           {"k", "bfloat16", "float16"}},
          {"head size 257", [](R& r) { *r.mutable_v() = Half({8, 4, 257}); }, {"v", "257", "256"}},
          {"unequal head sizes",
           [](R& r) { *r.mutable_k() = Half({8, 2, 8}); },
           {"[8, 2, 16]", "[8, 2, 8]"}},
          {"fewer values",
           [](R& r) { *r.mutable_v() = Half({7, 4, 12}); },
           {"v", "[7, 4, 12]", "tokens"}},
          {"heads that do not nest",
           [](R& r) { *r.mutable_q() = Half({8, 6, 16}); },
           {"q", "v", "6 heads", "4 heads"}},
          {"cumulative lengths", [](R& r) { r.set_lens(1, 8); }, {"lens", "cumulative"}},
          {"infinite scale", [](R& r) { r.set_scale(kInf); }, {"scale", "inf"}},
          {"g for k's heads",
           [](R& r) { *r.mutable_g() = Half({8, 2}); },
           {"g", "[8, 2]", "[8, 4]", "[8, 4, 16]"}},
          {"g for v's channels",
           [](R& r) { *r.mutable_g() = Half({8, 4, 12}); },
           {"g", "[8, 4, 12]", "[8, 4, 16]"}},
          {"bool g", [](R& r) { r.mutable_g()->set_dtype(v1::DTYPE_BOOL); }, {"g", "bool"}},
          {"beta for each channel",
           [](R& r) { *r.mutable_beta() = Half({8, 4, 16}); },
           {"beta", "[8, 4, 16]", "[8, 4]"}},
          {"a short beta", [](R& r) { Resize(r.mutable_beta(), 64); }, {"beta", "64", "128"}},
          {"a float token_mask",
           [](R& r) { *r.mutable_token_mask() = Half({8}); },
           {"token_mask", "float16", "bool"}},
          {"a token_mask with a batch axis",
           [](R& r) { *r.mutable_token_mask() = RandomMask(v1::DTYPE_BOOL, {2, 4}); },
           {"token_mask", "[2, 4]", "[8]"}},
          {"a float16 state",
           [](R& r) { *r.mutable_initial_state() = Half({2, 4, 16, 12}); },
           {"initial_state", "float16", "float32"}},
          {"a transposed state",
           [](R& r) { Reshape(r.mutable_initial_state(), {2, 4, 12, 16}); },
           {"initial_state", "[2, 4, 12, 16]", "[2, 4, 16, 12]", "transposed"}},
          {"a positive g",
           [](R& r) { SetElement(r.mutable_g(), 7 * 4 + 2, 0.25); },
           {"g is 0.25", "sequence 1", "token 4", "head 2", "logarithm"}},
          {"the least positive g",
           [](R& r) { SetElement(r.mutable_g(), 0, 0x1p-149F); },
           {"g", "token 0"}},
          {"NaN g",
           [](R& r) { SetElement(r.mutable_g(), 5, kNan); },
           {"g is nan", "token 1", "head 1"}},
          {"NaN g with its sign set",
           [](R& r) { SetElement(r.mutable_g(), 5, -kNan); },
           {"g", "token 1", "head 1"}},
      });
}

TEST(BadInput, DecayIsCheckedOnLiveTokensAloneInEveryLayoutAndDType) {
  FakeServer server;
  for (const v1::Layout layout : {v1::LAYOUT_BHLD, v1::LAYOUT_BLHD}) {
    for (const v1::DType dtype : {v1::DTYPE_FLOAT32, v1::DTYPE_FLOAT16, v1::DTYPE_BFLOAT16}) {
      v1::GatedDeltaRequest request = NormalGatedDelta({.layout = layout,
                                                        .lens = {9, 601},
                                                        .q_heads = 3,
                                                        .key_size = 7,
                                                        .value_size = 2,
                                                        .g_dtype = dtype,
                                                        .g_per_channel = true});
      const auto set = [&](int64_t batch, int64_t token, float value) {
        const int64_t head = Axes(request.g(), layout).HeadIndex(batch * 601 + token, 2);
        SetElement(request.mutable_g(), head * 7 + 5, value);
      };
      set(0, 0, 0);
      set(0, 1, -0.0F);
      set(0, 2, -kInf);
      set(0, 9, 1);
      set(1, 599, kInf);
      EXPECT_TRUE(IsInvalid(server.Call(request),
                            {"g is inf", "sequence 1", "token 599", "head 2", "channel 5"}));
      *request.mutable_token_mask() =
          MaskWhere(v1::DTYPE_BOOL, {2, 601}, [](int64_t i) { return i == 601 + 599; });
      EXPECT_TRUE(MatchesReference(request, server.Call(request)));
    }
  }
}

TEST(Limits, EmptySequencesThatAskForHugeStatesAreRefused) {
  FakeServer server;
  v1::GatedDeltaRequest request;
  request.set_layout(v1::LAYOUT_BLHD);
  *request.mutable_q() = *request.mutable_k() = *request.mutable_v() =
      Half({1 << 20, 0, 1 << 16, 256});
  EXPECT_TRUE(IsInvalid(server.Call(request), {"state", "--max-reply-bytes"}));
}

TEST(Limits, EveryOperationIsHeldToItsEstimatedArithmetic) {
  FakeServer server({.limits = {.compute_seconds = 0.001}});
  EXPECT_TRUE(IsInvalid(server.Call(NormalSoftmax(v1::DTYPE_FLOAT32, {100'000})),
                        {"--max-compute-seconds"}));
  EXPECT_TRUE(
      IsInvalid(server.Call(NormalGatedDelta({.lens = {1000}})), {"--max-compute-seconds"}));
}

}  // namespace
}  // namespace attnd::testing
