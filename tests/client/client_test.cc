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
  static const std::vector<std::byte> zeros(36 << 20);
  Request request = NormalRequest({.q_lens = {1}, .kv_lens = {0}, .heads = 1, .key_size = 512});
  *request.mutable_k() = *request.mutable_v() =
      BorrowTensor(v1::DTYPE_FLOAT32, {36 * 512, 1, 512}, zeros, nullptr);
  request.set_kv_lens(0, 4);
  return request;
}

class ClientTest : public ::testing::Test {
 protected:
  ~ClientTest() override { unsetenv("ATTND_ADDRESS"); }

  ClientOptions options() { return {.address = server.server().address()}; }

  const Request plain = NormalRequest();
  FakeServer server;
};

TEST_F(ClientTest, AddressComesFromTheOptionsOrElseTheEnvironment) {
  TestServer other(FakeDevice::Create({.name = "other", .memory_bytes = 1 << 20}));
  setenv("ATTND_ADDRESS", other.server().address().c_str(), 1);
  EXPECT_EQ(Client().Info().value().devices(0).name(), "other");
  EXPECT_EQ(Client(options()).Info().value().devices(0).name(), "fake");
}

TEST_F(ClientTest, ExamplesPrintWhatTheySay) {
  setenv("ATTND_ADDRESS", options().address.c_str(), 1);
  for (const auto& [name, expected] : {std::pair("attention_example", "1 1.5 2 10 15 from fake\n"),
                                       {"cache_example", "1 1.5 2 4 5 \n"}}) {
    const std::string example =
        std::filesystem::read_symlink("/proc/self/exe").replace_filename(name);
    // NOLINTNEXTLINE(bugprone-command-processor): the command is our own program.
    FILE* output = popen(("'" + example + "'").c_str(), "r");
    ASSERT_NE(output, nullptr);
    std::array<char, 100> line{};
    EXPECT_STREQ(fgets(line.data(), line.size(), output), expected);
    EXPECT_EQ(pclose(output), 0);
  }
  EXPECT_EQ(server.client().Info().value().devices(0).caches(), 0);
}

TEST_F(ClientTest, StoppedServerIsUnavailable) {
  server.server().Shutdown();
  EXPECT_TRUE(FailsWith(server.Attend(plain).status(), StatusCode::kUnavailable));
  EXPECT_TRUE(FailsWith(server.Attend(LargeRequest()).status(), StatusCode::kUnavailable));
  EXPECT_TRUE(FailsWith(server.client().Info().status(), StatusCode::kUnavailable));
}

TEST_F(ClientTest, ManyThreadsMayShareAClient) {
  std::array<std::jthread, 8> threads;
  for (uint32_t seed = 0; seed < threads.size(); ++seed) {
    threads[seed] = std::jthread([this, seed] {
      const Request request = NormalRequest({.seed = seed});
      for (int i = 0; i < 10; ++i) EXPECT_TRUE(MatchesReference(request, server.Attend(request)));
    });
  }
}

TEST_F(ClientTest, TimeoutThatHasPassedIsNotTakenForNone) {
  server.device().Hold();
  for (const absl::Duration timeout : {absl::ZeroDuration(), -absl::InfiniteDuration()}) {
    for (const Request& request : {plain, LargeRequest()}) {
      EXPECT_TRUE(FailsWith(server.client().Attention(request, {.timeout = timeout}).status(),
                            StatusCode::kDeadlineExceeded));
    }
  }
}

TEST_F(ClientTest, HandleIsHarmlessBeforeAndAfterItsCall) {
  CallHandle().Cancel();
  std::optional<Client> client(options());
  Pending call = Send(*client, plain);
  EXPECT_TRUE(MatchesReference(plain, call.answer.get()));
  call.handle.Cancel();
  EXPECT_TRUE(MatchesReference(plain, client->Attention(plain)));
  client.reset();
  call.handle.Cancel();
}

