// What attnd promises on every device. Each test runs for each back end and dtype, through the C++
// client and a server in this process.
#ifndef ATTND_TESTS_CONTRACT_CONTRACT_H_
#define ATTND_TESTS_CONTRACT_CONTRACT_H_

#include <array>
#include <cstdint>
#include <memory>
#include <string>
#include <tuple>
#include <vector>

#include "gmock/gmock.h"
#include "tests/support/test_server.h"

namespace attnd::testing {

inline constexpr std::array kLayouts = {v1::LAYOUT_PACKED, v1::LAYOUT_BHLD, v1::LAYOUT_BLHD};
inline constexpr std::array kMaskDTypes = {v1::DTYPE_BOOL, v1::DTYPE_FLOAT32, v1::DTYPE_FLOAT16,
                                           v1::DTYPE_BFLOAT16};

struct Backend {
  absl::StatusOr<std::unique_ptr<Device>> (*open)(int64_t memory_bytes);
  // Of the server that the tests share.
  int64_t memory_bytes;
  // The length of a long sequence, the number of random cases, and the most multiply-adds in one.
  // These are as much as the device and the float64 reference can do in a few seconds.
  int32_t long_length;
  uint32_t random_cases;
  double random_work;
};

class GatedDevice;

class AttentionContract : public ::testing::TestWithParam<std::tuple<const Backend*, v1::DType>> {
 protected:
  void SetUp() override;

  static const Backend& backend() { return *std::get<0>(GetParam()); }
  static v1::DType dtype() { return std::get<1>(GetParam()); }

  // Requests in the dtype under test.
  static Request Normal(RequestSpec spec = {});
  static Request Flat(int32_t q_len, int32_t kv_len, int64_t heads = 1) {
    return FlatRequest(dtype(), q_len, kv_len, heads);
  }

  std::string address() { return server_->server().address(); }
  Client& client() { return server_->client(); }
  // Also checks that the right device and kernel answered.
  Answer Attend(const Request& request);
  // Makes the requests, which have one shape, share a batch in this order.
  std::vector<Answer> AttendTogether(const std::vector<Request>& requests);

  ::testing::AssertionResult IsRight(const Request& request, int64_t step = 1) {
    return MatchesReference(request, Attend(request), step);
  }
  // Compares with values worked out by hand.
  void ExpectResult(const Request& request, const std::vector<double>& out,
                    const std::vector<double>& lse);

 private:
  TestServer* server_ = nullptr;
  GatedDevice* device_ = nullptr;
};

}  // namespace attnd::testing

#endif  // ATTND_TESTS_CONTRACT_CONTRACT_H_
