// Change numbers and streams when the way to the server is unreliable.
#include <atomic>
#include <deque>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_split.h"
#include "attnd/v1/attnd.grpc.pb.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/server_builder.h"
#include "tests/client/cache_fixture.h"
#include "tests/support/channel.h"
#include "tests/support/raw_client.h"

namespace attnd::testing {
namespace {

using absl::StatusCode;

// Stands between a client and a server, which advertises it. It passes calls on, except as a test
// has planned.
class Relay final : public v1::Attnd::Service {
 public:
  // What to answer to a call. Nothing ends the stream instead, as EndWith last said.
  using Plan = std::function<std::optional<v1::StepReply>(const v1::Call&)>;

  Relay() {
    grpc::ServerBuilder builder;
    builder.AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port_);
    builder.RegisterService(this);
    server_ = builder.BuildAndStart();
  }
  ~Relay() override { server_->Shutdown(std::chrono::system_clock::now()); }

  std::string address() const { return "127.0.0.1:" + std::to_string(port_); }
  void Connect(const Server& server) { stub_ = v1::Attnd::NewStub(ChannelTo(server)); }

  // For the next call that has no plan yet.
  void Add(Plan plan) {
    const std::scoped_lock lock(mutex_);
    plans_.push_back(std::move(plan));
  }

  std::nullopt_t EndWith(grpc::Status status) {
    const std::scoped_lock lock(mutex_);
    end_ = std::move(status);
    return std::nullopt;
  }

  bool has_plans() {
    const std::scoped_lock lock(mutex_);
    return !plans_.empty();
  }

  v1::StepReply Pass(const v1::Call& call) {
    grpc::ClientContext context;
    const auto stream = stub_->Steps(&context);
    v1::StepReply reply;
    EXPECT_TRUE(stream->Write(call) && stream->Read(&reply));
    return reply;
  }

  grpc::Status Steps(grpc::ServerContext*,
                     grpc::ServerReaderWriter<v1::StepReply, v1::Call>* stream) override {
    ++streams;
    for (v1::Call call; stream->Read(&call);) {
      const std::optional<v1::StepReply> reply = NextPlan()(call);
      if (!reply) {
        const std::scoped_lock lock(mutex_);
        return end_;
      }
      stream->Write(*reply);
      if (one_call_a_stream) break;
    }
    return grpc::Status::OK;
  }

  grpc::Status DescribeCache(grpc::ServerContext*, const v1::CacheRequest* request,
                             v1::CacheInfo* reply) override {
    grpc::ClientContext context;
    grpc::Status status = stub_->DescribeCache(&context, *request, reply);
    ++descriptions;
    return status;
  }

  grpc::Status CloseCache(grpc::ServerContext*, const v1::CacheRequest* request,
                          v1::CloseCacheReply* reply) override {
    if (refuse_next_close.exchange(false)) return {grpc::StatusCode::UNAVAILABLE, "away"};
    grpc::ClientContext context;
    return stub_->CloseCache(&context, *request, reply);
  }

  std::atomic<bool> refuse_next_close = false;
  std::atomic<bool> one_call_a_stream = false;
  std::atomic<int> streams = 0;
  std::atomic<int> descriptions = 0;

 private:
  Plan NextPlan() {
    const std::scoped_lock lock(mutex_);
    if (plans_.empty()) return [this](const v1::Call& call) { return Pass(call); };
    Plan plan = std::move(plans_.front());
    plans_.pop_front();
    return plan;
  }

  int port_ = 0;
  std::unique_ptr<v1::Attnd::Stub> stub_;
  std::mutex mutex_;
  std::deque<Plan> plans_;
  grpc::Status end_{grpc::StatusCode::UNAVAILABLE, "the line went dead"};
  std::unique_ptr<grpc::Server> server_;
};

class CacheRetry : public CacheFixture {
 protected:
  CacheRetry() { relay.Connect(server.server()); }

  // The server makes the next change, but the caller does not learn of it.
  void LoseNextReply() {
    relay.Add([this](const v1::Call& call) {
      EXPECT_EQ(relay.Pass(call).code(), 0);
      return std::nullopt;
    });
  }

