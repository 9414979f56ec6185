// The generator's requests against a real server, and its check of the replies.
#include "client/load/source.h"

#include <future>
#include <limits>
#include <string>

#include "absl/strings/str_cat.h"
#include "client/load/workload.h"
#include "tests/support/test_server.h"

namespace attnd::load {
namespace {

using testing::FakeServer;
using testing::TestServer;

std::unique_ptr<Source> Open(TestServer& server, std::string_view fields) {
  const Workload written = ParseWorkload(absl::StrCat("{\"requests\": [{", fields, "}]}")).value();
  const Kind kind = Complete(written, /*caches=*/2).value().requests(0);
  const SourceOptions options = {.client = {server.server().address()}, .verifiable = true};
  return (kind.has_caches() ? OpenDecodeSource : OpenStatelessSource)(kind, options).value();
}

Outcome SendChecked(Source& source) {
  std::promise<Outcome> promise;
  std::future<Outcome> outcome = promise.get_future();
  source.Send(/*verify=*/true,
              [promise = std::move(promise)](const Outcome& o) mutable { promise.set_value(o); });
  return outcome.get();
}

bool Passes(const Outcome& outcome) { return outcome.verdict.value_or(Verdict()).passed; }

TEST(SourceTest, RightRepliesPassInEveryOperationDTypeAndMask) {
  TestServer server(testing::CpuDeviceForTest());
  for (
      const char* fields : {
          R"("causal": true, "heads": 4, "kv_heads": 2, "sequences": 3)",
          R"("mask": "keys", "sequences": 2)",
          R"("mask": "random", "sequences": 2)",
          R"("mask": "bias", "causal": true)",
          R"("operation": "decode", "heads": 4, "kv_heads": 2)",
          R"("operation": "softmax", "heads": 2, "rows": 3, "sequences": 2, "mask": "keys")",
          R"("operation": "softmax", "rows": 3, "mask": "random")",
          R"("operation": "softmax", "rows": 3, "mask": "bias")",
          R"("operation": "gated_delta", "heads": 2, "kv_heads": 1, "head_size": 8, "sequences": 2)",
      }) {
    for (const char* dtype : {"float32", "float16", "bfloat16"}) {
      const std::string kind =
          absl::StrCat(fields, R"(, "lengths": {"min": 1, "max": 20}, "dtype": ")", dtype, "\"");
      const std::unique_ptr<Source> source = Open(server, kind);
      for (int i = 0; i < 10; ++i) {
        const Outcome outcome = SendChecked(*source);
        ASSERT_TRUE(Passes(outcome)) << kind << ": " << outcome.status;
      }
    }
  }
}

TEST(SourceTest, OneWrongElementIsAMismatch) {
  FakeServer server;
  // Each is small enough for the sample to be all of it.
  for (const char* operation :
       {R"("attention")", R"("decode")", R"("softmax")", R"("gated_delta", "head_size": 8)"}) {
    const std::unique_ptr<Source> source =
        Open(server, absl::StrCat(R"("length": 1, "operation": )", operation));
    for (const float wrong : {50.0F, std::numeric_limits<float>::quiet_NaN()}) {
      server.device().CorruptNextLaunch(wrong);
      const Outcome outcome = SendChecked(*source);
      EXPECT_TRUE(outcome.verdict.has_value()) << operation << ": " << outcome.status;
      EXPECT_FALSE(Passes(outcome)) << operation << ", " << wrong;
      EXPECT_TRUE(Passes(SendChecked(*source))) << operation;
    }
  }
}

TEST(SourceTest, CountsTokensAndTheBytesOfBothWays) {
  FakeServer server;
  const Outcome outcome = SendChecked(*Open(server, R"("preset": "small")"));
  EXPECT_EQ(outcome.tokens, 16);
  EXPECT_EQ(outcome.bytes, 4 * 16 * 12 * 64 * 2);
}

TEST(SourceTest, DecodeOutlastsTruncationAndAFailureAndClosesItsCaches) {
  TestServer server(testing::CpuDeviceForTest());
  std::unique_ptr<Source> source =
      Open(server, R"("operation": "decode", "length": 5, "caches": 1, "dtype": "float32")");
  for (int i = 0; i < 600; ++i) ASSERT_TRUE(Passes(SendChecked(*source))) << i;
  source.reset();
  EXPECT_TRUE(
      testing::Eventually([&] { return server.client().Info()->devices(0).caches() == 0; }));

  FakeServer fake;
  source = Open(fake, R"("operation": "decode", "length": 5, "caches": 1)");
  fake.device().FailNext(FakeDevice::Step::kLaunch, absl::InternalError("broken"));
  EXPECT_FALSE(SendChecked(*source).status.ok());
  EXPECT_TRUE(Passes(SendChecked(*source)));
}

}  // namespace
}  // namespace attnd::load
