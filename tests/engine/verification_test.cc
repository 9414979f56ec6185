#include <array>
#include <cfloat>
#include <cmath>
#include <future>
#include <string>

#include "server/ops/cache/operations.h"
#include "tests/engine/engine_fixture.h"

namespace attnd::ops {
namespace {

using Verifying = EngineFixture;

AttentionHeader Verified(AttentionHeader header) {
  header.options.verify = true;
  return header;
}

TEST_F(Verifying, CatchesOneWrongElementAndStillReturnsTheResult) {
  Start(1);
  const AttentionHeader header = Verified(SelfAttention(8));
  const Outcome right = Call(header).value();
  EXPECT_TRUE(right.verification->passed);

  const float first = LoadFloat(DType::kFloat32, std::string(right.payload).data(), 0);
  fake().CorruptNextLaunch(first + 0.001f);
  const Outcome wrong = Call(header).value();
  EXPECT_FALSE(wrong.verification->passed);
  EXPECT_NEAR(wrong.verification->max_absolute_error, 0.001, 1e-6);
  EXPECT_EQ(wrong.payload.size(), right.payload.size());
}

TEST_F(Verifying, CatchesAnyWrongElementOfASoftmaxOrAGatedDeltaAndItsState) {
  Start(1);
  constexpr bool kVerify = true;
  std::array calls = {Send(SoftmaxOf({3, 7}, /*axis=*/-1, kVerify)),
                      Send(SoftmaxOf({2, 3, 7}, /*axis=*/0, kVerify)),
                      Send(GatedDeltaOf({3, 0, 2}, kVerify))};
  for (Pending& call : calls) {
    const std::string right(call.outcome.get().value().payload);
    const auto verify = [&](const std::string& reply) {
      return call.job->operation.verifier.value()
          .run(call.job->payload, absl::Cord(reply), absl::OkStatus)
          .value();
    };
    EXPECT_TRUE(verify(right).passed);
    for (int64_t i = 0; i < std::ssize(right) / 4; ++i) {
      for (const float error : {0.01F, NAN}) {
        std::string wrong = right;
        StoreFloat(DType::kFloat32, wrong.data(), i,
                   LoadFloat(DType::kFloat32, right.data(), i) + error);
        const Verification report = verify(wrong);
        ASSERT_FALSE(report.passed || report.relative_error < report.tolerance) << i;
      }
    }
    EXPECT_THAT(call.job->operation.verifier.value().run(call.job->payload, absl::Cord(right),
                                                         [] { return absl::CancelledError(); }),
                FailsWith(absl::StatusCode::kCancelled, ""));
  }
}

// Requests in float32 of one head and 8 rows of 8. The first 5 tokens are padding, which a causal
// mask lowers by an offset, so their own rows have no other score.
class VerifyingLeftPadding : public EngineFixture {
 protected:
  static constexpr int kSize = 8;
  static constexpr int kPadding = 5;
  // Elements of the reply.
  static constexpr int kInPaddedRow = 2 * kSize;
  static constexpr int kInRealRow = 6 * kSize + 5;
  static constexpr int kFirstLse = kSize * kSize;

  void SetUp() override { Start(1); }

  void Attend(float offset) {
    AttentionHeader header = SelfAttention(kSize, 1, kSize);
    header.mask = square_;
    header.options.return_lse = true;
    Compute(OperationOf(Verified(header)), offset);
  }
  void Softmax(float offset) {
    Compute(
        MakeSoftmax({.x = square_, .mask = square_, .options = {.verify = true}}, Limits()).value(),
        offset);
  }

  Verification WithError(int element, float error) const {
    std::string reply = reply_;
    StoreFloat(DType::kFloat32, reply.data(), element,
               LoadFloat(DType::kFloat32, reply_.data(), element) + error);
    return job_->operation.verifier.value()
        .run(payload_, absl::Cord(reply), absl::OkStatus)
        .value();
  }