  void RefuseNextAsFull() {
    v1::StepReply full;
    full.set_code(grpc::StatusCode::RESOURCE_EXHAUSTED);
    relay.Add([full](const v1::Call&) { return full; });
  }

  void ExpectUnavailable(const Request& lost) {
    EXPECT_TRUE(FailsWith(Attend(cache, lost).status(), StatusCode::kUnavailable, {"dead"}));
  }

  // For one of the attempts in change_outcomes.txt. Returns whether it makes the change.
  bool PlanAttempt(const std::string& attempt) {
    const std::pair<std::string, std::string> parts = absl::StrSplit(attempt, ':');
    const std::string& kind = parts.first;
    int code = 0;
    while (code < 17 && absl::StatusCodeToString(static_cast<StatusCode>(code)) != parts.second) {
      ++code;
    }
    relay.Add([this, kind, code](const v1::Call& call) -> std::optional<v1::StepReply> {
      if (kind == "ok") return relay.Pass(call);
      if (kind == "made") relay.Pass(call);
      const char* message = kind == "ended" ? "no [request 1]" : "no";
      if (kind != "refused") return relay.EndWith({static_cast<grpc::StatusCode>(code), message});
      v1::StepReply refusal;
      refusal.set_code(code);
      return refusal;
    });
    return kind == "ok" || kind == "made";
  }

  // Plays a row of that table, and then the same call again or a different one.
  void CheckOutcome(const std::vector<std::string>& row, bool then_same) {
    const bool reused = row[0] == "reused";
    const std::vector<std::string> attempts(row.begin() + 3, row.end());
    Client client({.address = server.server().address(),
                   .attempts = static_cast<int>(attempts.size()) - (reused ? 1 : 0)});
    Cache tried = client.OpenCache().value();
    EXPECT_TRUE(!reused || absl::IsFailedPrecondition(Attend(tried, AttendOnly(step)).status()));
    bool made = false;
    for (const std::string& attempt : attempts) made = PlanAttempt(attempt) || made;
    EXPECT_EQ(absl::StatusCodeToString(Attend(tried, step).status().code()), row[1]);
    EXPECT_FALSE(relay.has_plans());
    EXPECT_EQ(tried.Length(0).value(), made ? 1 : 0);
    EXPECT_NE(row[2], made ? "not-made" : "made");

    const bool unseen = made && row[2] == "unknown";
    const absl::Status next = Attend(tried, then_same ? step : NormalStep(1, 2)).status();
    EXPECT_EQ(next.code(), unseen && !then_same ? StatusCode::kAborted : StatusCode::kOk) << next;
    EXPECT_EQ(tried.Length(0).value(), row[2] == "made" ? 2 : 1);
  }

