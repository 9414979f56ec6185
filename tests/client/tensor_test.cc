#include "attnd/tensor.h"

#include <bit>
#include <cfloat>
#include <string>

#include "client/cpp/payload.h"
#include "gmock/gmock.h"
#include "tests/support/checks.h"

namespace attnd::testing {
namespace {

using client_internal::RestorePayload;
using client_internal::TakePayload;
using ::testing::ElementsAre;
using ::testing::IsNan;

std::vector<float> Rounded(v1::DType dtype, absl::Span<const float> values) {
  return Floats(TensorFromFloats(dtype, {std::ssize(values)}, values));
}

TEST(Tensor, FloatsTravelLittleEndian) {
  EXPECT_EQ(TensorFromFloats(v1::DTYPE_FLOAT32, {1}, {-2.5}).data(),
            std::string("\0\0\x20\xc0", 4));
  EXPECT_EQ(TensorFromFloats(v1::DTYPE_FLOAT16, {1}, {-2.5}).data(), std::string("\0\xc1", 2));
  EXPECT_EQ(TensorFromFloats(v1::DTYPE_BFLOAT16, {1}, {-2.5}).data(), "\x20\xc0");
}

TEST(Tensor, FloatsRoundToNearestEven) {
  EXPECT_THAT(Rounded(v1::DTYPE_FLOAT16, {2049, 2051, 2049.5, 0x1p-24, 70000, -kInf, kNan}),
              ElementsAre(2048, 2052, 2050, 0x1p-24, kInf, -kInf, IsNan()));
  EXPECT_THAT(Rounded(v1::DTYPE_BFLOAT16,
                      {257, 259, 257.5, FLT_MAX, -kInf, std::bit_cast<float>(0xffffffffU)}),
              ElementsAre(256, 260, 258, kInf, -kInf, IsNan()));
}

TEST(Tensor, CopyIsIndependentOfItsSource) {
  std::vector<float> values(1000, 1);
  const v1::Tensor tensor = CopyTensor(v1::DTYPE_FLOAT32, {1000}, std::as_bytes(std::span(values)));
  values[0] = 2;
  EXPECT_EQ(Floats(tensor)[0], 1);
}

TEST(Tensor, BorrowSharesMemoryAndHoldsItsOwner) {
  const auto values = std::make_shared<std::vector<float>>(1000);
  v1::Tensor tensor =
      BorrowTensor(v1::DTYPE_FLOAT32, {1000}, std::as_bytes(std::span(*values)), values);
  EXPECT_EQ(static_cast<const void*>(tensor.data().TryFlat().value_or("").data()), values->data());
  EXPECT_EQ(values.use_count(), 2);
  tensor.Clear();
  EXPECT_EQ(values.use_count(), 1);
}

TEST(Tensor, OnlyWellFormedFloatsCanBeRead) {
  EXPECT_TRUE(IsInvalid(TensorToFloats(TensorFromFloats(v1::DTYPE_FLOAT16, {3}, {1, 2})).status(),
                        {"4 bytes", "[3]", "float16", "6"}));
  EXPECT_TRUE(IsInvalid(TensorToFloats(PackBoolMask({1}, {1}).value()).status(), {"bool"}));
  EXPECT_TRUE(IsInvalid(TensorToFloats({}).status(), {"dtype"}));
}

TEST(BoolMask, RowsStartOnANewByteWithTheLowestBit) {
  const auto mask = PackBoolMask({2, 9}, {1, 0, 0, 0, 0, 0, 0, 7, 1, 0, 1, 1, 0, 0, 0, 0, 0, 1});
  EXPECT_EQ(mask.value().data(), "\x81\x01\x06\x01");
  EXPECT_EQ(PackBoolMask({}, {1}).value().data(), "\x01");
  EXPECT_EQ(PackBoolMask({3, 0}, {}).value().data(), "");
}

TEST(BoolMask, ShapeMustFitTheElements) {
  EXPECT_TRUE(IsInvalid(PackBoolMask({3}, {1, 1}).status(), {"2 elements", "[3]"}));
  EXPECT_TRUE(IsInvalid(PackBoolMask({-1, -2}, {1, 1}).status(), {"[-1, -2]"}));
  EXPECT_TRUE(
      IsInvalid(PackBoolMask({int64_t{1} << 32, int64_t{1} << 32}, {}).status(), {"0 elements"}));
}

TEST(MaskList, ShapesGrowToThreeAxesAndDataIsJoined) {
  const v1::MaskList list = PackMaskList({PackBoolMask({2, 1}, {1, 1}).value(),
                                          TensorFromFloats(v1::DTYPE_BFLOAT16, {1}, {-2.5})},
                                         {1, -1, 0})
                                .value();
  EXPECT_THAT(list.indices(), ElementsAre(1, -1, 0));
  EXPECT_THAT(list.dtypes(), ElementsAre(v1::DTYPE_BOOL, v1::DTYPE_BFLOAT16));
  EXPECT_THAT(list.shapes(), ElementsAre(1, 2, 1, 1, 1, 1));
  EXPECT_EQ(list.data(), "\x01\x01\x20\xc0");
}

TEST(MaskList, RefusesWhatJoiningWouldHide) {
  const auto pack = [](Shape shape, absl::Span<const float> values) {
    return PackMaskList({TensorFromFloats(v1::DTYPE_FLOAT32, shape, values)}, {0}).status();
  };
  EXPECT_TRUE(IsInvalid(pack({1, 1, 1, 1}, {0}), {"masks[0]", "[1, 1, 1, 1]"}));
  EXPECT_TRUE(IsInvalid(pack({2}, {0}), {"masks[0]", "4 bytes", "8"}));
  EXPECT_TRUE(IsInvalid(pack({0, int64_t{1} << 32}, {}), {"masks[0]", "32 bits"}));
}

TEST(Payload, MustFillAReplyExactly) {
  v1::AttentionReply reply;
  *reply.mutable_lse() = TensorFromFloats(v1::DTYPE_FLOAT32, {1}, {3});
  *reply.mutable_out() = TensorFromFloats(v1::DTYPE_FLOAT16, {1, 2}, {1, 2});
  const absl::Cord payload = TakePayload(reply).value();
  EXPECT_FALSE(reply.out().has_data() || reply.lse().has_data());
  EXPECT_TRUE(FailsWith(RestorePayload(payload.Subcord(0, 7), reply), absl::StatusCode::kInternal,
                        {"lse"}));
  EXPECT_TRUE(FailsWith(RestorePayload(absl::Cord("123456789"), reply), absl::StatusCode::kInternal,
                        {"1"}));
  ASSERT_EQ(RestorePayload(payload, reply), absl::OkStatus());
  EXPECT_THAT(Floats(reply.out()), ElementsAre(1, 2));
  EXPECT_THAT(Floats(reply.lse()), ElementsAre(3));
}

}  // namespace
}  // namespace attnd::testing
