// Moving a cache between servers.
#include <functional>
#include <string>
#include <vector>

#include "absl/strings/escaping.h"
#include "tests/support/host_layer.h"
#include "tests/support/stored_format.h"
#include "tests/support/test_server.h"

namespace attnd::testing {
namespace {

using absl::StatusCode;

// Far below the size of a layer here, so only pieces get through.
const ServerOptions kTight = {.limits = {.request_bytes = 10'000, .reply_bytes = 10'000}};

class CacheExport : public ::testing::Test {
 protected:
  // Layer 0 keeps everything, 1 is recurrent, 4 keeps its last 70 keys and 6 none.
  CacheExport() {
    for (uint32_t i = 0; i < 10; ++i) {
      const Request step = NormalStep(21, i, {.value_size = 5});
      for (const int32_t layer : {0, 4, 6}) {
        EXPECT_EQ(cache.Append(layer, StoreOnly(step)), absl::OkStatus());
      }
      host.Append(step);
    }
    EXPECT_EQ(cache.GatedDelta(1, delta).status(), absl::OkStatus());
  }

  static v1::OpenCacheRequest Keeping() {
    v1::OpenCacheRequest request;
    Assign(request.mutable_keep_layers(), {4, 6});
    Assign(request.mutable_keep_tokens(), {70, 0});
    return request;
  }

  static v1::DeviceInfo DeviceOf(TestServer& of) { return of.client().Info().value().devices(0); }

