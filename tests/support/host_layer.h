// A layer of a cache as plain rows on the host, for a test to hold beside the server's.
#ifndef ATTND_TESTS_SUPPORT_HOST_LAYER_H_
#define ATTND_TESTS_SUPPORT_HOST_LAYER_H_

#include <cstdint>
#include <vector>

#include "attnd/v1/cache.pb.h"
#include "tests/support/checks.h"

namespace attnd::testing {

// Frees nothing, so it also says what a window or mask must hide.
struct HostLayer {
  int32_t length() const { return k.shape().empty() ? 0 : static_cast<int32_t>(k.shape(0)); }

  // Appends that sequence's k and v, if `step` has them.
  void Append(const Request& step, int sequence = 0);
  void Truncate(int32_t tokens);

  // [length, heads, size]
  v1::Tensor k;
  v1::Tensor v;
};

// The request without caches that asks what `step` does. The layers have its k and v already.
Request OneShot(Request step, const std::vector<const HostLayer*>& layers);

// `read` has exactly the layer's keys and values from position `first` on.
::testing::AssertionResult Holds(const absl::StatusOr<v1::ReadCacheReply>& read,
                                 const HostLayer& layer, int32_t first = 0);

// Of a packed tensor.
v1::Tensor Rows(v1::Tensor tensor, int64_t first, int64_t count);
void AppendRows(v1::Tensor& tensor, const v1::Tensor& rows);

// `tokens` new tokens of one sequence, causal.
Request NormalStep(int32_t tokens, uint32_t seed, RequestSpec spec = {});
// The same for the gated delta rule, with no initial state.
v1::GatedDeltaRequest NormalDeltaStep(int32_t tokens, uint32_t seed, GatedDeltaSpec spec = {});

// A step without its q, and a step without its k and v.
v1::WriteCacheRequest StoreOnly(const Request& step);
Request AttendOnly(Request step);

// What a page of such a step's layer takes of the pool.
int64_t PageBytes(const RequestSpec& spec);

}  // namespace attnd::testing

#endif  // ATTND_TESTS_SUPPORT_HOST_LAYER_H_
