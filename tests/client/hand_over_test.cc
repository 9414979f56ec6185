// Caches that outlive their server, and contexts that are opened where they already lie.
#include <netinet/in.h>
#include <sys/socket.h>

#include <array>
#include <atomic>
#include <future>
#include <memory>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "attnd/v1/attnd.grpc.pb.h"
#include "net/descriptor.h"
#include "tests/client/cache_fixture.h"
#include "tests/support/channel.h"
#include "tests/support/raw_client.h"
#include "tests/support/temporary_folder.h"

namespace attnd::testing {
namespace {

using absl::StatusCode;

// A server that can come back on its port.
class Replica {
 public:
  // The socket never listens, so it keeps others off the port but not the server.
  Replica() : socket_(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
    const int on = 1;
    sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof(address);
    auto* name = reinterpret_cast<sockaddr*>(&address);
    EXPECT_EQ(setsockopt(socket_.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)), 0);
    EXPECT_EQ(bind(socket_.get(), name, size), 0);
    EXPECT_EQ(getsockname(socket_.get(), name, &size), 0);
    address_ = absl::StrCat("127.0.0.1:", ntohs(address.sin_port));
  }

  void Start(ServerOptions options) {
    Stop();
    options.listen = options.advertise = address_;
    std::vector<std::unique_ptr<Device>> devices;
    devices.push_back(CpuDeviceForTest());
    server_ = Server::Start(options, std::move(devices)).value();
  }
  void Stop() { server_ = nullptr; }

  absl::StatusOr<v1::ResumeCacheReply> Resume(const RawCache& cache) const {
    v1::ResumeCacheRequest request;
    request.set_id(cache.id);
    v1::ResumeCacheReply reply;
    grpc::ClientContext context;
    const grpc::Status status =
        v1::Attnd::NewStub(ChannelTo(*server_))->ResumeCache(&context, request, &reply);
    if (!status.ok()) return ToStatus(status);
    return reply;
  }

  const std::string& address() const { return address_; }
  Server& server() const { return *server_; }
  int64_t caches() const { return server_->pools().front().caches; }

 private:
  Descriptor socket_;
  std::string address_;
  std::unique_ptr<Server> server_;
};

class Replicas : public CacheFixture {
 protected:
  Replicas() {
    options.data = data.path();
    options.shutdown_lull = absl::ZeroDuration();
  }

  std::string StartAll() {
    for (Replica& replica : replicas) replica.Start(options);
    return absl::StrCat(replicas[0].address(), ",", replicas[1].address(), ",",
                        replicas[2].address());
  }
  Replica& HomeOf(const Cache& cache) {
    return *std::ranges::find(replicas, cache.Describe().value().address(), &Replica::address);
  }

