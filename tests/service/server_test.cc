// The server as a whole: starting, describing itself and stopping.
#include <chrono>
#include <future>
#include <memory>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gmock/gmock.h"
#include "grpcpp/generic/generic_stub_callback.h"
#include "tests/support/channel.h"
#include "tests/support/test_server.h"

namespace attnd::testing {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;

// Sends one encoded message and returns the one that comes back. gRPC installs no C++ headers for
// the messages of its health and reflection services.
absl::StatusOr<std::string> Exchange(const Server& server, const std::string& method,
                                     const std::string& message) {
  grpc::GenericStubCallback stub(ChannelTo(server));
  grpc::ClientContext context;
  const grpc::Slice slice(message);
  const grpc::ByteBuffer request(&slice, 1);
  grpc::ByteBuffer reply;
  const auto ended = std::make_shared<std::promise<absl::Status>>();
  stub.UnaryCall(&context, method, {}, &request, &reply,
                 [ended](const grpc::Status& status) { ended->set_value(ToStatus(status)); });
  absl::Status status = ended->get_future().get();
  grpc::Slice bytes;
  if (status.ok()) status = ToStatus(reply.DumpToSingleSlice(&bytes));
  if (!status.ok()) return status;
  return std::string(bytes.begin(), bytes.end());
}

// A message with one short string field.
std::string StringField(int number, const std::string& text) {
  return std::string{static_cast<char>(number << 3 | 2), static_cast<char>(text.size())} + text;
}

// HealthCheckResponse, encoded.
constexpr char kServing[] = "\x08\x01";
constexpr char kNotServing[] = "\x08\x02";

std::string Health(const Server& server, const std::string& service = "") {
  return Exchange(server, "/grpc.health.v1.Health/Check", StringField(1, service))
      .value_or("failed");
}

TEST(Server, IsHealthyAsAWholeAndAsAService) {
  FakeServer server;
  EXPECT_EQ(Health(server.server()), kServing);
  EXPECT_EQ(Health(server.server(), "attnd.v1.Attnd"), kServing);
}

TEST(Server, ReflectionListsAndDescribesTheService) {
  FakeServer server;
  const auto reflect = [&](const std::string& message) {
    return Exchange(server.server(), "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo",
                    message)
        .value_or("failed");
  };
  constexpr int kListServices = 7;
  constexpr int kFileContainingSymbol = 4;
  EXPECT_THAT(reflect(StringField(kListServices, "")),
              AllOf(HasSubstr("attnd.v1.Attnd"), HasSubstr("grpc.health.v1.Health")));
  EXPECT_THAT(reflect(StringField(kFileContainingSymbol, "attnd.v1.Attnd")),
              AllOf(HasSubstr("Chunked"), HasSubstr("alibi_slopes")));
}

TEST(Server, BytesThatAreNoRequestFailAlone) {
  FakeServer server;
  EXPECT_FALSE(Exchange(server.server(), "/attnd.v1.Attnd/Attention", "\x0a\xff\xff").ok());
  EXPECT_TRUE(MatchesReference(NormalRequest(), server.Attend(NormalRequest())));
}

TEST(Server, InfoGivesVersionDevicesAndLimits) {
  TestServer server(FakeDevice::Create({.name = "left", .slots = 3, .memory_bytes = 1 << 20}),
                    {.limits = {.request_bytes = 1001,
                                .reply_bytes = 1002,
                                .sequences = 1003,
                                .compute_seconds = 1.5,
                                .queued_requests = 1004,
                                .in_flight_bytes = 1005}});
  const absl::StatusOr<v1::InfoReply> info = server.client().Info();
  ASSERT_EQ(info.status(), absl::OkStatus());
  EXPECT_THAT(info->version(), ::testing::MatchesRegex("[0-9]+\\.[0-9]+\\.[0-9]+"));
  ASSERT_EQ(info->devices_size(), 1);
  EXPECT_EQ(info->devices(0).name(), "left");
  EXPECT_NE(info->devices(0).description(), "");
  EXPECT_EQ(info->devices(0).slots(), 3);
  EXPECT_EQ(info->devices(0).memory_bytes(), 1 << 20);
  const v1::Limits& limits = info->limits();
  EXPECT_EQ(limits.message_bytes(), 64 << 20);
  EXPECT_EQ(limits.request_bytes(), 1001);
  EXPECT_EQ(limits.reply_bytes(), 1002);
  EXPECT_EQ(limits.sequences(), 1003);
  EXPECT_EQ(limits.compute_seconds(), 1.5);
  EXPECT_EQ(limits.queued_requests(), 1004);
  EXPECT_EQ(limits.in_flight_bytes(), 1005);
}

TEST(Server, PortInUseIsAnErrorAtStart) {
  FakeServer first;
  const std::string address = first.server().address();
  std::vector<std::unique_ptr<Device>> devices;
  devices.push_back(FakeDevice::Create({.memory_bytes = 1 << 20}));
  const auto second = Server::Start({.listen = address}, std::move(devices));
  ASSERT_FALSE(second.ok());
  EXPECT_THAT(second.status().message(), HasSubstr(address));
  EXPECT_TRUE(MatchesReference(NormalRequest(), first.Attend(NormalRequest())));
}

TEST(Server, AnswersAtEveryAddressOfItsHostAndFreesThePortAtItsEnd) {
  int port = 0;
  for (const char* host : {"localhost", "0.0.0.0", "[::]", "127.0.0.1"}) {
    std::vector<std::unique_ptr<Device>> devices;
    devices.push_back(FakeDevice::Create({.memory_bytes = 1 << 20}));
    const ServerOptions options = {.listen = absl::StrCat(host, ":", port), .shutdown_lull = {}};
    const auto server = Server::Start(options, std::move(devices));
    ASSERT_TRUE(server.ok()) << server.status();
    port = (*server)->port();
    EXPECT_TRUE(Client({.address = absl::StrCat("127.0.0.1:", port)}).Info().ok()) << host;
  }
}

TEST(Server, ShutdownRefusesNewRequestsAndAnswersAcceptedOnes) {
  const Request request = NormalRequest();
  FakeServer server;
  std::vector<Pending> accepted;
  accepted.push_back(server.Hold(request));
  for (int i = 0; i < 5; ++i) accepted.push_back(Send(server.client(), request));
  ASSERT_TRUE(server.WaitUntilQueued(5));

  const std::jthread stopper([&] { server.server().Shutdown(); });
  EXPECT_TRUE(Eventually([&] { return Health(server.server()) == kNotServing; }));
  // Health turns first, so a request may yet be accepted. It is then one more to answer.
  EXPECT_TRUE(Eventually([&] {
    Pending late = Send(server.client(), request);
    const auto answered = [&] {
      return late.answer.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
    };
    const int64_t queued = std::ssize(accepted);
    EXPECT_TRUE(
        Eventually([&] { return answered() || server.server().load().queued_requests == queued; }));
    if (answered()) return absl::IsUnavailable(late.answer.get().status());
    accepted.push_back(std::move(late));
    return false;
  }));
  server.device().Release();
  for (Pending& call : accepted) EXPECT_TRUE(MatchesReference(request, call.answer.get()));
}

}  // namespace
}  // namespace attnd::testing