  const Request step = NormalStep(1, 1);
  Relay relay;
  FakeServer server{{.advertise = relay.address(), .limits = {.kept_reply_bytes = 1000}},
                    {.slots = 1, .memory_bytes = 8 << 20, .cache_bytes = 1 << 20}};
  RawClient raw{server.server()};
  Cache cache = server.client().OpenCache().value();
};

ATTND_INSTANTIATE_BLOCKING_AND_ASYNC(CacheRetry);

TEST_P(CacheRetry, StepsShareOneStreamToTheAdvertisedAddress) {
  EXPECT_TRUE(StepIsRight(cache, step));
  EXPECT_TRUE(IsInvalid(Attend(cache, NormalStep(1, 1, {.heads = 3})), {}));
  EXPECT_TRUE(Follows(step, Attend(cache, step, {.timeout = absl::Hours(1)})));
  EXPECT_EQ(Attend(cache, AttendOnly(step)).status(), absl::OkStatus());
  Cache other = server.client().OpenCache().value();
  EXPECT_EQ(Attend(other, step).status(), absl::OkStatus());
  EXPECT_EQ(relay.streams, 1);
}

TEST_P(CacheRetry, CancellingAnEndedCallSparesItsStream) {
  Pending ended = Send(cache, step);
  EXPECT_TRUE(Follows(step, ended.answer.get()));
  ended.handle.Cancel();
  EXPECT_TRUE(Follows(step, Send(cache, step).answer.get()));
  EXPECT_EQ(relay.streams, 1);
}

TEST_P(CacheRetry, IdleStreamThatTheServerEndedFailsNoCall) {
  relay.one_call_a_stream = true;
  for (int i = 0; i < 10; ++i)
    EXPECT_TRUE(StepIsRight(cache, i % 2 == 0 ? step : AttendOnly(step)));
  EXPECT_EQ(relay.streams, 10);
  EXPECT_EQ(cache.Length(0).value(), 5);
}

TEST_P(CacheRetry, ReplyLostOnAReusedStreamIsFetchedOnANewOne) {
  EXPECT_TRUE(StepIsRight(cache, step));
  LoseNextReply();
  EXPECT_TRUE(StepIsRight(cache, NormalStep(1, 2)));
  EXPECT_EQ(cache.Length(0).value(), 2);
}

TEST_P(CacheRetry, CallingAgainAfterALostReplyGetsItAndAppendsOnce) {
  LoseNextReply();
  ExpectUnavailable(step);
  EXPECT_TRUE(StepIsRight(cache, step));
  EXPECT_EQ(cache.Length(0).value(), 1);
  EXPECT_TRUE(StepIsRight(cache, step));
}

TEST_P(CacheRetry, ClientThatRetriesHidesLostAndRefusedStepsAndAppendsOnce) {
  Client client({.address = server.server().address(), .attempts = 4});
  Cache persistent = client.OpenCache().value();
  relay.Add([](const v1::Call&) { return std::nullopt; });
  LoseNextReply();
  RefuseNextAsFull();
  CallRecord record;
  EXPECT_TRUE(Follows(step, Attend(persistent, step, {.record = &record})));
  EXPECT_EQ(record.retries, 3);
  EXPECT_EQ(record.request_id.size(), 16);
  EXPECT_TRUE(StepIsRight(persistent, NormalStep(1, 2)));
  EXPECT_EQ(persistent.Length(0).value(), 2);
}

TEST_P(CacheRetry, EachRowOfTheSharedTableHolds) {
  const std::string_view table =
#include "change_outcomes.inc"
      ;
  int rows = 0;
  for (const std::string_view line : absl::StrSplit(table, '\n', absl::SkipWhitespace())) {
    if (line.starts_with('#')) continue;
    SCOPED_TRACE(line);
    ++rows;
    const std::vector<std::string> words = absl::StrSplit(line, ' ', absl::SkipEmpty());
    CheckOutcome(words, /*then_same=*/true);
    CheckOutcome(words, /*then_same=*/false);
  }
  EXPECT_GT(rows, 40);
}

TEST_P(CacheRetry, AnyCallMayFollowOneThatNeverArrived) {
  relay.Add([](const v1::Call&) { return std::nullopt; });
  ExpectUnavailable(step);
  EXPECT_TRUE(StepIsRight(cache, NormalStep(2, 2)));
}

TEST_P(CacheRetry, DifferentCallAfterALostReplyIsToldSo) {
  LoseNextReply();
  ExpectUnavailable(step);
  host.Append(step);
  // A refusal in between settles nothing.
  EXPECT_TRUE(IsInvalid(cache.Truncate(-1), {"lengths"}));
  const Request other = NormalStep(1, 2);
  EXPECT_TRUE(FailsWith(Attend(cache, other).status(), StatusCode::kAborted, {"did take effect"}));
  EXPECT_TRUE(StepIsRight(cache, other));
}

TEST_P(CacheRetry, DoubtAboutOneOfManyCachesIsSettledToo) {
  LoseNextReply();
  ExpectUnavailable(step);
  Cache other = server.client().OpenCache().value();
  const Request pair = NormalRequest({.q_lens = {1, 1}, .kv_lens = {1, 1}});
  EXPECT_TRUE(FailsWith(server.client().Attention({&other, &cache}, 0, pair).status(),
                        StatusCode::kAborted, {"did take effect"}));
  EXPECT_EQ(server.client().Attention({&other, &cache}, 0, pair).status(), absl::OkStatus());
  EXPECT_EQ(cache.Length(0).value(), 2);
  EXPECT_EQ(other.Length(0).value(), 1);
}

TEST_P(CacheRetry, ReplyTooLargeToKeepIsGivenAgain) {
  const Request large = NormalStep(20, 1);
  LoseNextReply();
  ExpectUnavailable(large);
  EXPECT_TRUE(StepIsRight(cache, large));
  EXPECT_TRUE(StepIsRight(cache, step));
}

TEST_P(CacheRetry, RepeatWaitsForTheEarlierAttemptWithinItsTimeout) {
  server.device().Hold();
  relay.Add([&](const v1::Call& call) {
    raw.Start(call.attention());
    server.device().WaitUntilHolding(1);
    return std::nullopt;
  });
  ExpectUnavailable(step);
  EXPECT_TRUE(FailsWith(Attend(cache, step, {.timeout = absl::Milliseconds(50)}).status(),
                        StatusCode::kDeadlineExceeded));
  const int before = relay.descriptions;
  auto repeat = std::async(std::launch::async, [&] { return Attend(cache, step); });
  EXPECT_TRUE(Eventually([&] { return relay.descriptions > before + 3; }));
  server.device().Release();
  EXPECT_TRUE(Follows(step, repeat.get()));
  EXPECT_EQ(cache.Length(0).value(), 1);
}

TEST_P(CacheRetry, EarlierAttemptMayEndJustAfterTheRepeatWasRefused) {
  std::future<Answer> earlier;
  server.device().Hold();
  relay.Add([&](const v1::Call& call) {
    earlier = raw.Start(call.attention()).answer;
    server.device().WaitUntilHolding(1);
    return std::nullopt;
  });
  relay.Add([&](const v1::Call& call) {
    v1::StepReply refusal = relay.Pass(call);
    EXPECT_EQ(refusal.code(), grpc::StatusCode::ABORTED);
    server.device().Release();
    earlier.wait();
    return refusal;
  });
  ExpectUnavailable(step);
  EXPECT_TRUE(StepIsRight(cache, step));
  EXPECT_EQ(cache.Length(0).value(), 1);
}

TEST_P(CacheRetry, ChangeBySomeoneElseIsRaisedOnce) {
  RawCache same{.id = cache.Describe().value().id(), .change = 40};
  EXPECT_TRUE(Follows(step, raw.Call(On({&same}, step))));
  EXPECT_TRUE(FailsWith(Attend(cache, step).status(), StatusCode::kAborted));
  EXPECT_TRUE(StepIsRight(cache, step));
  EXPECT_EQ(cache.Describe().value().change(), 42);
}

TEST_P(CacheRetry, DestroyedCacheIsClosedThoughTheFirstAttemptFails) {
  {
    Client client({.address = server.server().address(), .attempts = 2});
    const Cache dropped = client.OpenCache().value();
    relay.refuse_next_close = true;
  }
  EXPECT_FALSE(relay.refuse_next_close);
  EXPECT_EQ(server.client().Info().value().devices(0).caches(), 1);
}

TEST_P(CacheRetry, ReplyThatCannotBeParsedIsAnErrorThoughTheStreamStaysOpen) {
  relay.Add([](const v1::Call&) {
    v1::StepReply reply;
    // A result that ends within a number.
    reply.mutable_unknown_fields()->AddLengthDelimited(v1::StepReply::kResultFieldNumber, "\x80");
    return reply;
  });
  EXPECT_TRUE(FailsWith(Attend(cache, step).status(), StatusCode::kUnavailable, {"parsed"}));
  EXPECT_TRUE(StepIsRight(cache, step));
}

TEST_P(CacheRetry, ReplyWithNoResultIsAnError) {
  relay.Add([](const v1::Call&) { return v1::StepReply(); });
  EXPECT_TRUE(FailsWith(Attend(cache, step).status(), StatusCode::kInternal, {"reply"}));
  EXPECT_TRUE(StepIsRight(cache, step));
}

}  // namespace
}  // namespace attnd::testing