TEST_F(ClientTest, ChunkedCallCanBeCancelled) {
  Pending call = server.Hold(LargeRequest());
  call.handle.Cancel();
  EXPECT_TRUE(FailsWith(call.answer.get().status(), StatusCode::kCancelled));
}

TEST_F(ClientTest, RefusalOfAChunkedHeaderHasTheServersStatus) {
  Request request = LargeRequest();
  EXPECT_TRUE(MatchesReference(request, server.Attend(request)));
  request.set_scale(kNan);
  EXPECT_TRUE(IsInvalid(server.Attend(request), {"scale"}));
}

TEST_F(ClientTest, ChunkedTensorsCannotBorrowEachOthersBytes) {
  Request request = LargeRequest();
  absl::Cord k = request.k().data();
  k.Append(request.q().data().Subcord(0, 4));
  request.mutable_k()->set_data(k);
  request.mutable_q()->set_data(request.q().data().Subcord(4, 2044));
  EXPECT_TRUE(IsInvalid(server.Attend(request), {"q", "2044", "[1, 1, 512]", "float32", "2048"}));

  request = LargeRequest();
  *request.mutable_masks() = PackMaskList({RandomMask(v1::DTYPE_FLOAT16, {4})}, {0}).value();
  EXPECT_TRUE(MatchesReference(request, server.Attend(request)));
  request.mutable_masks()->set_data("abc");
  EXPECT_TRUE(IsInvalid(server.Attend(request), {"masks", "3", "8"}));
}

TEST_F(ClientTest, HeaderLargerThanAMessageIsNotWorthRetrying) {
  Request request = plain;
  request.mutable_q_lens()->resize(17 << 20, 0);
  EXPECT_TRUE(IsInvalid(server.Attend(request), {"sequences"}));
}

TEST_F(ClientTest, DestructionCancelsCallsAndWaitsForTheirCallbacks) {
  const Pending first = server.Hold();
  std::atomic<int> cancelled = 0;
  const auto captured = std::make_shared<int>();
  {
    Client client(options());
    for (const Request& request : {plain, plain, LargeRequest()}) {
      client.AttentionAsync(request, [&cancelled, captured](const Answer& answer) {
        if (absl::IsCancelled(answer.status())) ++cancelled;
      });
    }
    ASSERT_TRUE(server.WaitUntilQueued(3));
  }
  EXPECT_EQ(cancelled, 3);
  EXPECT_EQ(captured.use_count(), 1);
}

TEST_F(ClientTest, CallThatACallbackStartsDuringDestructionIsCancelled) {
  server.device().Hold();
  absl::Status second;
  {
    Client client(options());
    client.AttentionAsync(plain, [&](const Answer&) {
      client.AttentionAsync(plain, [&](const Answer& answer) { second = answer.status(); });
    });
  }
  EXPECT_TRUE(FailsWith(second, StatusCode::kCancelled));
}

TEST_F(ClientTest, CallbackMayDestroyItsClient) {
  auto client = std::make_unique<Client>(options());
  std::promise<void> destroyed;
  std::future<void> done = destroyed.get_future();
  server.device().Hold();
  client->AttentionAsync(plain,
                         [&client, destroyed = std::move(destroyed)](const Answer& answer) mutable {
                           EXPECT_EQ(answer.status(), absl::OkStatus());
                           client.reset();
                           destroyed.set_value();
                         });
  server.device().Release();
  done.get();
  EXPECT_EQ(client, nullptr);
}

TEST_F(ClientTest, BorrowedMemoryIsLetGoAfterTheCall) {
  const auto values = std::make_shared<std::vector<float>>(100 * 2 * 16, 1);
  Request request = NormalRequest({.q_lens = {100}});
  *request.mutable_q() =
      BorrowTensor(v1::DTYPE_FLOAT32, {100, 2, 16}, std::as_bytes(std::span(*values)), values);
  EXPECT_TRUE(MatchesReference(request, server.Attend(request)));
  request.Clear();
  EXPECT_TRUE(Eventually([&] { return values.use_count() == 1; }));
}

}  // namespace
}  // namespace attnd::testing