 private:
  void Compute(Operation operation, float offset) {
    std::string mask(sizeof(float) * kSize * kSize, 0);
    for (int i = 0; i < kSize * kSize; ++i) {
      const bool visible = kPadding <= i % kSize && i % kSize <= i / kSize;
      StoreFloat(DType::kFloat32, mask.data(), i, visible ? 0 : offset);
    }
    payload_ = RandomPayload(operation, 1);
    payload_.RemoveSuffix(mask.size());
    payload_.Append(mask);
    job_ = engine->Admit(std::move(operation)).value();
    reply_ = std::string(Submit(job_, payload_).outcome.get().value().payload);
  }

  void TearDown() override {
    job_ = nullptr;
    EngineFixture::TearDown();
  }

  TensorSpec square_{DType::kFloat32, {kSize, kSize}};
  std::shared_ptr<Job> job_;
  absl::Cord payload_;
  std::string reply_;
};

TEST_F(VerifyingLeftPadding, RealRowsGetNoAllowance) {
  for (const float offset : {-1e4F, -1e9F, -FLT_MAX}) {
    SCOPED_TRACE(offset);
    for (const bool attention : {true, false}) {
      attention ? Attend(offset) : Softmax(offset);
      EXPECT_TRUE(WithError(kInRealRow, 0).passed);
      const Verification report = WithError(kInRealRow, 1e-4F);
      EXPECT_FALSE(report.passed);
      // The error grows from the very first.
      EXPECT_NEAR(WithError(kInRealRow, 2e-4F).relative_error / report.relative_error, 2, 0.01);
    }
  }
}

TEST_F(VerifyingLeftPadding, PaddedRowsGetWhatRoundingExplainsAndNoMore) {
  for (const bool attention : {true, false}) {
    attention ? Attend(-1e4F) : Softmax(-1e4F);
    EXPECT_TRUE(WithError(kInPaddedRow, 1e-4F).passed);
    EXPECT_FALSE(WithError(kInPaddedRow, 0.02F).passed);
    for (const float offset : {-1e9F, -FLT_MAX}) {
      attention ? Attend(offset) : Softmax(offset);
      EXPECT_TRUE(WithError(kInPaddedRow, 0.02F).passed);
      // Beyond every value of v, or not a probability.
      const float beyond = attention ? 5 : 1;
      for (const float error : {beyond, -beyond, NAN, INFINITY}) {
        EXPECT_FALSE(WithError(kInPaddedRow, error).passed) << offset << ", " << error;
      }
    }
  }
}

TEST_F(VerifyingLeftPadding, CatchesAWrongLseInAnyRow) {
  Attend(-1e9F);
  EXPECT_TRUE(WithError(kFirstLse, 64).passed);
  for (const float error : {1e6F, NAN, -INFINITY}) EXPECT_FALSE(WithError(kFirstLse, error).passed);
  EXPECT_FALSE(WithError(kFirstLse + kPadding, 1e-3F).passed);
}

// Queries in bfloat16 on a layer of 8-bit keys, with scores in the tens.
class VerifyingCodes : public EngineFixture {
 protected:
  void SetUp() override {
    Start(1);
    id_ = backend->caches.Open({}, {}, {}, /*key_bits=*/8).value().id;
    const WriteHeader write = {.k = keys_, .v = keys_, .caches = {.ids = id_, .changes = {1}}};
    ASSERT_TRUE(Send(MakeWrite(write, limits, backend->caches).value()).outcome.get().ok());
    q = RandomPayload(OnCache(), 2);
  }

