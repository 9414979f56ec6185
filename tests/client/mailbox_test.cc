// Calls through a mailbox: from the client, and from a caller that scribbles.
#include "proto/attnd/v1/mailbox.h"

#include <sys/socket.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "attnd/v1/shared_memory.pb.h"
#include "client/cpp/mailbox.h"
#include "client/cpp/payload.h"
#include "client/cpp/region_state.h"
#include "tests/support/temporary_folder.h"
#include "tests/support/test_server.h"

namespace attnd::testing {
namespace {

class MailboxTest : public ::testing::Test {
 protected:
  static Request StepOf(int32_t tokens, uint32_t seed) {
    Request step = NormalRequest({.q_lens = {tokens}, .kv_lens = {tokens}, .seed = seed});
    step.set_causal(true);
    step.set_window_left(3);
    return step;
  }

  ClientOptions Near(TestServer& server) const {
    return {.address = server.server().address(), .shared_memory = socket};
  }

  TemporaryFolder folder;
  const std::string socket = folder.path() / "regions";
};

TEST_F(MailboxTest, GivesTheBitsOfGrpc) {
  // So that the second step's reply is written in place, and the others' are kept.
  TestServer server(CpuDeviceForTest(),
                    {.limits = {.kept_reply_bytes = 4096}, .shared_memory_socket = socket});
  Client client(Near(server));
  CallRecord record;
  const CallOptions recorded = {.record = &record};
  const v1::SoftmaxRequest softmax = NormalSoftmax(v1::DTYPE_FLOAT32, {300, 1001});
  EXPECT_TRUE(SameBits(client.Softmax(softmax, recorded), server.Call(softmax)));
  EXPECT_TRUE(record.shared_memory);

  Cache near = client.OpenCache().value();
  Cache far = server.client().OpenCache().value();
  for (uint32_t seed = 0; const int32_t tokens : {1, 3000, 2, 70}) {
    Request step = StepOf(tokens, ++seed);
    step.set_verify(tokens == 70);
    const Answer answer = near.Attention(0, step, recorded);
    ASSERT_TRUE(SameBits(answer, far.Attention(0, step)));
    EXPECT_EQ(answer->verification().passed(), step.verify());
    EXPECT_TRUE(record.shared_memory);
  }
  Cache copy = client.ImportCache(near.Export().value()).value();
  ASSERT_EQ(copy.Truncate(100, std::nullopt, recorded), absl::OkStatus());
  EXPECT_TRUE(record.shared_memory);
  ASSERT_EQ(far.Truncate(100), absl::OkStatus());
  EXPECT_TRUE(SameBits(copy.Attention(0, StepOf(1, 9)), far.Attention(0, StepOf(1, 9))));

  Request malformed = StepOf(1, 1);
  malformed.set_softcap(-1);
  EXPECT_TRUE(IsInvalid(near.Attention(0, malformed, recorded), {"softcap", "[request "}));
  EXPECT_TRUE(record.shared_memory);
}

TEST_F(MailboxTest, CallsGoByGrpcWhenThereIsNoRegionForThem) {
  TestServer server(CpuDeviceForTest(),
                    {.shared_memory_socket = socket, .shared_memory_bytes = 1 << 20});
  TestServer other(CpuDeviceForTest());
  Client holder(Near(other));
  Client latecomer(Near(server));
  CallRecord record;
  const Request step = StepOf(2, 1);
  // The region that this takes cannot serve another server's cache.
  EXPECT_TRUE(MatchesReference(step, holder.OpenCache()->Attention(0, step, {.record = &record})));
  EXPECT_FALSE(record.shared_memory);
  EXPECT_TRUE(MatchesReference(step, latecomer.Attention(step, {.record = &record})));
  EXPECT_FALSE(record.shared_memory);
  EXPECT_EQ(record.retries, 0);
}

TEST_F(MailboxTest, ACallThatTimesOutLeavesTheQueueAndItsCache) {
  FakeServer server({.shared_memory_socket = socket});
  Client client(Near(server));
  Cache cache = client.OpenCache().value();
  ASSERT_EQ(cache.Attention(0, StepOf(1, 1)).status(), absl::OkStatus());
  Pending held = server.Hold();
  EXPECT_TRUE(
      FailsWith(cache.Attention(0, StepOf(2, 2), {.timeout = absl::Milliseconds(50)}).status(),
                absl::StatusCode::kDeadlineExceeded));
  EXPECT_TRUE(Eventually([&] { return !cache.Describe()->busy(); }));
  server.device().Release();
  ASSERT_EQ(cache.Attention(0, StepOf(2, 2)).status(), absl::OkStatus());
  EXPECT_EQ(cache.Length(0).value(), 3);
  EXPECT_TRUE(server.WaitUntilIdle());
}

TEST_F(MailboxTest, ALongCallIsNotTakenForAFrozenServer) {
  FakeServer server({.shared_memory_socket = socket});
  client_internal::Settings settings(Near(server));
  settings.ping_milliseconds = 300;
  const auto mailboxes = std::make_shared<client_internal::Mailboxes>(settings);
  v1::Call call;
  *call.mutable_attention() = NormalRequest();
  server.device().Hold();
  const std::jthread releaser([&] {
    server.device().WaitUntilHolding(1);
    absl::SleepFor(absl::Milliseconds(1000));
    server.device().Release();
  });
  client_internal::CallContext context({}, 1);
  v1::StepReply reply;
  EXPECT_EQ(mailboxes->TryCall(call, "", reply, context), absl::OkStatus());
  EXPECT_TRUE(MatchesReference(call.attention(), reply.result().attention()));
}

TEST_F(MailboxTest, AHungDeviceEndsItsCall) {
  FakeServer server({.limits = {.hang_seconds = 0.1}, .shared_memory_socket = socket});
  Client client(Near(server));
  server.device().Hold();
  EXPECT_TRUE(FailsWith(client.Attention(NormalRequest()).status(), absl::StatusCode::kUnavailable,
                        {"closed the mailbox"}));
}

// Posts valid steps, and damages them before the post and while they run.
class Scribbler {
 public:
  Scribbler(const std::string& socket, std::mt19937& random)
      : region_(client_internal::RegionState::Open(socket, "", kBytes, /*mailbox=*/true,
                                                   absl::Minutes(1))
                    .value()),
        words_(*reinterpret_cast<v1::Mailbox*>(region_->memory.data())),
        random_(random) {}

