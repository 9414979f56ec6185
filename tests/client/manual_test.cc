// The C++ examples of the manual, as they are printed. PAGE-N.inc is a page's Nth.
#include <unistd.h>

#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "attnd/merge.h"
#include "tests/support/host_layer.h"
#include "tests/support/test_server.h"

// NOLINTBEGIN(bugprone-suspicious-include)
namespace attnd::testing {
namespace {

static_assert(ATTND_EXAMPLE_COUNT == 6, "a new example needs a test here");

class Manual : public ::testing::Test {
 protected:
  // Examples leave with a status when a call fails.
  static void Run(absl::FunctionRef<absl::Status()> example) {
    EXPECT_EQ(example(), absl::OkStatus());
  }

  std::string socket = absl::StrCat(::testing::TempDir(), "attnd-manual-", getpid());
  TestServer server{CpuDeviceForTest(), {.shared_memory_socket = socket}};
  std::string address = server.server().address();
  Client& client = server.client();
};

TEST_F(Manual, FirstCall) {
  Run([&] {
    const int64_t tokens = 3;
    const auto draw = [&](uint32_t seed) {
      return Floats(NormalTensor(v1::DTYPE_FLOAT32, {tokens, 12, 64}, seed));
    };
    const std::vector<float> q = draw(1);
    const std::vector<float> k = draw(2);
    const std::vector<float> v = draw(3);
#include "cpp-client-1.inc"
    EXPECT_TRUE(MatchesReference(request, reply));
    return out.status();
  });
}

TEST_F(Manual, AsynchronousCall) {
  FakeServer held;
  Client& client = held.client();
  const Pending first = held.Hold();
  Request request = NormalRequest();
#include "cpp-client-2.inc"
  EXPECT_TRUE(held.WaitUntilQueued(1));
  call.Cancel();
  EXPECT_TRUE(held.WaitUntilQueued(0));
}

TEST_F(Manual, ACacheAndItsExport) {
  TestServer other(CpuDeviceForTest());
  Client& other_client = other.client();
  Run([&] {
    const Request step = NormalStep(4, 1);
#include "cpp-client-3.inc"
    EXPECT_TRUE(MatchesReference(step, reply));
    if (!moved.ok()) return moved.status();
    EXPECT_TRUE(MatchesReference(step, moved->Attention(0, AttendOnly(step))));
    return absl::OkStatus();
  });
}

TEST_F(Manual, Merge) {
  const Request request = NormalRequest();
  const auto over = [&](int32_t first, int32_t count) {
    Request part = request;
    *part.mutable_k() = Rows(request.k(), first, count);
    *part.mutable_v() = Rows(request.v(), first, count);
    part.set_kv_lens(0, count);
    return client.Attention(part);
  };
  const Answer from_prefix = over(0, 3);
  const Answer from_suffix = over(3, 4);
#include "cpp-client-5.inc"
  EXPECT_TRUE(MatchesReference(request, whole));
}

TEST_F(Manual, BorrowedTensor) {
  const int32_t tokens = 3;
  Request request = NormalRequest({.kv_lens = {tokens}, .heads = 12, .key_size = 64});
#include "cpp-client-4.inc"
  EXPECT_EQ(Floats(request.k()), *keys);
  EXPECT_TRUE(MatchesReference(request, client.Attention(request)));
}

TEST_F(Manual, SharedMemory) {
  const Request request = NormalRequest();
#include "shared-memory-1.inc"
  EXPECT_TRUE(MatchesReference(request, reply));
}

}  // namespace
}  // namespace attnd::testing
// NOLINTEND(bugprone-suspicious-include)
