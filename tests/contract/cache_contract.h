// What caches promise on every device. These tests use the RPCs as they are, each on a server of
// its own whose pool it sizes.
#ifndef ATTND_TESTS_CONTRACT_CACHE_CONTRACT_H_
#define ATTND_TESTS_CONTRACT_CACHE_CONTRACT_H_

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "tests/contract/contract.h"
#include "tests/support/host_layer.h"
#include "tests/support/raw_client.h"
#include "tests/support/temporary_folder.h"

namespace attnd::testing {

// A cache on the server, and what its layer 0 should hold.
struct Mirrored {
  RawCache* cache;
  HostLayer host;
};

// Room in the other tiers, in pages.
struct Spill {
  int64_t memory = 0;
  int64_t disk = 0;
};

class CacheContract : public Contract {
 protected:
  // Every page must be free once the test's caches are closed.
  void TearDown() override;

  // Starts a server with room for `pages` pages of `geometry`, in the dtype under test.
  void Serve(int64_t pages, const RequestSpec& geometry = {.heads = 4, .kv_heads = 2},
             const Spill& spill = {});
  // Leaves NaN in all of the pool. About a quarter of its pages, here and there, stay taken.
  void PoisonAndScatter();

  RawClient& raw() { return *raw_; }
  std::vector<store::PoolUsage> Pools() { return own_server_->server().pools(); }
  // The --data of each server that Serve starts.
  const std::filesystem::path& data() const { return data_.path(); }
  // Beyond those that PoisonAndScatter took.
  double UsedPages();

  // Requests of the geometry, each with new numbers.
  Request Draw(int32_t tokens) { return NormalStep(tokens, ++seed_, geometry_); }
  Request Draw(v1::Layout layout, const std::vector<int32_t>& q_lens,
               const std::vector<int32_t>& kv_lens, bool shared_kv = false);

  // A cache with so many tokens stored.
  Mirrored Open(int32_t tokens = 0, const std::map<int32_t, int32_t>& keep = {});
  Mirrored Fork(const Mirrored& parent) { return {&raw().Fork(*parent.cache), parent.host}; }
  void Store(Mirrored& cache, int32_t tokens);
  void Truncate(Mirrored& cache, int32_t tokens);

  // If the step succeeds, the mirrors follow.
  Answer Step(const std::vector<Mirrored*>& caches, const Request& step);
  // Steps, and compares every `stride`th head with the reference over the whole layers.
  ::testing::AssertionResult StepIsRight(const std::vector<Mirrored*>& caches, const Request& step,
                                         int64_t stride = 1);
  ::testing::AssertionResult IsIntact(const Mirrored& cache, int32_t first_kept = 0) {
    return Holds(raw().Read(*cache.cache), cache.host, first_kept);
  }

 private:
  TemporaryFolder data_;
  RequestSpec geometry_;
  std::optional<TestServer> own_server_;
  std::optional<RawClient> raw_;
  int64_t scattered_bytes_ = 0;
  uint32_t seed_ = 0;
};

}  // namespace attnd::testing

#endif  // ATTND_TESTS_CONTRACT_CACHE_CONTRACT_H_