  // Unset if the server has closed the mailbox.
  std::optional<absl::StatusCode> Post(const Request& step) {
    v1::SharedCall shared;
    *shared.mutable_call()->mutable_attention() = step;
    size_t end = 8192;
    client_internal::EditData(*shared.mutable_call(), [&](std::string_view, absl::Cord& data) {
      shared.add_input_offsets(end);
      shared.add_input_bytes(data.size());
      client_internal::CopyToRegion(data, &region_->memory[end]);
      end += std::exchange(data, {}).size();
      return absl::OkStatus();
    }).IgnoreError();
    shared.set_reply_offset(end);
    shared.set_reply_bytes(kBytes - end);
    const std::string call = shared.SerializeAsString();
    std::memcpy(&region_->memory[sizeof(words_)], call.data(), call.size());
    words_.call_bytes =
        static_cast<uint32_t>(random_() % 20 != 0 ? call.size() : random_() >> (random_() % 32));
    const auto scribble = [&](size_t first, size_t size) {
      region_->memory[first + random_() % size] = static_cast<std::byte>(random_());
    };
    for (size_t left = random_() % 3; left > 0; --left) scribble(sizeof(words_), call.size());

    const uint32_t number = words_.posted += 1 + random_() % 3;
    if (random_() % 100 == 0) ++words_.posted;
    send(region_->socket, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
    const bool meddles = random_() % 2 == 0;
    while (words_.answered != words_.posted) {
      if (meddles) scribble(sizeof(words_), call.size());
      if (meddles) scribble(8192, end - 8192);
      if (char byte = 0; recv(region_->socket, &byte, 1, MSG_DONTWAIT) == 0) return std::nullopt;
      std::this_thread::yield();
    }
    v1::StepReply reply;
    EXPECT_TRUE(reply.ParseFromString({words_.reply.data(), words_.reply_bytes})) << number;
    return static_cast<absl::StatusCode>(reply.code());
  }

  // All of it, the server's words too, and then it is gone.
  void PostGarbage() {
    std::ranges::generate(region_->memory, [&] { return static_cast<std::byte>(random_()); });
    send(region_->socket, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
  }

 private:
  static constexpr size_t kBytes = 32 << 10;

  const std::shared_ptr<client_internal::RegionState> region_;
  v1::Mailbox& words_;
  std::mt19937& random_;
};

TEST_F(MailboxTest, ACallerWhoScribblesOrDiesHarmsOnlyItself) {
  TestServer server(CpuDeviceForTest(),
                    {.limits = {.compute_seconds = 0.01}, .shared_memory_socket = socket});
  Client client(Near(server));
  const Request request = StepOf(4, 1);
  const Answer expected = server.Attend(request);
  std::mt19937 random(1);
  std::vector<int> counts(17);
  for (int life = 0; life < 30; ++life) {
    Cache cache = server.client().OpenCache().value();
    Request step = request;
    step.mutable_caches()->set_ids(cache.Describe()->id());
    step.mutable_caches()->add_changes(0);
    Scribbler scribbler(socket, random);
    for (uint64_t change = 1; change <= 50; ++change) {
      step.mutable_caches()->set_changes(0, change);
      const std::optional<absl::StatusCode> code = scribbler.Post(change % 2 ? step : request);
      if (!code) break;
      ++counts.at(static_cast<size_t>(*code));
    }
    scribbler.PostGarbage();
    ASSERT_TRUE(SameBits(client.Attention(request), expected));
  }
  EXPECT_GT(counts[static_cast<size_t>(absl::StatusCode::kOk)], 100);
  EXPECT_GT(counts[static_cast<size_t>(absl::StatusCode::kInvalidArgument)], 100);
  EXPECT_EQ(counts[static_cast<size_t>(absl::StatusCode::kInternal)], 0);
  EXPECT_TRUE(server.WaitUntilIdle());
  EXPECT_TRUE(Eventually([&] { return server.server().pools()[0].used_bytes == 0; }));
}

}  // namespace
}  // namespace attnd::testing