  const v1::GatedDeltaRequest delta = NormalDeltaStep(3, 1);
  FakeServer server{kTight, {.memory_bytes = 8 << 20, .cache_bytes = 1 << 20}};
  Cache cache = server.client().OpenCache(Keeping()).value();
  HostLayer host;
};

TEST_F(CacheExport, HoldsPlainTensorsAndLeavesNothingBehind) {
  const v1::CacheExport contents = cache.Export().value();
  EXPECT_EQ(contents.version(), 2);
  ASSERT_EQ(contents.layers_size(), 4);
  for (const auto& [index, first] : {std::pair(0, 0), {2, 140}, {3, 210}}) {
    v1::ReadCacheReply tensors;
    *tensors.mutable_k() = contents.layers(index).k();
    *tensors.mutable_v() = contents.layers(index).v();
    EXPECT_TRUE(Holds(tensors, host, first));
    EXPECT_EQ(contents.layers(index).length(), 210);
  }
  EXPECT_TRUE(contents.layers(1).state().data() == server.Call(delta).value().state().data());
  EXPECT_EQ(DeviceOf(server).caches(), 1);
}

// test_export.py shows that the Python client reads and writes these very bytes.
TEST_F(CacheExport, ThePythonClientsExportOpensAndComesBackTheSame) {
  const char* hex =
#include "cache_version_1.inc"
      ;
  std::string bytes;
  v1::CacheExport contents;
  ASSERT_TRUE(absl::HexStringToBytes(hex, &bytes) && contents.ParseFromString(bytes));
  EXPECT_GT(contents.layers_size(), 1);
  const Cache opened = server.client().ImportCache(contents).value();
  contents.set_version(2);
  EXPECT_TRUE(opened.Export().value().SerializeAsString() == contents.SerializeAsString());
}

TEST_F(CacheExport, ImportGoesOnAsTheOriginalWould) {
  v1::CacheExport contents;
  ASSERT_TRUE(contents.ParseFromString(cache.Export().value().SerializeAsString()));
  TestServer other(CpuDeviceForTest(), kTight);
  Cache moved = other.client().ImportCache(contents).value();
  EXPECT_TRUE(moved.Export().value().SerializeAsString() == contents.SerializeAsString());

  Request step = NormalStep(1, 99, {.value_size = 5});
  host.Append(step);
  for (const auto& [layer, window] : {std::pair(0, 1000), {4, 70}, {6, 0}}) {
    step.set_window_left(window);
    EXPECT_TRUE(MatchesReference(OneShot(step, {&host}), moved.Attention(layer, step)));
  }
  EXPECT_EQ(moved.Describe().value().layers(2).first_kept(), 141);
  const std::vector<float> out = Floats(cache.GatedDelta(1, delta).value().out());
  EXPECT_TRUE(IsCloseTo("out", moved.GatedDelta(1, delta).value().out(), {out.begin(), out.end()},
                        v1::DTYPE_FLOAT32));
}

TEST_F(CacheExport, EveryStoredFormatMovesWithItsBits) {
  TestServer other(CpuDeviceForTest(), kTight);
  for (const StoredFormat& format : kStoredFormats) {
    SCOPED_TRACE(format.name);
    v1::OpenCacheRequest open = Keeping();
    open.set_key_bits(format.key_bits);
    open.set_value_bits(format.value_bits);
    Cache original = server.client().OpenCache(open).value();
    HostLayer sent;
    for (uint32_t seed = 0; seed < 20; ++seed) {
      const Request step = NormalStep(10, seed, {.value_size = 5});
      for (const int32_t layer : {0, 6}) {
        ASSERT_EQ(original.Append(layer, format.AsSent(StoreOnly(step))), absl::OkStatus());
      }
      sent.Append(step);
    }
    const std::vector positions = {192, 199};
    ASSERT_EQ(original.Select(190, positions, 0), absl::OkStatus());
    Select(sent, 190, positions);
    const v1::CacheExport contents = original.Export().value();
    Cache moved = other.client().ImportCache(contents).value();
    EXPECT_TRUE(moved.Export().value().SerializeAsString() == contents.SerializeAsString());
    const Request step = NormalStep(1, 99, {.value_size = 5});
    sent.Append(step);
    const HostLayer seen = format.Values(sent);
    EXPECT_TRUE(MatchesReference(OneShot(step, {&seen}), moved.Attention(0, format.AsSent(step))));
  }
}

TEST_F(CacheExport, EmptyCacheMovesToo) {
  Client& client = server.client();
  const Cache moved = client.ImportCache(client.OpenCache().value().Export().value()).value();
  EXPECT_EQ(moved.Describe().value().layers_size(), 0);
}

TEST_F(CacheExport, ImportThatDoesNotFitLeavesNothingBehind) {
  FakeServer small({}, {.memory_bytes = 1 << 20, .cache_bytes = 64 << 10});
  EXPECT_TRUE(FailsWith(small.client().ImportCache(cache.Export().value()).status(),
                        StatusCode::kResourceExhausted, {"layer"}));
  EXPECT_EQ(DeviceOf(small).caches(), 0);
  EXPECT_TRUE(Eventually([&] { return DeviceOf(small).cache_bytes_used() == 0; }));
}

TEST_F(CacheExport, TimeoutEndsAnExportAndItsForkIsClosed) {
  server.device().Hold();
  EXPECT_TRUE(FailsWith(cache.Export({.timeout = absl::Seconds(2)}).status(),
                        StatusCode::kDeadlineExceeded));
  EXPECT_TRUE(Eventually([&] { return DeviceOf(server).caches() == 1; }));
}

TEST_F(CacheExport, MalformedExportIsRefusedByName) {
  using E = v1::CacheExport;
  const E good = cache.Export().value();
  for (const auto& [spoil, words] :
       std::vector<std::pair<std::function<void(E&)>, std::vector<std::string>>>{
           {[](E& e) { e.set_version(3); }, {"version", "3", "1 to 2"}},
           {[](E& e) { e.Clear(); }, {"version", "0"}},
           {[](E& e) { e.add_keep_layers(9); }, {"keep_layers"}},
           {[](E& e) { e.mutable_layers(0)->set_layer(-1); }, {"layer", "-1"}},
           {[](E& e) { e.mutable_layers(2)->set_layer(1); }, {"layers[2]", "once"}},
           {[](E& e) { e.mutable_layers(0)->clear_v(); }, {"layers[0]", "state"}},
           {[](E& e) { e.mutable_layers(1)->clear_state(); }, {"layers[1]", "state"}},
           {[](E& e) { e.mutable_layers(0)->set_length(209); }, {"layers[0]", "210", "209"}},
           {[](E& e) { e.mutable_layers(0)->mutable_k()->clear_shape(); }, {"layers[0]", "[]"}},
           {[](E& e) { *e.mutable_layers(0)->mutable_v() = e.layers(2).v(); }, {"rows"}},
           {[](E& e) { e.mutable_layers(2)->mutable_v()->set_data("abc"); }, {"layers[2].v", "3"}},
           {[](E& e) { e.mutable_layers(1)->mutable_state()->clear_data(); },
            {"layers[1].state"}}}) {
    E bad = good;
    spoil(bad);
    EXPECT_TRUE(IsInvalid(server.client().ImportCache(bad), words));
  }
  EXPECT_EQ(DeviceOf(server).caches(), 1);
}

}  // namespace
}  // namespace attnd::testing
