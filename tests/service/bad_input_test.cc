// Malformed requests and requests past a limit are refused with the cause, and fail alone.
#include <cstdint>
#include <string>
#include <vector>

#include "tests/service/faults.h"

namespace attnd::testing {
namespace {

// q [8, 4, 16], k and v [11, 2, 16], in two sequences.
Request Packed() {
  return NormalRequest(
      {.dtype = v1::DTYPE_FLOAT16, .q_lens = {3, 5}, .kv_lens = {4, 7}, .heads = 4, .kv_heads = 2});
}

// q [2, 4, 5, 16], k and v [2, 2, 7, 16].
Request Padded() {
  return NormalRequest({.dtype = v1::DTYPE_FLOAT16,
                        .layout = v1::LAYOUT_BHLD,
                        .q_lens = {3, 5},
                        .kv_lens = {4, 7},
                        .heads = 4,
                        .kv_heads = 2});
}

TEST(BadInput, Tensors) {
  ExpectEachRefused(
      Packed(),
      {
          {"empty request", [](Request& r) { r.Clear(); }, {"q"}},
          {"no k", [](Request& r) { r.clear_k(); }, {"k"}},
          {"no data", [](Request& r) { r.mutable_v()->clear_data(); }, {"v", "0 bytes", "704"}},
          {"a byte short",
           [](Request& r) { Resize(r.mutable_q(), 1023); },
           {"q", "1023", "[8, 4, 16]", "1024"}},
          {"a byte over", [](Request& r) { Resize(r.mutable_v(), 705); }, {"v", "705", "704"}},
          {"sent as float32",
           [](Request& r) { Resize(r.mutable_k(), 1408); },
           {"k", "1408", "704", "float16", "float32"}},
          {"errors that cancel out",
           [](Request& r) { Resize(r.mutable_k(), 702), Resize(r.mutable_v(), 706); },
           {"k", "702"}},
          {"no dtype", [](Request& r) { r.mutable_q()->clear_dtype(); }, {"q", "dtype"}},
          {"unknown dtype",
           [](Request& r) { r.mutable_k()->set_dtype(static_cast<v1::DType>(77)); },
           {"k", "dtype", "77"}},
          {"bool q",
           [](Request& r) { *r.mutable_q() = RandomMask(v1::DTYPE_BOOL, {8, 4, 16}); },
           {"q", "bool"}},
          {"mixed dtypes",
           [](Request& r) { r.mutable_v()->set_dtype(v1::DTYPE_BFLOAT16); },
           {"v", "bfloat16", "float16"}},
          {"unknown layout",
           [](Request& r) { r.set_layout(static_cast<v1::Layout>(12)); },
           {"layout", "12"}},
          {"no layout for rank 4",
           [](Request& r) { Reshape(r.mutable_q(), {1, 8, 4, 16}); },
           {"q", "[1, 8, 4, 16]", "layout"}},
          {"padded layout for rank 3",
           [](Request& r) { r.set_layout(v1::LAYOUT_BLHD); },
           {"q", "[8, 4, 16]", "blhd"}},
          {"no shape", [](Request& r) { r.mutable_v()->clear_shape(); }, {"v", "[]"}},
          {"negative sizes",
           [](Request& r) { Reshape(r.mutable_q(), {-8, -4, 16}); },
           {"q", "[-8, -4, 16]", "negative"}},
          // The product is 512 modulo 2^64, so it would agree with the data.
          {"overflowing sizes",
           [](Request& r) { Reshape(r.mutable_q(), {(int64_t{1} << 58) + 8, 4, 16}); },
           {"q", "--max-request-bytes"}},
          {"a size past 32 bits",
           [](Request& r) { Reshape(r.mutable_k(), {(int64_t{1} << 32) + 11, 2, 16}); },
           {"k", "4294967307"}},
          {"the largest sizes",
           [](Request& r) { Reshape(r.mutable_k(), {INT64_MAX, INT64_MAX, INT64_MAX}); },
           {"k", "--max-request-bytes"}},
          {"no heads", [](Request& r) { *r.mutable_k() = Half({11, 0, 16}); }, {"k", "0 heads"}},
          {"head size 0",
           [](Request& r) { *r.mutable_v() = Half({11, 2, 0}); },
           {"v", "head size 0"}},
          {"head size 577",
           [](Request& r) { *r.mutable_v() = Half({11, 2, 577}); },
           {"v", "577", "576"}},
          {"unequal head sizes",
           [](Request& r) { *r.mutable_k() = Half({11, 2, 8}); },
           {"[8, 4, 16]", "[11, 2, 8]"}},
          {"more key heads",
           [](Request& r) { *r.mutable_k() = *r.mutable_v() = Half({11, 8, 16}); },
           {"4 heads", "8 heads"}},
          {"fewer values than keys",
           [](Request& r) { *r.mutable_v() = Half({10, 2, 16}); },
           {"v", "[10, 2, 16]", "[11, 2, 16]"}},
      });
}

TEST(BadInput, PackedLengths) {
  ExpectEachRefused(
      Packed(), {
                    {"negative", [](Request& r) { r.set_q_lens(1, -1); }, {"q_lens[1]", "-1"}},
                    {"too long", [](Request& r) { r.set_kv_lens(1, 8); }, {"kv_lens", "12", "11"}},
                    {"a sum that overflows",
                     [](Request& r) { Assign(r.mutable_q_lens(), {INT32_MAX, INT32_MAX}); },
                     {"q_lens", "4294967294"}},
                    {"cumulative",
                     [](Request& r) { Assign(r.mutable_q_lens(), {3, 8}); },
                     {"q_lens", "cumulative"}},
                    {"unequal counts", [](Request& r) { r.add_kv_lens(0); }, {"kv_lens", "3", "2"}},
                    {"no kv_lens", [](Request& r) { r.clear_kv_lens(); }, {"q_lens", "kv_lens"}},
                    {"too many offsets",
                     [](Request& r) { Assign(r.mutable_q_offsets(), {0, 0, 0}); },
                     {"q_offsets", "3", "2"}},
                });
}

TEST(BadInput, Options) {
  ExpectEachRefused(
      Packed(),
      {
          {"NaN scale", [](Request& r) { r.set_scale(kNan); }, {"scale", "nan"}},
          {"infinite scale", [](Request& r) { r.set_scale(-kInf); }, {"scale", "-inf"}},
          {"negative softcap", [](Request& r) { r.set_softcap(-2); }, {"softcap", "-2"}},
          {"NaN softcap", [](Request& r) { r.set_softcap(kNan); }, {"softcap", "nan"}},
          {"negative max_bias", [](Request& r) { r.set_max_bias(-8); }, {"max_bias", "-8"}},
          {"infinite max_bias", [](Request& r) { r.set_max_bias(kInf); }, {"max_bias", "inf"}},
          {"window_left -1",
           [](Request& r) { r.set_window_left(-1); },
           {"window_left", "-1", "unset"}},
          {"window_right -1",
           [](Request& r) { r.set_window_right(-1); },
           {"window_right", "-1", "unset"}},
          {"a slope for each key head",
           [](Request& r) { Assign(r.mutable_alibi_slopes(), {1, 1}); },
           {"alibi_slopes", "2", "4"}},
          {"infinite slope",
           [](Request& r) { Assign(r.mutable_alibi_slopes(), {1, -kInf, 1, 1}); },
           {"alibi_slopes[1]", "-inf"}},
          {"one sink", [](Request& r) { r.add_sinks(0); }, {"sinks", "1", "4"}},
          {"NaN sink",
           [](Request& r) { Assign(r.mutable_sinks(), {0, 0, kNan, 0}); },
           {"sinks[2]", "nan"}},
          {"infinite sink",
           [](Request& r) { Assign(r.mutable_sinks(), {kInf, 0, 0, 0}); },
           {"sinks[0]", "inf"}},
      });
}

TEST(BadInput, PaddedBatchesAndMasks) {
  Request good = Padded();
  *good.mutable_mask() = RandomMask(v1::DTYPE_BOOL, {2, 1, 5, 7});
  ExpectEachRefused(
      good,
      {
          {"a length past the row",
           [](Request& r) { r.set_kv_lens(0, 8); },
           {"kv_lens[0]", "8", "7"}},
          {"a length too few",
           [](Request& r) { r.mutable_q_lens()->RemoveLast(); },
           {"q_lens", "1", "2"}},
          {"no kv_lens", [](Request& r) { r.clear_kv_lens(); }, {"kv_lens"}},
          {"another batch size",
           [](Request& r) { *r.mutable_k() = *r.mutable_v() = Half({3, 2, 7, 16}); },
           {"k", "[3, 2, 7, 16]", "batch"}},
          {"only k shared",
           [](Request& r) { *r.mutable_k() = Half({1, 2, 7, 16}); },
           {"v", "[1, 2, 7, 16]"}},
          {"a byte for each bool",
           [](Request& r) { Resize(r.mutable_mask(), 70); },
           {"mask", "70", "10", "bit"}},
          {"bool rows run together",
           [](Request& r) { Resize(r.mutable_mask(), 9); },
           {"mask", "9", "new byte"}},
          {"no mask dtype", [](Request& r) { r.mutable_mask()->clear_dtype(); }, {"mask", "dtype"}},
          {"rank 5",
           [](Request& r) { Reshape(r.mutable_mask(), {1, 2, 1, 5, 7}); },
           {"mask", "rank 5"}},
          {"negative size",
           [](Request& r) { Reshape(r.mutable_mask(), {-2, -1, 5, 7}); },
           {"mask", "negative"}},
          {"overflowing sizes",
           [](Request& r) { Reshape(r.mutable_mask(), {INT32_MAX, INT32_MAX, INT32_MAX, 7}); },
           {"mask", "--max-request-bytes"}},
          {"transposed",
           [](Request& r) { *r.mutable_mask() = Half({7, 5}); },
           {"[7, 5]", "[2, 4, 5, 7]", "transposed"}},
          {"batch by keys",
           [](Request& r) { *r.mutable_mask() = Half({2, 7}); },
           {"[2, 7]", "[batch, 1, 1, keys]"}},
          {"a batch that is no divisor",
           [](Request& r) { *r.mutable_mask() = Half({4, 1, 1, 7}); },
           {"[4, 1, 1, 7]", "batch"}},
          {"no mask heads",
           [](Request& r) { *r.mutable_mask() = Half({0, 5, 7}); },
           {"mask", "[0, 5, 7]"}},
          {"a list",
           [](Request& r) { *r.mutable_masks() = PackMaskList({}, {-1, -1}).value(); },
           {"masks", "padded"}},
      });
}

TEST(BadInput, MaskLists) {
  Request good = Packed();
  *good.mutable_masks() = PackMaskList({Half({3, 4}), Half({7})}, {0, 1}).value();
  ExpectEachRefused(
      good, {
                {"one mask for two sequences",
                 [](Request& r) { *r.mutable_mask() = Half({8, 11}); },
                 {"mask", "masks", "2"}},
                {"an index too few",
                 [](Request& r) { r.mutable_masks()->mutable_indices()->RemoveLast(); },
                 {"masks.indices", "1", "2"}},
                {"an index past the end",
                 [](Request& r) { r.mutable_masks()->set_indices(1, 2); },
                 {"masks.indices[1]", "2"}},
                {"index -2",
                 [](Request& r) { r.mutable_masks()->set_indices(0, -2); },
                 {"masks.indices[0]", "-2"}},
                {"another sequence's mask",
                 [](Request& r) { r.mutable_masks()->set_indices(1, 0); },
                 {"masks[0]", "[1, 3, 4]", "[4, 5, 7]"}},
                {"a size too few",
                 [](Request& r) { r.mutable_masks()->mutable_shapes()->RemoveLast(); },
                 {"masks.shapes", "5"}},
                {"negative size",
                 [](Request& r) { r.mutable_masks()->set_shapes(4, -1); },
                 {"masks[1]", "negative"}},
                {"unknown dtype",
                 [](Request& r) { r.mutable_masks()->set_dtypes(1, static_cast<v1::DType>(-5)); },
                 {"masks", "-5"}},
                {"too few bytes",
                 [](Request& r) { r.mutable_masks()->set_data("abc"); },
                 {"masks", "3", "38"}},
            });
}

TEST(BadInput, OneMalformedRequestAmongFiftyFailsAlone) {
  FakeServer server;
  std::vector<Request> requests;
  for (int32_t i = 0; i <= 50; ++i) {
    requests.push_back(NormalRequest({.q_lens = {1 + i % 7}, .kv_lens = {1 + i}, .seed = 1U + i}));
  }
  Resize(requests[25].mutable_k(), 100);
  std::vector<Pending> calls;
  calls.reserve(requests.size());
  for (const Request& request : requests) calls.push_back(Send(server.client(), request));
  for (size_t i = 0; i < calls.size(); ++i) {
    const Answer answer = calls[i].answer.get();
    EXPECT_TRUE(i == 25 ? IsInvalid(answer, {"k", "100"}) : MatchesReference(requests[i], answer))
        << i;
  }
}

TEST(Limits, EachIsNamedWithItsFlagAndAllowsWhatIsWithinIt) {
  // Takes 3,072 bytes and returns 1,088.
  const Request within = NormalRequest({.q_lens = {4, 4}, .kv_lens = {4, 4}});
  const Request past = NormalRequest({.q_lens = {40, 40, 40}, .kv_lens = {400, 400, 400}});
  const auto expect = [&](const Limits& limits, const std::vector<std::string>& words) {
    FakeServer server({.limits = limits});
    EXPECT_TRUE(IsInvalid(server.Attend(past), words));
    EXPECT_TRUE(MatchesReference(within, server.Attend(within)));
  };
  expect({.request_bytes = 3072}, {"3072", "--max-request-bytes"});
  expect({.reply_bytes = 1088}, {"1088", "--max-reply-bytes"});
  expect({.sequences = 2}, {"3 sequences", "2", "--max-sequences"});
  expect({.compute_seconds = 0.001}, {"0.001", "--max-compute-seconds"});
  // It could never be admitted, so it must not get a status that invites another try.
  expect({.in_flight_bytes = 10000}, {"10000", "--max-in-flight-bytes"});
}

TEST(Limits, RequestLargerThanTheDeviceIsRefused) {
  TestServer server(FakeDevice::Create({.memory_bytes = 1 << 16}));
  EXPECT_TRUE(
      IsInvalid(server.Attend(NormalRequest({.kv_lens = {1000}})), {"65536", "--device-memory"}));
}

TEST(Limits, SmallRequestForAHugeReplyIsRefused) {
  // 4 MB in, 2.3 GB out.
  FakeServer server;
  EXPECT_TRUE(IsInvalid(
      server.Attend(NormalRequest(
          {.q_lens = {1'000'000}, .kv_lens = {1}, .heads = 1, .key_size = 1, .value_size = 576})),
      {"2308000000", "--max-reply-bytes"}));
}

TEST(Limits, SmallRequestForHoursOfArithmeticIsRefused) {
  TestServer server(CpuDeviceForTest());
  EXPECT_TRUE(IsInvalid(server.Attend(FlatRequest(v1::DTYPE_FLOAT16, 2'000'000, 2'000'000)),
                        {"--max-compute-seconds"}));
}

}  // namespace
}  // namespace attnd::testing
