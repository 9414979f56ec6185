#ifndef ATTND_TESTS_SUPPORT_GPU_H_
#define ATTND_TESTS_SUPPORT_GPU_H_

#include <cstdlib>
#include <string_view>

#include "absl/status/status.h"
#include "gtest/gtest.h"

namespace attnd::testing {

// Call from SetUp when opening a GPU gave `status`. The test is skipped, or fails under
// REQUIRE_GPU=1.
inline void SkipForLackOfGpu(const absl::Status& status) {
  const char* required = std::getenv("REQUIRE_GPU");
  if (required != nullptr && std::string_view(required) == "1") {
    FAIL() << "REQUIRE_GPU=1, but: " << status;
  }
  GTEST_SKIP() << "needs a GPU: " << status.message();
}

}  // namespace attnd::testing

#endif  // ATTND_TESTS_SUPPORT_GPU_H_
