// The ways in which a cache can store keys and values, and what a test should expect of each.
#ifndef ATTND_TESTS_SUPPORT_STORED_FORMAT_H_
#define ATTND_TESTS_SUPPORT_STORED_FORMAT_H_

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "tests/support/host_layer.h"

namespace attnd::testing {

struct StoredFormat {
  const char* name = "plain";
  uint32_t key_bits = 0;
  uint32_t value_bits = 0;
  bool latent = false;

  // A latent step's v gives only its size.
  template <typename AnyRequest>
  AnyRequest AsSent(AnyRequest step) const {
    if (!latent || !step.has_v()) return step;
    step.set_value_size(static_cast<int32_t>(*step.v().shape().rbegin()));
    step.clear_v();
    return step;
  }

  // Of a layer that was sent these tokens: what its queries see, in float32 where it is coded,
  HostLayer Values(const HostLayer& sent) const;
  // and whether ReadCache with `codes` gave its bits.
  ::testing::AssertionResult IsStored(const absl::StatusOr<v1::ReadCacheReply>& read,
                                      const HostLayer& sent, int32_t first = 0) const;
};

inline constexpr auto kStoredFormats = std::to_array<StoredFormat>({{},
                                                                    {"8 bits", 8, 8},
                                                                    {"8-bit keys", 8, 0},
                                                                    {"8-bit values", 0, 8},
                                                                    {"latent", 0, 8, true},
                                                                    {"8-bit latent", 8, 0, true}});

// What writes back the keys and values of a layer that were read with `codes`.
v1::WriteCacheRequest WriteBack(const v1::ReadCacheReply& read, const v1::LayerInfo& layer);

v1::SelectCacheRequest Selecting(int32_t start, const std::vector<int32_t>& positions);
void Select(HostLayer& layer, int32_t start, std::span<const int32_t> positions);

}  // namespace attnd::testing

#endif  // ATTND_TESTS_SUPPORT_STORED_FORMAT_H_