  TemporaryFolder data;
  ServerOptions options;
  std::array<Replica, 3> replicas;
  Replica& first = replicas[0];
};

TEST_P(Replicas, AConversationGoesOnThroughItsServersRestart) {
  first.Start(options);
  Client client({.address = first.address(), .attempts = 100});
  Cache cache = client.OpenCache().value();
  Cache closed = client.OpenCache().value();
  ASSERT_TRUE(StepIsRight(cache, NormalStep(100, 1)));
  Cache fork = cache.Fork().value();
  const HostLayer forked = host;
  for (uint32_t seed = 2; seed < 4; ++seed) {
    first.Start(options);
    ASSERT_TRUE(StepIsRight(cache, NormalStep(30, seed)));
  }
  const Request step = NormalStep(1, 9);
  host = forked;
  EXPECT_TRUE(StepIsRight(fork, step));
  EXPECT_EQ(closed.Close(), absl::OkStatus());
  EXPECT_EQ(first.caches(), 2);
  EXPECT_EQ(client.ListContexts().value().size(), 0);

  first.Start(options);
  EXPECT_EQ(cache.Fork().value().Length(0).value(), 160);
  EXPECT_TRUE(FailsWith(closed.Describe().status(), StatusCode::kNotFound));
}

TEST_P(Replicas, StepsUnderWayAreMadeOnceThroughARollingRestart) {
  Client client({.address = StartAll(), .attempts = 100});
  Cache cache = client.OpenCache().value();
  Cache fork = cache.Fork().value();
  std::atomic<int> steps = 0;
  std::atomic<bool> ends = false;
  auto stepping = std::async(std::launch::async, [&] {
    while (!ends && !HasFailure()) EXPECT_TRUE(StepIsRight(cache, NormalStep(1, ++steps)));
  });
  for (int round = 0; round < 4 && !HasFailure(); ++round) {
    const int before = steps;
    EXPECT_TRUE(Eventually([&] { return steps > before + 2 || HasFailure(); }));
    HomeOf(cache).Start(options);
  }
  ends = true;
  stepping.get();
  EXPECT_EQ(cache.Length(0).value(), steps);
  EXPECT_EQ(&HomeOf(fork), &HomeOf(cache));
}

TEST_P(Replicas, ACacheThatWasNotHandedOverIsNotFound) {
  options.hand_over_seconds = 0;
  Client client({.address = StartAll(), .attempts = 6});
  Cache cache = client.OpenCache().value();
  // Until the client has connected to the others.
  ASSERT_TRUE(Eventually([&] { return &HomeOf(client.OpenCache().value()) != &HomeOf(cache); }));
  HomeOf(cache).Stop();
  EXPECT_TRUE(FailsWith(Attend(cache, NormalStep(1, 1)).status(), StatusCode::kNotFound,
                        {"cannot be reached", "killed"}));
}

ATTND_INSTANTIATE_BLOCKING_AND_ASYNC(Replicas);

class HandedOver : public Replicas {};

TEST_F(HandedOver, TheLastChangeIsStillRepeatedAndNotMadeAgain) {
  for (const int64_t kept_reply_bytes : {1 << 20, 0}) {
    options.limits.kept_reply_bytes = kept_reply_bytes;
    first.Start(options);
    RawClient raw(first.server());
    RawCache& plain = raw.Open();
    RawCache& window = raw.Open({{0, 8}});
    RawCache& new_state = raw.Open();
    RawCache& old_state = raw.Open();
    ASSERT_TRUE(raw.Call(On({&plain}, NormalStep(70, 1))).ok());
    ASSERT_TRUE(raw.Call(On({&window}, NormalStep(70, 1))).ok());
    ASSERT_TRUE(raw.Call(On({&old_state}, NormalDeltaStep(3, 1))).ok());
    // One call on two caches that are handed over apart.
    Request both = NormalRequest({.q_lens = {60, 70}, .kv_lens = {60, 70}});
    both.set_causal(true);
    both.set_window_left(8);
    both.set_verify(true);
    both = On({&plain, &window}, both);
    const std::array deltas = {On({&new_state}, NormalDeltaStep(3, 2)),
                               On({&old_state}, NormalDeltaStep(3, 2))};
    const Answer answer = raw.Call(both);
    const std::array delta_answers = {raw.Call(deltas[0]), raw.Call(deltas[1])};

    first.Start(options);
    RawClient again(first.server());
    EXPECT_TRUE(FailsWith(again.Call(both).status(), StatusCode::kNotFound, {"ResumeCache"}));
    for (const RawCache* cache : {&plain, &window, &new_state, &old_state}) {
      ASSERT_EQ(first.Resume(*cache).value().address(), first.address());
    }
    const Answer repeated = again.Call(both);
    EXPECT_TRUE(SameBits(repeated, answer));
    EXPECT_TRUE(repeated.value().verification().passed());
    for (size_t i = 0; i < deltas.size(); ++i) {
      EXPECT_TRUE(SameBits(again.Call(deltas[i]), delta_answers[i]));
    }
    EXPECT_EQ(again.Layer(plain).length(), 130);
    EXPECT_EQ(again.Layer(window).first_kept(), 132);
    EXPECT_EQ(again.Layer(old_state).length(), 6);
    std::swap(*both.mutable_k(), *both.mutable_v());
    EXPECT_TRUE(FailsWith(again.Call(both).status(), StatusCode::kAborted, {"different tensors"}));
  }
}

TEST_F(HandedOver, ForksGoToOneTakerAndStillShareTheirPages) {
  StartAll();
  RawClient raw(first.server());
  std::vector<RawCache*> family = {&raw.Open()};
  const Request prompt = NormalStep(640, 1);
  ASSERT_TRUE(raw.Call(On({family[0]}, StoreOnly(prompt))).ok());
  while (family.size() < 6) family.push_back(&raw.Fork(*family[0]));
  first.Start(options);
  std::vector<std::future<std::string>> takers;
  takers.reserve(family.size());
  for (size_t i = 0; i < family.size(); ++i) {
    takers.push_back(std::async(std::launch::async, [&, i] {
      return replicas[i % replicas.size()].Resume(*family[i]).value().address();
    }));
  }
  const std::string taker = takers.front().get();
  for (auto& other : std::span(takers).subspan(1)) EXPECT_EQ(other.get(), taker);
  for (const Replica& replica : replicas) {
    EXPECT_EQ(replica.caches(), replica.address() == taker ? 6 : 0);
  }
  RawClient there(std::ranges::find(replicas, taker, &Replica::address)->server());
  for (RawCache* cache : family) {
    EXPECT_TRUE(MatchesReference(prompt, there.Call(On({cache}, AttendOnly(prompt)))));
  }
  EXPECT_EQ(there.UsedBytes(), 10 * PageBytes({}));
}

TEST_F(HandedOver, ReadersGoToTheReplicaThatHoldsTheirContextWhileThatIsThere) {
  StartAll();
  const Request prompt = NormalStep(200, 1);
  v1::OpenPrefixRequest query;
  query.set_model("m");
  for (int32_t id = 0; id < 200; ++id) query.add_tokens(id);
  {
    Client writer({.address = first.address()});
    Cache cache = writer.OpenCache().value();
    ASSERT_EQ(cache.Append(0, StoreOnly(prompt)), absl::OkStatus());
    v1::SaveContextRequest save;
    save.set_name("manual");
    save.set_model("m");
    *save.mutable_tokens() = query.tokens();
    ASSERT_EQ(cache.Save(save).status(), absl::OkStatus());
  }
  const auto read_through = [&](const Replica& replica) {
    Client reader({.address = replica.address()});
    EXPECT_EQ(reader.ListContexts().value().size(), 1);
    Cache cache = reader.OpenContext("manual").value().cache;
    EXPECT_TRUE(MatchesReference(prompt, cache.Attention(0, AttendOnly(prompt))));
    EXPECT_EQ(&HomeOf(reader.OpenPrefix(query).value().cache), &HomeOf(cache));
    return HomeOf(cache).address();
  };
  for (const Replica& replica : replicas) EXPECT_EQ(read_through(replica), first.address());
  first.Stop();
  EXPECT_EQ(read_through(replicas[1]), replicas[1].address());
  EXPECT_EQ(read_through(replicas[2]), replicas[1].address());
}

TEST_F(HandedOver, AHolderThatHasRequestsWaitingLeavesReadersToOthers) {
  FakeServer busy(options);
  const auto open = [&] {
    v1::OpenContextRequest request;
    request.set_name("manual");
    request.set_routing(v1::ROUTING_UNLESS_BUSY);
    v1::OpenedContext reply;
    grpc::ClientContext context;
    return ToStatus(
        v1::Attnd::NewStub(ChannelTo(busy.server()))->OpenContext(&context, request, &reply));
  };
  const Pending running = busy.Hold();
  EXPECT_TRUE(FailsWith(open(), StatusCode::kNotFound));
  const Pending waiting = Send(busy.client(), NormalRequest());
  ASSERT_TRUE(busy.WaitUntilQueued(1));
  EXPECT_TRUE(FailsWith(open(), StatusCode::kResourceExhausted, {"busy"}));
}

}  // namespace
}  // namespace attnd::testing
