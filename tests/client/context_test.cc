// The calls on saved contexts.
#include <string>
#include <vector>

#include "tests/client/scripted_server.h"
#include "tests/support/host_layer.h"
#include "tests/support/temporary_folder.h"
#include "tests/support/test_server.h"

namespace attnd::testing {
namespace {

using absl::StatusCode;

class SavedContextTest : public ::testing::Test {
 protected:
  SavedContextTest() {
    EXPECT_EQ(cache.Append(0, StoreOnly(prompt)), absl::OkStatus());
    save.set_name("manual");
    save.set_model("m");
    query.set_model("m");
    for (int32_t id = 0; id < 70; ++id) save.add_tokens(id);
  }

  TemporaryFolder data;
  TestServer server{CpuDeviceForTest(), {.data = data.path()}};
  Client& client = server.client();
  Cache cache = client.OpenCache().value();
  Request prompt = NormalStep(70, 1);
  v1::SaveContextRequest save;
  v1::OpenPrefixRequest query;
};

TEST_F(SavedContextTest, OpensOnAnotherServerOfTheSameFolder) {
  save.set_metadata("mine");
  save.set_client_state(std::string(5 << 20, 'x'));
  ASSERT_EQ(cache.Save(save).status(), absl::OkStatus());

  TestServer other(CpuDeviceForTest(), {.data = data.path()});
  const std::vector<v1::ContextInfo> listed = other.client().ListContexts().value();
  ASSERT_EQ(listed.size(), 1);
  EXPECT_EQ(listed[0].name(), "manual");
  OpenedContext opened = other.client().OpenContext("manual").value();
  EXPECT_EQ(opened.length, 70);
  EXPECT_EQ(opened.context.metadata(), "mine");
  EXPECT_TRUE(opened.client_state == save.client_state());
  EXPECT_EQ(other.client().DeleteContext("manual"), absl::OkStatus());
  EXPECT_TRUE(MatchesReference(prompt, opened.cache.Attention(0, AttendOnly(prompt))));
  EXPECT_TRUE(FailsWith(client.OpenContext("manual").status(), StatusCode::kNotFound));
  EXPECT_TRUE(FailsWith(client.DeleteContext("manual"), StatusCode::kNotFound));
}

TEST_F(SavedContextTest, OpensTheLongestPrefixOrAnEmptyCache) {
  ASSERT_EQ(cache.Save(save).status(), absl::OkStatus());
  for (const int32_t id : {0, 1, 2, 99}) query.add_tokens(id);
  const OpenedContext hit = client.OpenPrefix(query).value();
  EXPECT_EQ(hit.length, 3);
  EXPECT_EQ(hit.cache.Length(0).value(), 3);
  query.set_model("other");
  const OpenedContext miss = client.OpenPrefix(query).value();
  EXPECT_EQ(miss.length, 0);
  EXPECT_EQ(miss.cache.Describe().value().layers_size(), 0);
}

TEST_F(SavedContextTest, ARepeatIsNoConflictEvenOnceTheCacheIsGone) {
  ASSERT_EQ(cache.Save(save).status(), absl::OkStatus());
  EXPECT_TRUE(FailsWith(cache.Fork()->Save(save).status(), StatusCode::kAlreadyExists));
  EXPECT_EQ(cache.Close(), absl::OkStatus());
  EXPECT_EQ(cache.Save(save).status(), absl::OkStatus());
  save.set_change(1);
  EXPECT_TRUE(IsInvalid(cache.Save(save), {"`change`"}));
}

TEST(DeleteContext, NotFoundIsSuccessOnlyAfterAnAttemptWithNoAnswer) {
  ScriptedServer server;
  Client client({.address = server.address(), .attempts = 3});
  server.Fail({grpc::UNAVAILABLE, grpc::NOT_FOUND});
  EXPECT_EQ(client.DeleteContext("x"), absl::OkStatus());
  server.Fail({grpc::RESOURCE_EXHAUSTED, grpc::NOT_FOUND});
  EXPECT_TRUE(FailsWith(client.DeleteContext("x"), StatusCode::kNotFound));
}

}  // namespace
}  // namespace attnd::testing
