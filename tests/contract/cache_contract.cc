#include "tests/contract/cache_contract.h"

#include <algorithm>
#include <random>
#include <string>

namespace attnd::testing {
namespace {

ATTND_INSTANTIATE_CONTRACT(CacheContract);
ATTND_INSTANTIATE_ON(CudaPrefill, CacheContract);

}  // namespace

void CacheContract::TearDown() {
  if (!raw_) return;
  EXPECT_TRUE(raw_->CloseAllAndFindEmpty());
  EXPECT_TRUE(own_server_->WaitUntilIdle());
  EXPECT_TRUE(Eventually([&] {
    const store::PoolUsage pool = Pools().front();
    return pool.unsaved.used_bytes + pool.spill_memory.used_bytes + pool.spill_disk.used_bytes == 0;
  }));
}

void CacheContract::Serve(int64_t pages, const RequestSpec& geometry, const Spill& spill) {
  CacheContract::TearDown();
  geometry_ = geometry;
  geometry_.dtype = dtype();
  scattered_bytes_ = 0;
  const int64_t pool = pages * PageBytes(geometry_);
  raw_.reset();
  own_server_.emplace(
      backend().open(pool + (OnGpu() ? 256 << 20 : 8 << 20), pool).value(),
      ServerOptions{.limits = {.spill_memory_bytes = spill.memory * PageBytes(geometry_),
                               .spill_disk_bytes = spill.disk * PageBytes(geometry_),
                               .spill_folder = ::testing::TempDir()},
                    .data = data()});
  raw_.emplace(own_server_->server());
}

void CacheContract::PoisonAndScatter() {
  v1::WriteCacheRequest page = StoreOnly(Draw(64));
  for (v1::Tensor* tensor : {page.mutable_k(), page.mutable_v()}) {
    // NaN in every dtype.
    tensor->set_data(std::string(tensor->data().size(), '\xff'));
  }
  std::array<RawCache*, 8> owners{};
  for (RawCache*& owner : owners) owner = &raw().Open();
  std::mt19937 random(seed_);
  absl::Status status;
  for (size_t i = 0; status.ok(); ++i) {
    if (i % owners.size() == 0 && i > 0) std::ranges::shuffle(owners, random);
    status = raw().Call(On({owners[i % owners.size()]}, page)).status();
  }
  ASSERT_TRUE(FailsWith(status, absl::StatusCode::kResourceExhausted));
  for (size_t i = 2; i < owners.size(); ++i) ASSERT_EQ(raw().Close(*owners[i]), absl::OkStatus());
  ASSERT_TRUE(own_server_->WaitUntilIdle());
  scattered_bytes_ = raw().UsedBytes();
}

double CacheContract::UsedPages() {
  // A call holds on to its pages until it has ended on the server too.
  EXPECT_TRUE(own_server_->WaitUntilIdle());
  return static_cast<double>(raw().UsedBytes() - scattered_bytes_) /
         static_cast<double>(PageBytes(geometry_));
}

Request CacheContract::Draw(v1::Layout layout, const std::vector<int32_t>& q_lens,
                            const std::vector<int32_t>& kv_lens, bool shared_kv) {
  RequestSpec spec = geometry_;
  spec.layout = layout;
  spec.q_lens = q_lens;
  spec.kv_lens = kv_lens;
  spec.shared_kv = shared_kv;
  spec.seed = ++seed_;
  return NormalRequest(spec);
}

Mirrored CacheContract::Open(int32_t tokens, const std::map<int32_t, int32_t>& keep) {
  Mirrored cache{.cache = &raw().Open(keep)};
  if (tokens > 0) Store(cache, tokens);
  return cache;
}

void CacheContract::Store(Mirrored& cache, int32_t tokens) {
  const Request step = Draw(v1::LAYOUT_PACKED, {0}, {tokens});
  EXPECT_EQ(raw().Call(On({cache.cache}, StoreOnly(step))).status(), absl::OkStatus());
  cache.host.Append(step);
}

void CacheContract::Truncate(Mirrored& cache, int32_t tokens) {
  EXPECT_EQ(raw().Truncate(*cache.cache, tokens), absl::OkStatus());
  cache.host.Truncate(tokens);
}

Answer CacheContract::Step(const std::vector<Mirrored*>& caches, const Request& step) {
  std::vector<RawCache*> named(caches.size());
  std::ranges::transform(caches, named.begin(), &Mirrored::cache);
  Answer answer = raw().Call(On(named, step));
  for (int i = 0; answer.ok() && i < std::ssize(caches); ++i) caches[i]->host.Append(step, i);
  return answer;
}

::testing::AssertionResult CacheContract::StepIsRight(const std::vector<Mirrored*>& caches,
                                                      const Request& step, int64_t stride) {
  const Answer answer = Step(caches, step);
  if (!answer.ok()) return ::testing::AssertionFailure() << answer.status();
  std::vector<const HostLayer*> layers(caches.size());
  std::ranges::transform(caches, layers.begin(), [](Mirrored* cache) { return &cache->host; });
  const Request whole = OneShot(step, layers);
  return MatchesReference(whole, answer, stride)
         << " from " << answer->stats().kernel() << " for " << Describe(whole);
}

}  // namespace attnd::testing
