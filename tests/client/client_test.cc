#include "attnd/client.h"

#include <array>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <future>
#include <optional>
#include <thread>
#include <vector>

#include "tests/support/test_server.h"

namespace attnd::testing {
namespace {

using absl::StatusCode;

// Has more than 64 MiB, so it goes in chunks.
Request LargeRequest() {
  static const std::vector<std::byte> kZeros(36 << 20);
  Request request = NormalRequest({.q_lens = {1}, .kv_lens = {0}, .heads = 1, .key_size = 512});
  *request.mutable_k() = *request.mutable_v() =
      BorrowTensor(v1::DTYPE_FLOAT32, {36 * 512, 1, 512}, kZeros, nullptr);
  request.set_kv_lens(0, 4);
  return request;
}

class ClientTest : public ::testing::Test {
 protected:
  ~ClientTest() override { unsetenv("ATTND_ADDRESS"); }

  ClientOptions options() { return {.address = server_.server().address()}; }

  const Request request_ = NormalRequest();
  FakeServer server_;
};

TEST_F(ClientTest, AddressComesFromTheOptionsOrElseTheEnvironment) {
  TestServer other(FakeDevice::Create({.name = "other", .memory_bytes = 1 << 20}));
  setenv("ATTND_ADDRESS", other.server().address().c_str(), 1);
  EXPECT_EQ(Client().Info().value().devices(0).name(), "other");
  EXPECT_EQ(Client(options()).Info().value().devices(0).name(), "fake");
}

TEST_F(ClientTest, ExamplePrintsWhatItSays) {
  setenv("ATTND_ADDRESS", options().address.c_str(), 1);
  const std::string example =
      std::filesystem::read_symlink("/proc/self/exe").replace_filename("attention_example");
  FILE* output = popen(("'" + example + "'").c_str(), "r");
  ASSERT_NE(output, nullptr);
  std::array<char, 100> line{};
  EXPECT_STREQ(fgets(line.data(), line.size(), output), "1 1.5 2 10 15 from fake\n");
  EXPECT_EQ(pclose(output), 0);
}

TEST_F(ClientTest, StoppedServerIsUnavailable) {
  server_.server().Shutdown();
  EXPECT_TRUE(FailsWith(server_.Attend(request_).status(), StatusCode::kUnavailable));
  EXPECT_TRUE(FailsWith(server_.Attend(LargeRequest()).status(), StatusCode::kUnavailable));
  EXPECT_TRUE(FailsWith(server_.client().Info().status(), StatusCode::kUnavailable));
}

TEST_F(ClientTest, ManyThreadsMayShareAClient) {
  std::vector<std::jthread> threads;
  for (uint32_t seed = 0; seed < 8; ++seed) {
    threads.emplace_back([this, seed] {
      const Request request = NormalRequest({.seed = seed});
      for (int i = 0; i < 10; ++i) EXPECT_TRUE(MatchesReference(request, server_.Attend(request)));
    });
  }
}

TEST_F(ClientTest, TimeoutThatHasPassedIsNotTakenForNone) {
  server_.device().Hold();
  for (const absl::Duration timeout : {absl::ZeroDuration(), -absl::InfiniteDuration()}) {
    for (const Request& request : {request_, LargeRequest()}) {
      EXPECT_TRUE(FailsWith(server_.client().Attention(request, {.timeout = timeout}).status(),
                            StatusCode::kDeadlineExceeded));
    }
  }
}

TEST_F(ClientTest, HandleIsHarmlessBeforeAndAfterItsCall) {
  CallHandle().Cancel();
  std::optional<Client> client(options());
  Pending call = Send(*client, request_);
  EXPECT_TRUE(MatchesReference(request_, call.answer.get()));
  call.handle.Cancel();
  EXPECT_TRUE(MatchesReference(request_, client->Attention(request_)));
  client.reset();
  call.handle.Cancel();
}

TEST_F(ClientTest, ChunkedCallCanBeCancelled) {
  Pending call = server_.Hold(LargeRequest());
  call.handle.Cancel();
  EXPECT_TRUE(FailsWith(call.answer.get().status(), StatusCode::kCancelled));
}

TEST_F(ClientTest, RefusalOfAChunkedHeaderHasTheServersStatus) {
  Request request = LargeRequest();
  EXPECT_TRUE(MatchesReference(request, server_.Attend(request)));
  request.set_scale(kNan);
  EXPECT_TRUE(IsInvalid(server_.Attend(request), {"scale"}));
}

TEST_F(ClientTest, ChunkedTensorsCannotBorrowEachOthersBytes) {
  Request request = LargeRequest();
  absl::Cord k = request.k().data();
  k.Append(request.q().data().Subcord(0, 4));
  request.mutable_k()->set_data(k);
  request.mutable_q()->set_data(request.q().data().Subcord(4, 2044));
  EXPECT_TRUE(IsInvalid(server_.Attend(request), {"q", "2044", "[1, 1, 512]", "float32", "2048"}));

  request = LargeRequest();
  *request.mutable_masks() = PackMaskList({RandomMask(v1::DTYPE_FLOAT16, {4})}, {0}).value();
  EXPECT_TRUE(MatchesReference(request, server_.Attend(request)));
  request.mutable_masks()->set_data("abc");
  EXPECT_TRUE(IsInvalid(server_.Attend(request), {"masks", "3", "8"}));
}

TEST_F(ClientTest, HeaderLargerThanAMessageIsNotWorthRetrying) {
  Request request = request_;
  request.mutable_q_lens()->resize(17 << 20, 0);
  EXPECT_TRUE(IsInvalid(server_.Attend(request), {"sequences"}));
}

TEST_F(ClientTest, DestructionCancelsCallsAndWaitsForTheirCallbacks) {
  const Pending first = server_.Hold();
  std::atomic<int> cancelled = 0;
  const auto captured = std::make_shared<int>();
  {
    Client client(options());
    for (const Request& request : {request_, request_, LargeRequest()}) {
      client.AttentionAsync(request, [&cancelled, captured](const Answer& answer) {
        if (absl::IsCancelled(answer.status())) ++cancelled;
      });
    }
    ASSERT_TRUE(server_.WaitUntilQueued(3));
  }
  EXPECT_EQ(cancelled, 3);
  EXPECT_EQ(captured.use_count(), 1);
}

TEST_F(ClientTest, CallThatACallbackStartsDuringDestructionIsCancelled) {
  server_.device().Hold();
  absl::Status second;
  {
    Client client(options());
    client.AttentionAsync(request_, [&](const Answer&) {
      client.AttentionAsync(request_, [&](const Answer& answer) { second = answer.status(); });
    });
  }
  EXPECT_TRUE(FailsWith(second, StatusCode::kCancelled));
}

TEST_F(ClientTest, CallbackMayDestroyItsClient) {
  auto client = std::make_unique<Client>(options());
  std::promise<void> destroyed;
  std::future<void> done = destroyed.get_future();
  server_.device().Hold();
  client->AttentionAsync(request_,
                         [&client, destroyed = std::move(destroyed)](const Answer& answer) mutable {
                           EXPECT_EQ(answer.status(), absl::OkStatus());
                           client.reset();
                           destroyed.set_value();
                         });
  server_.device().Release();
  done.get();
  EXPECT_EQ(client, nullptr);
}

TEST_F(ClientTest, BorrowedMemoryIsLetGoAfterTheCall) {
  const auto values = std::make_shared<std::vector<float>>(100 * 2 * 16, 1);
  Request request = NormalRequest({.q_lens = {100}});
  *request.mutable_q() =
      BorrowTensor(v1::DTYPE_FLOAT32, {100, 2, 16}, std::as_bytes(std::span(*values)), values);
  EXPECT_TRUE(MatchesReference(request, server_.Attend(request)));
  request.Clear();
  EXPECT_TRUE(Eventually([&] { return values.use_count() == 1; }));
}

}  // namespace
}  // namespace attnd::testing