  Operation OnCache(bool verify = false) {
    AttentionHeader header = {.q = queries_, .options = {.scale = kScale, .verify = verify}};
    header.caches = {.ids = id_};
    return MakeAttention(header, limits, &backend->caches).value();
  }
  Operation Stateless() const {
    return OperationOf({.q = queries_, .k = keys_, .v = keys_, .options = {.scale = kScale}});
  }
  absl::Cord Read(bool codes) {
    const ReadHeader read = {.caches = {.ids = id_}, .codes = codes};
    return Send(MakeRead(read, backend->caches).value()).outcome.get().value().payload;
  }
  absl::Cord Run(Operation operation, const absl::Cord& payload) {
    return Submit(engine->Admit(std::move(operation)).value(), payload)
        .outcome.get()
        .value()
        .payload;
  }
  bool Passes(absl::Cord out) {
    out.Append(Read(/*codes=*/true));
    return OnCache(/*verify=*/true).verifier.value().run(q, out, absl::OkStatus).value().passed;
  }

  absl::Cord q;

 private:
  static constexpr float kScale = 3;
  TensorSpec queries_{DType::kBFloat16, {64, 1, 64}};
  TensorSpec keys_{DType::kBFloat16, {100, 1, 64}};
  std::string id_;
};

TEST_F(VerifyingCodes, TakesTheStoredKeysExactlyOrAsTheyAreRead) {
  EXPECT_TRUE(Passes(Run(OnCache(), q)));
  absl::Cord payload = q;
  payload.Append(Read(/*codes=*/false));
  EXPECT_TRUE(Passes(Run(Stateless(), payload)));
}

TEST_F(VerifyingCodes, CatchesQueriesThatAreOffInTheirLastBit) {
  std::string off(q);
  for (size_t i = 0; i < off.size(); i += 2 * 4) off[i] ^= 1;
  EXPECT_FALSE(Passes(Run(OnCache(), absl::Cord(off))));
}

TEST_F(Verifying, NanNeverPasses) {
  Start(1);
  fake().CorruptNextLaunch(NAN);
  const Verification report = *Call(Verified(SelfAttention(8))).value().verification;
  EXPECT_FALSE(report.passed);
  EXPECT_TRUE(std::isnan(report.max_absolute_error));
}

TEST_F(Verifying, SamplesALargeRequest) {
  Start(1);
  AttentionHeader header = Verified(SelfAttention(1024, 1, 64));
  header.options.window_left = header.options.window_right = 1;
  const Verification report = *Call(header).value().verification;
  EXPECT_TRUE(report.passed);
  EXPECT_EQ(report.rows_total, 1024);
  EXPECT_GE(report.rows_checked, 16);
  EXPECT_LT(report.rows_checked, 1024);
}

TEST_F(Verifying, CountsItsMemoryAsInFlight) {
  Start(1);
  const auto held = [&](AttentionHeader header) {
    return Admit(std::move(header)).value()->ticket->bytes();
  };
  // At least the 100 keys and values of one head.
  EXPECT_GE(held(Verified(SelfAttention(100))) - held(SelfAttention(100)), 100 * 2 * 8 * 4);
}

TEST_F(Verifying, HoldsNoSlot) {
  Start(1);
  const std::shared_ptr<Job> job = Admit(Verified(SelfAttention(8))).value();
  std::promise<void> carry_on;
  engine->Submit(job, RandomPayload(job->operation, 1), absl::InfiniteFuture(),
                 [go = carry_on.get_future()](const absl::StatusOr<Outcome>&) { go.wait(); });
  EXPECT_TRUE(Call(SelfAttention(8, 4)).ok());
  carry_on.set_value();
}

TEST(VerifyAttention, GivesUpWhenNobodyWaits) {
  const auto operation = OperationOf(Verified(SelfAttention(8)));
  const absl::Cord reply(std::string(TotalBytes(operation.outputs), 0));
  int asked = 0;
  EXPECT_THAT(operation.verifier.value().run(
                  RandomPayload(operation, 1), reply,
                  [&] { return ++asked < 3 ? absl::OkStatus() : absl::CancelledError(); }),
              FailsWith(absl::StatusCode::kCancelled, ""));
  EXPECT_EQ(asked, 3);
}

}  // namespace
}  // namespace attnd::ops
