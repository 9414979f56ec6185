// The accounting of uploads, with no socket, and a clock that the test steps.
#include "server/rpc/guard/connection.h"

#include <deque>
#include <list>
#include <tuple>

#include "gtest/gtest.h"
#include "server/rpc/net/grpc_support.h"

namespace attnd::rpc {
namespace {

constexpr int64_t kMiB = 1 << 20;
constexpr int64_t kBudget = 496 * kMiB;
constexpr absl::Duration kTick = absl::Milliseconds(50);

struct FakeCall final : OpenCall {
  explicit FakeCall(Connection& connection) : connection(&connection) { connection.Add(*this); }
  ~FakeCall() override { connection->Remove(*this); }

  bool ended() const { return !ending().ok(); }

  void Send(int64_t bytes) {
    sent += bytes;
    connection->CountRead(bytes);
  }

  Connection* connection;
  int64_t sent = 0;

 private:
  void Interrupt(const absl::Status& /*status*/) override {}
};

class Uploads : public ::testing::Test {
 protected:
  Connection& Connect() {
    return connections.emplace_back(Socket{.close = [] {}}, admission, metrics,
                                    Timeouts{absl::Seconds(60), absl::Seconds(660)});
  }

  void Pass(absl::Duration time) {
    for (; time > absl::ZeroDuration(); time -= kTick) {
      for (Connection& connection : connections) connection.Sweep(kTick);
    }
  }

  // As a unary call does. Null if it is refused unread.
  FakeCall* Begin(Connection& connection, Wait wait = Wait::kRequest) {
    FakeCall& call = calls.emplace_back(connection);
    if (connection.BeginRequest(call, wait).ok()) return &call;
    connection.NoteAbort();
    calls.pop_back();
    return nullptr;
  }

  // Takes away the calls that have been ended, and says how many are left.
  int64_t Survivors() {
    calls.remove_if([](FakeCall& call) {
      if (!call.ended()) return false;
      call.connection->CountMessage(call, 0);
      call.connection->NoteAbort();
      return true;
    });
    return std::ssize(calls);
  }

  // Sixteen uploads that grow together until there is no room.
  Connection& Crowd(Wait wait = Wait::kRequest) {
    Connection& connection = Connect();
    for (int i = 0; i < 16; ++i) Begin(connection, wait);
    while (Survivors() == 16) {
      for (FakeCall& call : calls) {
        if (!call.ended()) call.Send(kMiB);
      }
    }
    return connection;
  }

  engine::Admission admission{{.in_flight_bytes = kBudget}};
  Metrics metrics;
  std::deque<Connection> connections;
  std::list<FakeCall> calls;
};

TEST_F(Uploads, TheOldestGoOnWhenRoomRunsOutAndNothingEndsThem) {
  Connection& connection = Crowd();
  // Three quarters of the budget hold five of the largest messages.
  ASSERT_EQ(Survivors(), 5);
  // As the bytes of refused calls do, which gRPC throws away.
  for (int i = 0; i < 1000; ++i) connection.CountRead(kMiB);
  for (FakeCall& call : calls) call.Send(kMessageBytes - call.sent);
  EXPECT_EQ(Survivors(), 5);
}

TEST_F(Uploads, ACrowdedConnectionBeginsOneOnlyWhenAnotherIsWhole) {
  Connection& connection = Crowd();
  EXPECT_EQ(Begin(connection), nullptr);
  connection.CountMessage(calls.front(), calls.front().sent);
  EXPECT_NE(Begin(connection), nullptr);
  EXPECT_EQ(Begin(connection), nullptr);
}

TEST_F(Uploads, ACrowdLeavesRoomForSmallRequests) {
  Connection& crowded = Crowd();
  EXPECT_NE(Begin(crowded, Wait::kSmallRequest), nullptr);
  FakeCall* other = Begin(Connect());
  ASSERT_NE(other, nullptr);
  other->Send(4 * kMiB);
  EXPECT_FALSE(other->ended());
}

TEST_F(Uploads, SlowOnesSoonLoseTheRoomThatTheyDoNotUse) {
  Connection& connection = Crowd();
  calls.clear();
  for (int i = 0; i < 5; ++i) Begin(connection)->Send(kMiB);
  EXPECT_EQ(admission.taken().bytes, 5 * int64_t{kMessageBytes});
  Pass(absl::Seconds(5));
  EXPECT_EQ(admission.taken().bytes, 5 * kMiB);
  EXPECT_NE(Begin(connection), nullptr);
  EXPECT_EQ(Survivors(), 6);
}

TEST_F(Uploads, ARefusalDelaysTheNextReadUnlessAnotherCallWouldFeelIt) {
  Connection& connection = Crowd();
  ASSERT_EQ(Begin(connection), nullptr);
  EXPECT_EQ(connection.TakeReadDelay(), absl::ZeroDuration());
  calls.clear();
  const auto others = admission.Admit({.bytes = kBudget}, nullptr);
  ASSERT_EQ(Begin(connection), nullptr);
  EXPECT_GT(connection.TakeReadDelay(), absl::ZeroDuration());
  EXPECT_EQ(connection.TakeReadDelay(), absl::ZeroDuration());
}

TEST_F(Uploads, OfManyStreamsOneGoesOn) {
  Crowd(Wait::kNextStep);
  EXPECT_EQ(Survivors(), 1);
}

// Connections, and the MiB of a request.
class Flood : public Uploads, public ::testing::WithParamInterface<std::tuple<int, int>> {};

// Each of 128 callers sends a MiB in turn, at 2.5 GiB a second in all, and calls again at once.
TEST_P(Flood, MostOfTheBytesThatAreReadAreServed) {
  const int count = std::get<0>(GetParam());
  const int64_t mebibytes = std::get<1>(GetParam());
  for (int i = 0; i < count; ++i) Connect();
  int64_t read = 0;
  int64_t served = 0;
  while (read < 20'000) {
    for (int i = 0; i < count; ++i) {
      Connection& connection = connections[i];
      const int64_t idle = 128 / count - connection.calls();
      for (int64_t caller = 0; caller < idle; ++caller) Begin(connection);
    }
    int64_t held = 0;
    for (FakeCall& call : calls) {
      if (call.ended()) continue;
      call.Send(kMiB);
      if (++read % 128 == 0) Pass(kTick);
      held += call.sent;
    }
    ASSERT_LE(held, kBudget + 128 * kMiB);
    Survivors();
    calls.remove_if([&](FakeCall& call) {
      if (call.sent < mebibytes * kMiB) return false;
      Connection& connection = *call.connection;
      connection.CountMessage(call, call.sent);
      if (admission.Admit({.bytes = call.sent * 5 / 3}, nullptr).ok()) served += mebibytes;
      return true;
    });
  }
  EXPECT_GT(served, read * 3 / 4);
}

INSTANTIATE_TEST_SUITE_P(Uploads, Flood,
                         ::testing::Combine(::testing::Values(1, 8, 128),
                                            ::testing::Values(6, 24, 60)));

}  // namespace
}  // namespace attnd::rpc
